"""The inputs and the results of a job."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..core.interrupts import remove_afterwards

MAX_CONTENT_BYTES = 1 << 30  # of a file that is held in memory


def get_file_id(file: Path) -> str:
    """Return a value that all paths and links to a file share."""
    return Input.from_file(file).file_id


@dataclass(frozen=True, slots=True)
class Input:
    """A file, or a file that is embedded in a shard.

    Attributes:
        name: Identifies it in results: its path, or `SHARD#ROW`.
        content: Its path or its bytes. A `Processor` always receives a path.
        suffix: The extension of its format.
        file_id: A value that all names of the file share.
        size: Its size in bytes, if it exists.
        modified: The modification time of the file or its shard in nanoseconds, if that is local.
        error: Why it cannot be processed, if that is already known.
        shard: The name of its shard.
        options: JSON values for the `Processor`.
        output_path: The file that the `Processor` writes, if any.
    """

    name: str
    content: Path | bytes = field(default=b"", repr=False)
    suffix: str = ""
    file_id: str = ""
    size: int | None = None
    modified: int | None = None
    error: str | None = None
    shard: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    output_path: Path | None = None

    @classmethod
    def from_file(cls, file: Path) -> Self:
        """Describe a local file. If it is missing or unreadable, reading it will name the cause."""
        try:
            status = file.stat()
        except OSError:
            return cls(str(file), file, file.suffix, os.path.realpath(file))
        # Some network file systems report every inode as 0.
        file_id = f"{status.st_dev}:{status.st_ino}" if status.st_ino else os.path.realpath(file)
        return cls(str(file), file, file.suffix, file_id, status.st_size, status.st_mtime_ns)

    @property
    def path(self) -> Path:
        """The local file, in a `Processor`."""
        if not isinstance(self.content, Path):
            raise TypeError(f"{self.name} has no path outside of write_contents")
        return self.content

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that decide whether a journal's record still applies."""
        return {"file": self.name, "size": self.size, "modified": self.modified}

    def describe_error(self, error: object) -> str:
        """Return the message of `error`, with `name` in place of the path from which the content was read."""
        return str(error).replace(str(self.path), self.name)


class Result(NamedTuple):
    """The result for one input: JSON values, with an `error` if it failed, and any binary data."""

    record: dict[str, Any]
    data: bytes = b""


type Processor = Callable[[Sequence[Input]], list[Result]]


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Provide a private temporary directory, which an interrupt also removes."""
    with remove_afterwards(Path(tempfile.mkdtemp(prefix="provenance-"))) as directory:
        yield directory


@contextmanager
def write_contents(inputs: Sequence[Input]) -> Iterator[Sequence[Input]]:
    """Provide `inputs` with a temporary file for each content in memory, so that all are read by the same rules."""
    if all(isinstance(item.content, Path) for item in inputs):
        yield inputs
        return
    with create_temporary_directory() as directory:
        local_inputs = list(inputs)
        for index, item in enumerate(inputs):
            if isinstance(item.content, bytes):
                (path := directory / f"{index}{item.suffix}").write_bytes(item.content)
                local_inputs[index] = replace(item, content=path)
        yield local_inputs
