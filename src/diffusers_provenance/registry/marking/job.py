"""The part of a marking job that runs on rank 0.

Each watermarked file is first written to a hidden staging directory beside the outputs. A plain file then moves to its
target. The files of a shard stay there until all are marked, and a second pass over the shard writes its copy.
"""

import hashlib
import json
import logging
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ...core import ProvenanceError, create_temporary_path, track_progress
from ...jobs import Input, Journal, Outcome, Row, Runner, Shard
from ...jobs.journal import lock_exclusively
from ..registry import Registry
from .plan import MarkingPlan
from .targets import TargetWriter
lazy from ...outputs import OutputLog

logger = logging.getLogger(__name__)

_JOURNAL_VERSION = 1
_UNKNOWN_FORMAT = "cannot read it: it is not a file in a supported format"


@dataclass
class MarkingCounts:
    """The numbers of files, in shards or not, that were and were not written."""

    marked: int = 0
    failed: int = 0


def _describe_target(target: Path) -> list[int | None]:
    return [(item := Input.from_file(target)).size, item.modified]


@dataclass
class _MarkingJob:
    """A journal record names a `staged` file in `directory`, or has the size and time of a `target`."""

    plan: MarkingPlan
    registry: Registry
    writer: TargetWriter
    output_log: OutputLog | None
    directory: Path
    journal: Journal
    counts: MarkingCounts = field(default_factory=MarkingCounts)

    def run(self, runner: Runner) -> MarkingCounts:
        shards = {source.name: source for source in self.plan.sources if isinstance(source, Shard)}
        inputs = (item for source in self.plan.sources for item in self._iter_inputs(source))
        outcomes = runner.process_inputs(inputs, self._find_record)
        outcomes = track_progress(outcomes, "Marking", self.plan.sources.input_count)
        for name, group in groupby(outcomes, key=lambda outcome: outcome.input.shard):
            if name:
                self._finish_shard(shards[name], group)
            else:
                for outcome in group:
                    self._finish_file(outcome)
        return self.counts

    def _iter_inputs(self, source: Path | Shard) -> Iterator[Input]:
        """A shard that an earlier run has finished is one input."""
        target = self.plan.get_target(source)
        if isinstance(source, Path):
            concepts = self.plan.get_file_concepts(source)
            yield self._prepare_input(Input.from_file(source), concepts, str(target), target.suffix)
        elif self._find_record(shard_input := replace(source.file, options={"target": str(target)})):
            yield shard_input
        else:
            for row in source.iter_rows():
                yield from self._iter_row_inputs(row)

    def _iter_row_inputs(self, row: Row) -> Iterator[Input]:
        concepts: Sequence[str] = ()
        error = None
        try:
            if any(not item.error for item in row.inputs):
                concepts = self.registry.resolve_names(self.plan.get_row_concepts(row))
        except ValueError as cause:  # also a cell that is not valid UTF-8
            error = str(cause)
        for item in row.inputs:
            item = replace(item, error=item.error or error or (None if item.suffix else _UNKNOWN_FORMAT))
            yield self._prepare_input(item, concepts, item.name, item.suffix)

    def _prepare_input(self, item: Input, concepts: Sequence[str], target: str, suffix: str) -> Input:
        output_path = self.directory / f"{secrets.token_hex(12)}{suffix}"
        return replace(item, options={"concepts": list(concepts), "target": target}, output_path=output_path)

    def _find_record(self, item: Input) -> dict[str, Any] | None:
        """Return the record of `item`, if its output still exists unchanged."""
        if not (record := self.journal.find_record(item)):
            return None
        if "staged" in record:
            return record if (self.directory / record["staged"]).exists() else None
        return record if record["target"] == _describe_target(Path(item.options["target"])) else None

    def _report_error(self, name: str, error: object) -> None:
        logger.warning(f"error: {name} was not marked: {error}")
        self.counts.failed += 1

    def _accept_outcome(self, outcome: Outcome) -> str | None:
        """Report `outcome`, and return its error, if any. A new output is moved, logged and journaled."""
        item, record = outcome.input, outcome.record
        try:
            if outcome.is_new and "error" not in record:
                self.journal.append_record(item, record | self._store_output(item))
        except (ProvenanceError, OSError) as error:
            record = {"error": str(error)}
        if "error" in record:
            self._report_error(item.name, record["error"])
        for warning in record.get("warnings", ()):
            logger.warning(f"{item.options['target']}: {warning}")
        return record.get("error")

    def _store_output(self, item: Input) -> dict[str, Any]:
        path, concepts = Path(str(item.output_path)), item.options["concepts"]
        if not item.shard:
            try:
                self.writer.commit_file(item.name, path, target := Path(item.options["target"]), concepts)
            finally:
                path.unlink(missing_ok=True)
            path = target
        if self.output_log:  # a repeated run adds only the records that an earlier run did not
            self.output_log.record_output(path, self.registry.codebook, concepts, deduplicate=True)
        return {"staged": path.name} if item.shard else {"target": _describe_target(path)}

    def _finish_file(self, outcome: Outcome) -> None:
        self.counts.marked += not self._accept_outcome(outcome)
        if not outcome.is_new:
            self.writer.reserve_target(outcome.input.name, Path(outcome.input.options["target"]))

    def _finish_shard(self, shard: Shard, outcomes: Iterable[Outcome]) -> None:
        target, staged_count, errors = self.plan.get_target(shard), 0, []
        for outcome in outcomes:
            if "marked" in (record := outcome.record):  # the record of the whole shard
                self.writer.reserve_target(shard.name, target)
                self.counts.marked += record["marked"]
                for name, error in record["errors"]:
                    self._report_error(name, error)
                return
            if error := self._accept_outcome(outcome):
                errors.append([outcome.input.name, error])
            else:
                staged_count += 1
        if not staged_count:
            return
        staged_names = list[str]()
        try:
            omitted = self._write_shard(shard, target, staged_names, staged_count)
        except (ProvenanceError, OSError) as cause:
            self._report_error(shard.name, cause)
            self.counts.failed += staged_count - 1
            return
        for name, error in omitted:
            self._report_error(name, error)
        self.counts.marked += (marked_count := staged_count - len(omitted))
        record = {"target": _describe_target(target), "marked": marked_count, "errors": errors + omitted}
        self.journal.append_record(shard.file, record)
        for name in staged_names:
            (self.directory / name).unlink(missing_ok=True)

    def _write_shard(self, shard: Shard, target: Path, staged_names: list[str], staged_count: int) -> list[list[str]]:
        """Write the rows whose files are all marked, and return the marked files of the others with the reason."""
        omitted = list[list[str]]()

        def iter_marked_rows() -> Iterator[tuple[Row, list[bytes]]]:
            for row in shard.iter_rows():
                records = {x.name: self._find_record(x) or {} for x in row.inputs if not x.error}
                names = {name: record["staged"] for name, record in records.items() if "staged" in record}
                staged_names.extend(names.values())
                if len(names) == len(row.inputs):
                    yield row, [(self.directory / name).read_bytes() for name in names.values()]
                else:
                    omitted.extend([name, "another file of its row could not be marked"] for name in names)

        with create_temporary_path(self.directory / target.name, target.suffix) as path:
            shard.write_rows(path, iter_marked_rows())
            if len(staged_names) != staged_count:
                raise ProvenanceError("it changed, or could not be read a second time")
            if len(omitted) < staged_count:
                self.writer.commit_shard(shard.name, path, target)
        return omitted


