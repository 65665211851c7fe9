"""Attribution counts as tables."""

from collections.abc import Mapping

from ..evaluation.counts import AttributionCounts
from .tables import format_table


def format_counts(title: str, subject: str, counts_by_name: Mapping[str, AttributionCounts]) -> str:
    """Return a table with a row for each name. `subject` is the header of the names' column."""
    columns = {"files": "total", "correct": "correct_count", "incorrect": "incorrect_count"}
    if any(counts.unlabelled_count for counts in counts_by_name.values()):
        columns["no label"] = "unlabelled_count"
    columns["not found"] = "not_found_count"
    rows = []
    for name, counts in counts_by_name.items():
        rate = "{:.1%} ({:.1%} to {:.1%})".format(counts.attribution_rate, *counts.confidence_interval)
        rows.append([name, *(getattr(counts, attribute) for attribute in columns.values()), rate])
    return format_table([subject, *columns, "attributed (95% interval)"], rows, title)
