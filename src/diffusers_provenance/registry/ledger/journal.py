"""Attributes a stream of files, and records each result immediately, so that an interrupted run can resume."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from ...core import Codebook
from ...jobs import Input, Journal, Runner
from ...jobs.journal import read_header, read_lines, serialize_line
from ..registries import Registries
from .entries import WATERMARK_FIELDS, CopyIndex, Entry, build_entry

JOURNAL_FILE, UNFINISHED_JOURNAL_FILE = "files.jsonl", "files.unfinished.jsonl"
_FORMAT_VERSION = 3


def _has_result(line: dict[str, Any]) -> bool:
    return line.keys() >= {"verdict", "concepts"} and "error" not in line


def _describe_codebook(codebook: Codebook) -> dict[str, Any]:
    """Return what a result depends on. Updates of concepts are not included: the statement applies them."""
    keys = {"key": codebook.key_fingerprint, "earlier_keys": list(codebook.key_fingerprints[:-1])}
    return {**keys, "concepts": len(codebook.concepts), "readers": list(codebook.readers)}


def read_key_fingerprints(directory: Path) -> Iterator[str]:
    """Yield the key fingerprint of each journal. Raises `ProvenanceError` if another file has a journal's name."""
    for path in (directory / JOURNAL_FILE, directory / UNFINISHED_JOURNAL_FILE):
        if header := read_header(path, ["key", "fpr"], _FORMAT_VERSION):
            yield header["key"]


class LedgerJournal:
    """The per-file results of one run. It only appends to the files in `directory`.

    Args:
        registries: Those that attribute the files.
        fpr: The false-positive rate for each file.
        directory: Contains the journals of earlier runs, if any.
        buffer: A temporary file that receives the complete journal of this run, in input order.
    """

    def __init__(self, registries: Registries, fpr: float, directory: Path, buffer: BinaryIO) -> None:
        self._codebook, self._directory, self._buffer = registries.members[0].codebook, directory, buffer
        first, *others = (_describe_codebook(registry.codebook) for registry in registries.members)
        self._settings = {**first, "fpr": fpr, "also": others}
        self.copies = CopyIndex()

    def attribute_inputs(
        self, inputs: Iterable[Input], runner: Runner, *, has_statement: bool
    ) -> Iterator[tuple[Input, Entry]]:
        """Yield each distinct input with its entry. A recorded result is reused if name, size and mtime are unchanged.

        Args:
            inputs: The models' outputs.
            runner: Applies `complete_entries`.
            has_statement: If set, the finished statement's journal is left as it is, and new results are appended to
                `UNFINISHED_JOURNAL_FILE`.
        """
        self._buffer.write(serialize_line(header := {"format_version": _FORMAT_VERSION, **self._settings}))
        paths = self._directory / JOURNAL_FILE, self._directory / UNFINISHED_JOURNAL_FILE
        with Journal(paths[has_statement], header, paths, self._has_same_settings) as journal:
            inputs = (self._attach_result(x, journal.find_record(x)) for x in self.copies.filter_distinct(inputs))
            for outcome in runner.process_inputs(inputs, lambda x: x.options if "content_hash" in x.options else None):
                entry = self.copies.link_copy(build_entry(outcome))
                self._buffer.write(serialize_line(entry))
                if outcome.is_new:
                    journal.append_record(outcome.input, entry)
                yield outcome.input, entry

    def includes_earlier_inputs(self) -> bool:
        """Return whether this run has read all the content that `JOURNAL_FILE` records."""
        entries = filter(_has_result, read_lines(self._directory / JOURNAL_FILE))
        return {self.copies.has_content(entry.get("content_hash", "")) for entry in entries} == {True}

    def _has_same_settings(self, header: dict[str, Any]) -> bool:
        return self._settings.items() <= ({"earlier_keys": [], "also": []} | header).items()

    def _attach_result(self, item: Input, line: Entry | None) -> Input:
        """Put a recorded result into `options`. Version 1 has no `content_hash`, and 1 and 2 have a single key."""
        if not (line and _has_result(line)):
            return item
        defaults = {"models": self._codebook.model_id, "keys": self._codebook.key_fingerprint}
        line = {field: [value] * len(line["concepts"]) for field, value in defaults.items()} | line
        fields = "verdict", *WATERMARK_FIELDS, "content_hash"
        return replace(item, options={field: line[field] for field in fields if field in line})
