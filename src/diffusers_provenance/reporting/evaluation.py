"""The tables and figures of evaluation reports."""

from collections.abc import Iterator
from itertools import batched

import torch

from ..evaluation.files import NO_ATTACK, FileReport
from ..evaluation.models import MODEL, ModelReport
from . import charts
from .agreement import format_agreement
from .contact_sheets import MAX_COLUMNS, render_contact_sheet
from .counts import format_counts
from .tables import format_table

CONTACT_SHEET_FILE, CHART_FILES = "contact_sheet.png", {"condition": "conditions.png", "origin": "origins.png"}
_UNPLOTTED_SCORES = ("model accuracy", "origin F1")


def format_file_report(report: FileReport) -> str:
    """Return the tables of attribution counts and of distortion."""
    counts = format_counts(f"{report.concept_count:,} concepts, at fpr {report.fpr:g}", "file", report.counts)
    rows = [[name, *(f"{x:.2f}" for x in row.values())] for name, row in report.to_dict()["distortion"].items()]
    return counts + "\n" + format_table(["the saved files, in dB", "minimum", "median", "maximum"], rows)


def _iter_benchmark_tables(report: ModelReport) -> Iterator[tuple[str, str, dict[str, dict[str, float]]]]:
    """Yield the title, the header of the first column, and the rows."""
    if report.benchmark:
        rows = {
            name: {f"{level} {key}": value for level in ("model", "origin") for key, value in scores[level].items()}
            for name, scores in report.benchmark.items()
        }
        yield f"The Dual Attribution Benchmark, in percent, at fpr {report.fpr:g}", "condition", rows
        if origins := report.benchmark[NO_ATTACK]["origins"]:
            yield "Each origin, as saved", "origin", origins


def format_model_report(report: ModelReport) -> str:
    """Return the tables of everything that `report` measured."""
    suffix, tables = f"at fpr {report.fpr:g}", []
    if report.concept_counts:
        tables.append(format_counts(f"The model's samples, {suffix}", "concept", report.concept_counts))
    title = f"{report.counts[MODEL].total:,} samples from pure noise, {report.steps} steps, {suffix}"
    tables.append(format_counts(title, "source", report.counts))
    for title, subject, rows in _iter_benchmark_tables(report):
        cells = [[name, *(f"{100 * value:.1f}" for value in row.values())] for name, row in rows.items()]
        tables.append(format_table([subject, *next(iter(rows.values()))], cells, title))
    if report.kid:
        cells = [[source, f"{kid['value']:.3f}", f"{kid['error']:.3f}"] for source, kid in report.kid.items()]
        title = f"Against {report.reference_count:,} training samples"
        tables.append(format_table(["source", "KID", "standard error"], cells, title))
    if report.agreement:
        tables.append(format_agreement(report.agreement))
    if report.paper_protocol:
        title = "For comparison only: the watermark can leak from the input"
        tables.append(format_counts(title, "protocol", {"ProMark's": report.paper_protocol}))
    return "\n".join(tables)


def render_model_figures(report: ModelReport, modality: str) -> dict[str, bytes]:
    """Return PNG files by name: a contact sheet with one seed in each column, and the benchmark's charts."""
    placeholder = torch.zeros_like(next(iter(report.samples[MODEL].values())))  # for a blocked sample
    sheet_rows = [
        (source, [samples.get(seed, placeholder) for seed in seeds])
        for seeds in batched(report.seeds[: 4 * MAX_COLUMNS], MAX_COLUMNS, strict=False)
        for source, samples in report.samples.items()
    ]
    figures = {CONTACT_SHEET_FILE: render_contact_sheet(sheet_rows, modality)}
    for title, subject, rows in _iter_benchmark_tables(report):
        rates = {name: {key: row[key] for key in row if key not in _UNPLOTTED_SCORES} for name, row in rows.items()}
        figures[CHART_FILES[subject]] = charts.encode_png(charts.plot_rates(rates, title))
    return figures
