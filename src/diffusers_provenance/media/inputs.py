"""Opens a decoder's input, and names the cause of a failure."""

import io
import stat
from pathlib import Path
from typing import BinaryIO


def open_input(source: Path | bytes) -> BinaryIO:
    """Open bytes or a regular file for reading.

    Raises:
        OSError: For any other kind of path. Opening a FIFO would block indefinitely.
    """
    if isinstance(source, bytes):
        return io.BytesIO(source)
    try:
        mode = source.stat().st_mode
    except FileNotFoundError:
        if source.is_symlink():
            raise FileNotFoundError(f"it is a symbolic link to {source.readlink()}, which does not exist") from None
        raise
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # `open` reports why a directory cannot be read
        raise OSError("it is a FIFO, socket or device, not a regular file")
    return source.open("rb")


def describe_error(error: Exception) -> str:
    """Return the cause of a failed read, without the path."""
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    return getattr(error, "strerror", None) or str(error)
