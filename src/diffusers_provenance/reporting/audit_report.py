"""Writes an audit as JSON, and as a self-contained HTML page."""

import base64
import json
import math
from pathlib import Path

from .. import __version__
from ..registry.audit import Audit
from . import charts
from .report_directory import ReportDirectory
from .templating import render_template

_REPORT_FILES = ("audit.json", "audit.html")
_MAX_CURVES = 6


def _plot_audit_curve(audit: Audit) -> bytes:
    """Return a PNG of the strongest concepts' p-values against the number of pooled outputs."""

    def compute_evidence(p_value: float) -> float:
        return -math.log10(max(p_value, 1e-300))

    figure, axes = charts.create_figure(7.5, 3.6)
    counts = [point.samples for point in audit.curve]
    for name in list(audit.curve[-1].p_values)[:_MAX_CURVES]:
        values = [compute_evidence(point.p_values.get(name, 1)) for point in audit.curve]
        axes.plot(counts, values, "o-", label=f" {charts.escape_label(name)}")  # a leading underscore hides a label
    null_values = [compute_evidence(point.decoy) for point in audit.curve]
    axes.plot(counts, null_values, ".-", color=charts.FAILED_COLOR, label="best null key")
    axes.axhline(compute_evidence(audit.fpr), color=charts.LINE_COLOR, ls="--", label=f"threshold, {audit.fpr:g}")
    axes.set(xscale="log", xlabel="outputs pooled", ylabel="evidence, -log10 p")
    figure.legend(loc="outside right upper", frameon=False)
    return charts.encode_png(figure)


def check_audit_directory(directory: Path, *key_fingerprints: str) -> None:
    """Raise `ProvenanceError` if `save_audit_report` would refuse `directory`. Call it before a long audit."""
    ReportDirectory(directory, _REPORT_FILES, key_fingerprints).check_writable()


def save_audit_report(audit: Audit, directory: Path, *key_fingerprints: str) -> None:
    """Write `audit.json` and `audit.html`. An earlier report of other files is kept in `previous-N`.

    `key_fingerprints` are those of any further registries that were tested.
    """
    output = ReportDirectory(directory, _REPORT_FILES, [*audit.key_fingerprints, *key_fingerprints])
    chart = base64.b64encode(_plot_audit_curve(audit)).decode() if charts.check_support() else None
    page = render_template("audit.html", audit=audit, chart=chart, version=__version__)
    contents = {"audit.json": json.dumps(audit.to_dict(), indent=1).encode()}
    contents["audit.html"] = page.encode(errors="backslashreplace")  # file names need not be valid UTF-8
    earlier_hashes = {file.get("sha256") for file in (output.read_document() or {}).get("files", ())} - {None}
    output.save(contents, includes_earlier_inputs=earlier_hashes <= {file.get("sha256") for file in audit.files})