@contextmanager
def _open_staging_directory(plan: MarkingPlan) -> Iterator[Path]:
    """Provide a directory that an interrupted job leaves for the next run with the same input, output and concepts."""
    parent = plan.output.parent if plan.has_output_file else plan.output
    if plan.is_single_source and plan.sources.input_count:  # a single file has no progress to keep
        with create_temporary_path(parent / "staging") as directory:
            yield directory
        return
    call = [str(Path(plan.location)), plan.output.name * plan.has_output_file, plan.concepts, plan.concept_column]
    directory = parent / f".{hashlib.sha256(json.dumps(call).encode()).hexdigest()[:16]}.partial"
    with lock_exclusively(directory / "lock", f"another run is marking {plan.location} into {plan.output}"):
        yield directory
    shutil.rmtree(directory, ignore_errors=True)


def run_marking(
    plan: MarkingPlan,
    registry: Registry,
    runner: Runner,
    *,
    overwrite: bool,
    output_log: OutputLog | None,
    settings: dict[str, Any],
) -> MarkingCounts:
    """Write the outputs of `plan`, except those that an interrupted run has finished. Each failure is logged.

    Args:
        plan: The checked plan.
        registry: The registry that marks.
        runner: Applies `mark_inputs`, with `registry`.
        overwrite: Whether an existing output with other content is replaced.
        output_log: Records each output.
        settings: Further JSON values that an earlier run must share for its outputs to be reused.
    """
    header = {"format_version": _JOURNAL_VERSION, "mark": {"registry": registry.compute_digest(), **settings}}
    with _open_staging_directory(plan) as directory, Journal(directory / "journal.jsonl", header) as journal:
        return _MarkingJob(plan, registry, TargetWriter(registry, overwrite), output_log, directory, journal).run(
            runner
        )
