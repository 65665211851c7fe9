"""The ancillary chunks of PNG files."""

import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from PIL import PngImagePlugin

from ...core import UnreadableFile
from .chunks import MANIFEST, Chunk, Span, format_name, get_size, insert_at, is_safe_to_copy, iter_trailer, read_at

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MAX_TEXT_BYTES = 64 << 20  # Pillow's default for the total
# Image data and what is derived from it, then metadata that is compared by value.
_HANDLED = b"IHDR PLTE IDAT IEND tRNS acTL fcTL fdAT sBIT hIST sPLT iDOT eXIf iCCP gAMA cHRM sRGB".split()
_TEXT = b"tEXt zTXt iTXt".split()
_HINTS = b"pHYs tIME".split()
# Flagged unsafe to copy, but still valid: marking preserves the colour space and the geometry.
_STILL_VALID = b"cICP mDCV cLLI sTER sCAL pCAL tIME".split()


def _iter_spans(file: BinaryIO) -> Iterator[Span]:
    offset, name, file_size = len(SIGNATURE), b"", get_size(file)
    while name != b"IEND" and offset + 12 <= file_size:
        size, name = struct.unpack(">I4s", read_at(file, offset, 8))
        yield Span(file, name, offset, offset + 8, min(offset + 8 + size, file_size))
        offset += size + 12


def _pack_chunk(name: bytes, payload: bytes) -> bytes:
    return struct.pack(">I4s", len(payload), name) + payload + zlib.crc32(name + payload).to_bytes(4)


def _convert_background(file: BinaryIO, spans: Sequence[Span], payload: bytes) -> bytes:
    """Return a bKGD payload for the bit depth and colour type in which the image is written."""
    depth, colour_type = read_at(file, 24, 2)
    if colour_type == 3:
        palette = b"".join(span.read_payload() for span in spans if span.name == b"PLTE")
        return b"".join(level.to_bytes(2) for level in palette[3 * int.from_bytes(payload) :][:3])
    if (depth, colour_type) == (16, 0):
        return payload
    levels = [int.from_bytes(payload[index : index + 2]) for index in range(0, len(payload), 2)]
    levels *= 3 if (depth, colour_type) == (16, 4) else 1  # Pillow reads these as RGBA
    return b"".join(min(level * 255 // (2**depth - 1), 255).to_bytes(2) for level in levels)


def iter_png_chunks(file: BinaryIO) -> Iterator[Chunk]:
    """Yield the inventory."""
    spans = list(_iter_spans(file))
    keywords = {span: span.read_payload(80).partition(b"\0")[0] for span in spans if span.name in _TEXT}
    last_by_keyword = {keyword: span for span, keyword in keywords.items()}
    for span in spans:
        name, label = span.name, f"PNG chunk {format_name(span.name)}"
        if name == b"caBX":
            yield MANIFEST
        elif name in _TEXT:
            if span != last_by_keyword[keywords[span]]:  # Pillow passes on only a keyword's last text
                data = _pack_chunk(name, span.read_payload(_MAX_TEXT_BYTES))
                yield Chunk(f"PNG text {format_name(keywords[span])} (repeated)", data)
        elif name == b"bKGD":
            payload = _convert_background(file, spans, span.read_payload(6))
            yield Chunk(label, payload and _pack_chunk(name, payload), is_reported=False)
        elif name not in _HANDLED:
            is_copied = is_safe_to_copy(payload := span.read_payload()) and (name in _STILL_VALID or name[3:].islower())
            yield Chunk(label, _pack_chunk(name, payload) if is_copied else b"", name not in _HINTS)
    yield from iter_trailer(file, spans[-1].end + 4)


def insert_png_chunks(file: BinaryIO, data: bytes) -> None:
    """Insert chunks after IHDR."""
    insert_at(file, next(_iter_spans(file)).end + 4, data)


def insert_png_xmp(file: BinaryIO, packet: bytes) -> None:
    """Insert an XMP packet as an uncompressed iTXt chunk."""
    insert_png_chunks(file, _pack_chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + packet))


def _split_compressed_text(name: bytes, payload: bytes) -> tuple[bytes, bytes]:
    """Return the header of the same chunk without compression, and the zlib stream, which may be empty."""
    keyword, _, rest = payload.partition(b"\0")
    if name == b"zTXt":
        return keyword + b"\0", rest[1:]
    *language, stream = rest[2:].split(b"\0", 2)
    return b"\0".join([keyword, b"", b"", *language, b""]), stream if rest[:1] == b"\1" else b""


def inflate_long_text(file: BinaryIO) -> BinaryIO:
    """Return `file`, or a copy in which the text chunks that Pillow would refuse to decompress are uncompressed.

    Pillow's limit is a global, which belongs to the host program.
    """
    if read_at(file, 0, len(SIGNATURE)) != SIGNATURE:
        return file
    parts, offset, remaining = [], 0, _MAX_TEXT_BYTES
    for span in _iter_spans(file):
        if span.name not in (b"zTXt", b"iTXt"):
            continue
        header, stream = _split_compressed_text(span.name, span.read_payload(_MAX_TEXT_BYTES))
        try:
            text = zlib.decompressobj().decompress(stream, remaining + 1)
        except zlib.error:  # Pillow ignores the chunk
            continue
        if (remaining := remaining - len(text)) < 0:
            raise UnreadableFile(f"its text chunks decompress to more than the limit of {_MAX_TEXT_BYTES >> 20} MiB")
        if len(text) >= PngImagePlugin.MAX_TEXT_CHUNK:
            chunk = _pack_chunk(span.name.replace(b"zT", b"tE"), header + text)
            parts += [read_at(file, offset, span.start - offset), chunk]
            offset = span.end + 4
    return io.BytesIO(b"".join([*parts, read_at(file, offset, -1)])) if parts else file
