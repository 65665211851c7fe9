"""Reads file objects and `datasets` cells, and tells collections from single items."""

import io
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from ..core import UnreadableFile
from .handlers.batches import is_array

MAX_FILE_OBJECT_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 20


def _is_file_object(source: object) -> bool:
    return callable(getattr(source, "read", None)) and not isinstance(source, os.PathLike)


def _read_content(file: Any) -> bytes:
    buffer = io.BytesIO()
    with ExitStack() as stack:
        if hasattr(file, "seekable") and file.seekable():
            stack.callback(file.seek, file.tell())
            file.seek(0)
        if not isinstance(empty := file.read(0), bytes):
            raise TypeError(f"its read() returns {type(empty).__name__}; open it in binary mode, 'rb'")
        while chunk := file.read(_CHUNK_BYTES):
            if buffer.tell() + len(chunk) > MAX_FILE_OBJECT_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_FILE_OBJECT_BYTES:,} bytes; pass its path")
            buffer.write(chunk)
    return buffer.getvalue()


def is_cell(source: object) -> bool:
    """Return whether `source` is a file in a `datasets` column with `decode=False`."""
    return isinstance(source, Mapping) and bool(source.get("bytes") or source.get("path"))


def read_file_object(source: Any) -> Any:
    """Return the bytes of a binary file object or a buffer, the bytes or path of a cell, and any other `source`.

    A seekable file is read from its start, and keeps its position.
    """
    if is_cell(source):
        source = source.get("bytes") or source["path"]
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    try:
        return _read_content(source) if _is_file_object(source) else source
    except (OSError, TypeError, ValueError) as error:
        raise UnreadableFile(f"cannot read the file object: {error}") from None


def is_collection(source: object) -> bool:
    """Return whether `source` is a list, an iterator or another iterable of items, but not an array."""
    is_item = isinstance(source, str | bytes | bytearray | memoryview | Mapping) or _is_file_object(source)
    return isinstance(source, Iterable) and not (is_item or is_array(source))
