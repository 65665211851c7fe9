"""Atomic writes, and strict reads of versioned JSON."""

import errno
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import ProvenanceError
from .interrupts import defer_interrupt, remove_afterwards

PathLike = str | os.PathLike[str]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]  # the stem of a weight file's name


class Record(BaseModel):
    """A stored JSON document. Unknown fields and wrong types are errors."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, hide_input_in_errors=True)

    def replace(self, **changes: object) -> Self:
        """Return a copy with `changes` to its fields, which are not validated."""
        return self.model_copy(update=changes)


def read_record[R: BaseModel](record_class: type[R], path: Path) -> R:
    """Read the JSON file `path`. A missing or invalid file raises `ProvenanceError`."""
    try:
        return parse_record(record_class, path.read_bytes(), path)
    except FileNotFoundError:
        raise ProvenanceError(f"{path} is missing") from None


def parse_record[R: BaseModel](record_class: type[R], data: bytes, path: PathLike) -> R:
    """Validate the JSON document `data`. `path` identifies it in the message of a `ProvenanceError`."""
    try:
        return record_class.model_validate_json(data)
    except ValidationError as error:
        # `from None`, and no input in the message: the document may contain a key.
        errors = error.errors(include_input=False)
        if any(item["loc"] == ("format_version",) and item["type"] == "literal_error" for item in errors):
            raise ProvenanceError(f"{path} has an unknown format version: upgrade diffusers-provenance") from None
        location = ".".join(map(str, errors[0]["loc"]))
        raise ProvenanceError(f"{path} is corrupt: {location or 'document'}: {errors[0]['msg']}") from None


def write_file(path: Path, data: bytes, *, private: bool = False) -> None:
    """Replace `path` with `data` atomically. With `private`, only the file's owner can read it."""
    with create_temporary_path(path) as temporary_path:
        with open(temporary_path, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            file.write(data)
        replace_atomically(temporary_path, path)


def create_temporary_path(path: Path, suffix: str = "") -> AbstractContextManager[Path]:
    """Provide a hidden sibling of `path` that is removed after the block. `replace_atomically` keeps its content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return remove_afterwards(path.with_name(f".{secrets.token_hex(8)}.partial{suffix}"))


def replace_atomically(temporary_path: Path, path: Path) -> None:
    """Flush `temporary_path` to disk, and rename it to `path`."""
    _sync_file(temporary_path)
    temporary_path.replace(path)


def sync_renames(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that its renames precede later writes even after a power failure."""
    if os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # the result on file systems that cannot sync a directory
                raise
        finally:
            os.close(descriptor)


@contextmanager
def stage_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `path` if the block succeeds. `path` must be absent or empty."""
    with create_temporary_path(path) as temporary_path:
        temporary_path.mkdir()
        yield temporary_path
        _sync_directory(temporary_path)
        temporary_path.replace(path)


@contextmanager
def stage_files(path: Path, *, last: str) -> Iterator[Path]:
    """Yield a temporary directory whose files move into `path` if the block succeeds, the file named `last` last."""
    with create_temporary_path(path / last) as temporary_path:
        temporary_path.mkdir()
        yield temporary_path
        files = sorted(_sync_directory(temporary_path), key=lambda file: file == temporary_path / last)
        with defer_interrupt():
            for file in files:
                target = path / file.relative_to(temporary_path)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)


def _sync_directory(directory: Path) -> list[Path]:
    """Flush the files below `directory` to disk, and return them."""
    files = [file for file in directory.rglob("*") if file.is_file()]
    for file in files:
        _sync_file(file)
    return files


def _sync_file(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


def is_inside(path: PathLike, directory: PathLike) -> bool:
    """Return whether `path` is `directory` or below it, with links resolved."""
    return Path(path).resolve().is_relative_to(Path(directory).resolve())


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
