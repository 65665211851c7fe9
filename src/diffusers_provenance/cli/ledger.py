"""`provenance ledger`."""

import logging
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from ..core import ProvenanceError, is_inside
from ..jobs import Processor, Runner
from ..jobs.sources import check_locations_exist
from ..media.tables.file_weights import read_file_weights
from ..registry import Registries
from ..registry.ledger import Statement
from ..registry.ledger.entries import complete_entries
from ..registry.ledger.weights import assign_weights
from ..reporting.ledger_report import write_ledger
from ..reporting.tables import format_table
from .arguments import list_sources
from .ranks import run_on_ranks

logger = logging.getLogger(__name__)

_HEADER = ("contributor", "concept", "files", "copies", "share (95% interval)", "recall", "corrected share")
_RATE_KEYS = ("share", "share_low", "share_high"), ("recall",), ("corrected_share", "corrected_low", "corrected_high")
_MAX_ROWS = 40


def _format_rate(rate: float | None, low: float | None = None, high: float | None = None) -> str:
    return "unknown" if rate is None else f"{rate:.1%}" + ("" if low is None else f" ({low:.1%} to {high:.1%})")


def _format_row(owner: dict[str, Any], concept: dict[str, Any], has_several_models: bool) -> list[object]:
    notes = [concept["model"]] * has_several_models + ["revoked"] * concept["revoked"]
    name = (concept["display_name"] or concept["name"]) + (f" ({', '.join(notes)})" if notes else "")
    rates = (_format_rate(*map(concept.get, keys)) for keys in _RATE_KEYS)
    weight = [f"{concept['weight']:,.2f}", _format_rate(concept["weight_share"])] if "weight" in concept else []
    return [owner["display_name"] or owner["name"], name, concept["files"], concept["copies"], *rates, *weight]


def _print_weights(weights: dict[str, Any], unattributed_weight: float) -> None:
    remainders = {"unattributed": unattributed_weight, "of unreadable files": weights["unreadable"]}
    remainders["of files that are not among the inputs"] = weights["unmatched"]
    print(
        f"Total weight {weights['total']:,.2f}", *(f"{x:,.2f} {name}" for name, x in remainders.items() if x), sep="; "
    )
    if weights["unlisted_files"]:
        print(f"Files that --weights does not list: {weights['unlisted_files']:,} (weight 0)")


def _print_statement(statement: Statement, directory: Path) -> None:
    concepts = [(owner, row) for owner in statement["contributors"] for row in owner["concepts"]]
    rows = [_format_row(*item, len(statement["registries"]) > 1) for item in concepts[:_MAX_ROWS]]
    print(format_table([*_HEADER, *(["weight", "weight share"] if statement["weights"] else [])], rows))
    summary = f"{statement['files']:,} files: {statement['unattributed']['files']:,} unattributed"
    print(f"{summary}, {statement['several_concepts']:,} with several concepts. See {directory}")
    if statement["weights"]:
        _print_weights(statement["weights"], statement["unattributed"]["weight"])
    for key, description in ("revoked_files", "a revoked concept"), ("compromised_key_files", "a compromised key"):
        if count := sum(row[key] for _, row in concepts):
            print(f"Watermarks of {description}: {count:,} (counted; see {key} in concepts.csv)")
    treatment = "counted" if statement["count_copies"] else "not counted; --count-copies counts them"
    for name, copy_count in ("other", statement["copies"]), ("calibration", statement["calibration"]["copies"]):
        if copy_count:
            print(f"Copies of {name} files: {copy_count:,} ({treatment})")
    if statement["repeated_paths"]:
        print(f"Paths that lead to a file already listed: {statement['repeated_paths']:,} (not counted)")
    if any(row["recall"] is None for _, row in concepts):
        logger.warning("Where recall is unknown, a weakly watermarked concept may be undercounted: see --calibration")


def _create_processor(arguments: Namespace, registries: Registries) -> Processor:
    return partial(complete_entries, registries, arguments.fpr)


def _run_job(arguments: Namespace, registries: Registries, runner: Runner) -> int:
    if (arguments.file_column or arguments.weight_column) and not arguments.weights:
        raise ProvenanceError("--file-column and --weight-column need --weights")
    check_locations_exist(arguments.paths)
    sources = list_sources(arguments, arguments.paths, registries.input_modalities)
    calibration, weights = arguments.calibration, None
    for path in filter(None, [*arguments.paths, calibration]):
        if is_inside(arguments.output, path):
            raise ProvenanceError(f"--output lies inside {path}, where its chart would be counted; choose another")
    if table := arguments.weights:
        rows = read_file_weights(table, arguments.file_column, arguments.weight_column)
        weights = assign_weights(rows, sources.iter_inputs(), table)
    options = arguments.fpr, calibration, arguments.count_copies, weights
    statement = write_ledger(registries, sources, runner, arguments.output, *options)
    if statement["files"]:
        _print_statement(statement, arguments.output)
    has_errors = statement["unreadable"] or statement["calibration"]["unreadable"] or (weights and weights.unmatched)
    return int(bool(has_errors or not statement["files"]))


def run_command(arguments: Namespace) -> int:
    """Attribute many files, and write and print each contributor's statement."""
    return run_on_ranks(arguments, _create_processor, _run_job)
