"""Runs a ledger, and writes its statement as JSON, CSV tables and a chart."""

import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core import check_fpr, track_progress
from ..jobs import Runner, Sources
from ..jobs.journal import lock_exclusively
from ..media.tables.text import encode_csv
from ..registry import Registries
from ..registry.ledger.calibration import Calibration, measure_recall
from ..registry.ledger.entries import CodebookIndex
from ..registry.ledger.journal import JOURNAL_FILE, UNFINISHED_JOURNAL_FILE, LedgerJournal, read_key_fingerprints
from ..registry.ledger.statement import CreditCounts, Statement
from ..registry.ledger.weights import OutputWeights
from . import charts
from .report_directory import ReportDirectory

logger = logging.getLogger(__name__)

_STATEMENT_FILES = ("ledger.json", "ledger.png", "concepts.csv", "contributors.csv")
_MAX_BARS = 30


def _plot_fractions(concepts: Sequence[Mapping[str, Any]], unattributed: Mapping[str, Any]) -> bytes:
    """Return a PNG with a bar and confidence intervals for the most frequent of a statement's `concepts`."""
    rows = [*sorted(concepts, key=lambda row: -row["files"])[:_MAX_BARS], unattributed]
    figure, axes = charts.create_figure(7.5, 1.5 + 0.34 * len(rows))
    colors = [*[charts.PASSED_COLOR] * (len(rows) - 1), charts.FAILED_COLOR]
    axes.barh(range(len(rows)), [100 * row["share"] for row in rows], 0.7, color=colors, label="detected")
    styles = ("share", -0.15, "black", "95% interval"), ("corrected", 0.15, charts.LINE_COLOR, "corrected for recall")
    for key, offset, color, label in styles:
        low, high = f"{key}_low", f"{key}_high"
        if lines := [(i + offset, 100 * row[low], 100 * row[high]) for i, row in enumerate(rows) if row.get(high)]:
            axes.hlines(*zip(*lines, strict=True), color=color, label=label)
    charts.set_row_labels(axes, [row.get("display_name") or row["name"] for row in rows])
    axes.set_xlabel("percent of the files")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return charts.encode_png(figure)


def _render_statement(statement: Statement) -> dict[str, bytes]:
    contributors, unattributed = statement["contributors"], {"name": "(unattributed)", **statement["unattributed"]}
    concepts = [{"contributor": owner["name"], **row} for owner in contributors for row in owner["concepts"]]
    contents = {"ledger.json": json.dumps(statement, indent=1).encode()}
    if charts.check_support():
        contents["ledger.png"] = _plot_fractions(concepts, unattributed)
    for name, rows in (("concepts.csv", concepts), ("contributors.csv", contributors)):
        rows = [*rows, unattributed]
        columns = [column for column in rows[0] if column != "concepts"]
        contents[name] = encode_csv([columns, *([row.get(column) for column in columns] for row in rows)])
    return contents


def _list_credited(statement: Statement) -> set[tuple[str, str, str]]:
    """Return the contributor, the model id and the name of each concept that has a file."""
    rows = ((owner["name"], row) for owner in statement.get("contributors", ()) for row in owner["concepts"])
    return {(owner, row.get("model", statement["model"]), row["name"]) for owner, row in rows if row["files"]}


def _supersedes_statement(statement: Statement, earlier: Statement) -> bool:
    """Return whether `earlier` has no weights, and credits nobody, that `statement` lacks."""
    return earlier == statement or (not earlier.get("weights") and _list_credited(earlier) <= _list_credited(statement))


def write_ledger(
    registries: Registries,
    sources: Sources,
    runner: Runner,
    directory: Path,
    fpr: float,
    calibration: Path | None,
    count_copies: bool,
    weights: OutputWeights | None = None,
) -> Statement:
    """Attribute `sources`, resuming from an earlier journal, and replace the statement and its journal together.

    Args:
        registries: The models' registries.
        sources: The models' outputs. Each unreadable file is logged.
        runner: Applies `complete_entries`, with `registries` and `fpr`.
        directory: Receives the statement and the journal.
        fpr: The false-positive rate for each file.
        calibration: A directory of outputs with known concepts, from which each concept's recall is measured.
        count_copies: Whether files with equal content are all credited.
        weights: The weight of each file, such as its revenue.

    Returns:
        The content of `ledger.json`. If its `files` count is zero, no statement was written.

    Raises:
        ProvenanceError: If `directory` is locked by another run, or has files that must not be replaced.
    """
    check_fpr(fpr)
    index = CodebookIndex(registries)
    output = ReportDirectory(directory, _STATEMENT_FILES, [key for x in index.codebooks for key in x.key_fingerprints])
    output.check_writable()
    for fingerprint in read_key_fingerprints(directory):
        output.check_key(fingerprint)
    recall = Calibration()
    if calibration:
        recall = measure_recall(registries, calibration, runner, count_copies=count_copies)
    counts = CreditCounts(index, count_copies, weights)
    lock = lock_exclusively(directory / ".lock", f"another ledger is being written into {directory}")
    with lock, tempfile.TemporaryFile(dir=directory) as buffer:
        journal = LedgerJournal(registries, fpr, directory, buffer)
        entries = journal.attribute_inputs(sources.iter_inputs(), runner, has_statement=bool(output.read_document()))
        for item, entry in track_progress(entries, "Attributing", sources.input_count):
            counts.add_entry(item, entry)
            if "error" in entry:
                logger.warning(f"error: {entry['error']}")
        statement = counts.build_statement(recall, fpr, journal.copies.repeated_path_count)
        if statement["files"]:
            contents: dict[str, Any] = {**_render_statement(statement), JOURNAL_FILE: buffer}
            is_superset = _supersedes_statement(statement, output.read_document() or {})
            output.save(contents, includes_earlier_inputs=is_superset and journal.includes_earlier_inputs())
            (directory / UNFINISHED_JOURNAL_FILE).unlink(missing_ok=True)
        else:
            logger.warning("error: no input could be read, so no statement was written")
    return statement
