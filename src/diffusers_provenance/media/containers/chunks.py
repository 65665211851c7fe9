"""The inventory entry, and the byte-level operations that all container formats share."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

MAX_CHUNK_BYTES = 16 << 20
_MAX_OPAQUE_BYTES = 64 << 10
_BLOCK_SIZE = 1 << 20
_MEDIA_SIGNATURE = re.compile(
    rb"\xff\xd8\xff[\xc0-\xfe]|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF|FORM....AIF|OggS|fLaC|ftyp|ID3[\2-\4]\0|c2pa",
    re.DOTALL,
)


class Chunk(NamedTuple):
    """An entry of a file's inventory."""

    label: str  # identifies it in comparisons and warnings; if there is `data`, the first word is its format
    data: bytes = b""  # the chunk with its header, ready for insertion; empty if it must not be copied
    is_reported: bool = True  # false for a hint that other formats have no use for, and for a duplicate of a tag
    text: str | None = None  # its value, if FFmpeg may have read that as a tag


MANIFEST = Chunk("Content Credentials")


class Span(NamedTuple):
    """A chunk's byte offsets in `file`: its header is at `start`, and its payload runs from `body` to `end`."""

    file: BinaryIO
    name: bytes
    start: int
    body: int
    end: int

    def read_payload(self, limit: int = MAX_CHUNK_BYTES) -> bytes:
        """Read up to `limit` bytes of the payload."""
        return read_at(self.file, self.body, min(self.end - self.body, limit))


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    """Read `count` bytes at `offset`, or all remaining bytes if `count` is -1."""
    file.seek(offset)
    return file.read(count)


def write_at(file: BinaryIO, offset: int, data: bytes) -> None:
    """Overwrite the bytes at `offset`."""
    file.seek(offset)
    file.write(data)


def get_size(file: BinaryIO) -> int:
    """Return the size in bytes."""
    return file.seek(0, io.SEEK_END)


def insert_at(file: BinaryIO, offset: int, data: bytes) -> None:
    """Insert `data`, moving the rest of the file block by block so that memory does not depend on its size."""
    for start in reversed(range(offset, get_size(file), _BLOCK_SIZE)):
        write_at(file, start + len(data), read_at(file, start, _BLOCK_SIZE))
    write_at(file, offset, data)


def add_to_size(file: BinaryIO, offset: int, count: int, order: Literal["big", "little"], width: int = 4) -> None:
    """Add `count` to the size field of `width` bytes at `offset`."""
    write_at(file, offset, (int.from_bytes(read_at(file, offset, width), order) + count).to_bytes(width, order))


def format_name(name: bytes) -> str:
    """Return a chunk's name as printable text."""
    return "".join(character if character.isprintable() else "?" for character in name.decode("latin-1")).strip()


def is_safe_to_copy(payload: bytes) -> bool:
    """Return whether a payload of unknown meaning is too small, and lacks the signature, to contain unmarked media."""
    return len(payload) <= _MAX_OPAQUE_BYTES and not _MEDIA_SIGNATURE.search(payload)


def iter_trailer(file: BinaryIO, offset: int) -> Iterator[Chunk]:
    """Yield an entry for the bytes after the container's end at `offset`, unless they are padding."""
    if read_at(file, offset, MAX_CHUNK_BYTES).strip(b"\0\xff\r\n "):
        yield Chunk(f"{get_size(file) - offset:,} trailing bytes (such as an appended video)")
