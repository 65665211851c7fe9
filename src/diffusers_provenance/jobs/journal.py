"""An append-only JSON Lines file of results, from which an interrupted job resumes.

A line with a `format_version` is a header, with the settings that apply to the records below it.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from filelock import FileLock, Timeout

from ..core import ProvenanceError, write_file
from ..core.interrupts import remove_afterwards
from .index import DiskIndex
from .inputs import Input

type Line = dict[str, Any]


def serialize_line(line: Mapping[str, Any]) -> bytes:
    """Return a header or a record as it is stored."""
    return json.dumps(line).encode() + b"\n"


def read_lines(path: Path) -> Iterator[Line]:
    """Yield the headers and records of a journal, without any line that a killed process left incomplete."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):
                yield dict(json.loads(line))


def read_header(path: Path, keys: Iterable[str], format_version: int) -> Line | None:
    """Return the first header, or `None` if the file is absent or empty.

    Raises:
        ProvenanceError: If the header lacks one of `keys`, or is newer than `format_version`.
    """
    if not (path.exists() and path.stat().st_size):
        return None
    header = next(read_lines(path), {}) if path.is_file() else {}
    if not header.keys() >= {"format_version", *keys}:
        raise ProvenanceError(f"{path} was not written by this command; move it, or choose another path")
    if header["format_version"] not in range(1, format_version + 1):
        raise ProvenanceError(f"{path} has an unknown format version: upgrade diffusers-provenance")
    return header


@contextmanager
def lock_exclusively(path: Path, conflict: str) -> Iterator[None]:
    """Hold the lock file `path`, whose directory is created, or raise a `ProvenanceError` that says `conflict`."""
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise ProvenanceError(conflict) from None
    with lock:
        yield


@contextmanager
def lock_journal(path: Path) -> Iterator[None]:
    """Exclude other runs from the journal `path`, with a hidden lock file that is removed afterwards."""
    lock_path = path.with_name(f".{path.name}.lock")
    with lock_exclusively(lock_path, f"another run is using the journal {path}"), remove_afterwards(lock_path):
        yield


def _get_key(record: Mapping[str, Any]) -> list[Any]:
    return [record.get(name) for name in ("file", "size", "modified")]


class Journal:
    """The results for which an input's name, size and modification time are unchanged. Errors are never reused.

    It is a context manager, and the caller must hold a lock.

    Args:
        path: The file to append to.
        header: The `format_version`, and the settings on which a result depends.
        earlier_paths: Further journals to read first.
        is_compatible: Returns whether the records below a header are valid. By default, it must equal `header`.
    """

    _file: BinaryIO

    def __init__(
        self,
        path: Path,
        header: Line,
        earlier_paths: Iterable[Path] = (),
        is_compatible: Callable[[Line], bool] | None = None,
    ) -> None:
        self._path, self._header, self._records = path, header, DiskIndex()
        for source in dict.fromkeys([*earlier_paths, path]):
            is_valid = False
            for line in read_lines(source):
                if "format_version" in line:
                    is_valid = is_compatible(line) if is_compatible else line == header
                elif is_valid:
                    self._index_record(line)

    def __enter__(self) -> Self:
        if is_empty := not (self._path.exists() and self._path.stat().st_size):
            write_file(self._path, serialize_line(self._header))
        self._file = self._path.open("ab")
        if not is_empty:  # the newline terminates an incomplete last line
            self._file.write(b"\n" + serialize_line(self._header))
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def find_record(self, item: Input) -> Line | None:
        """Return the latest record of `item`, with its `identity`."""
        return self._records.get(_get_key(item.identity))

    def append_record(self, item: Input, record: Mapping[str, Any]) -> None:
        """Store a result, so that it survives the death of the process."""
        self._file.write(serialize_line(line := item.identity | dict(record)))
        self._file.flush()
        self._index_record(line)

    def _index_record(self, line: Line) -> None:
        if not line.get("error"):
            self._records[_get_key(line)] = line
