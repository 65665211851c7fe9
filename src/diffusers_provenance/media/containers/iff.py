"""The chunks of RIFF, RF64, AIFF and CAF files."""

import re
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from .chunks import MANIFEST, MAX_CHUNK_BYTES, Chunk, Span, add_to_size, format_name, get_size, insert_at, read_at
from .id3 import insert_id3_frames, iter_id3_frames


def iter_iff_spans(file: BinaryIO) -> Iterator[Span]:
    """Yield the top-level chunks. The last chunk of a truncated file ends beyond the file."""
    magic, file_size = read_at(file, 0, 4), get_size(file)
    header = struct.Struct({b"FORM": ">4sI", b"RIFX": ">4sI", b"caff": ">4sQ"}.get(magic, "<4sI"))
    offset = 8 if magic == b"caff" else 12
    while (body := offset + header.size) <= file_size:
        name, size = header.unpack(read_at(file, offset, header.size))
        if not re.fullmatch(rb"[ -~]{4}", name):
            return
        if name == b"data" and magic in (b"RF64", b"BW64"):
            size = int.from_bytes(read_at(file, 28, 8), "little")
        yield Span(file, name, offset, body, body + size)
        offset = body + size + (size % 2 if magic != b"caff" else 0)


def _read_chunk(span: Span) -> bytes:
    """Return the padded chunk, or nothing if it is too large, truncated, or big-endian unlike every written WAV."""
    size = span.end - span.start
    if size > MAX_CHUNK_BYTES or span.end > get_size(span.file) or read_at(span.file, 0, 4) == b"RIFX":
        return b""
    return read_at(span.file, span.start, size) + bytes(size % 2)


class IffFormat(NamedTuple):
    """An audio format's chunk names. An unknown chunk is not copied: it may contain a checksum or the samples."""

    name: str
    handled: bytes  # samples, layout, padding, peak caches, and what FFmpeg reads as tags
    copied: bytes = b""

    def iter_chunks(self, file: BinaryIO) -> Iterator[Chunk]:
        """Yield the inventory of `file`."""
        for span in iter_iff_spans(file):
            name, label = span.name.strip(), f"{self.name} chunk {format_name(span.name)}"
            if name == b"data" and span.body == span.end:  # written to a pipe: the samples follow, not chunks
                return
            if name == b"C2PA":
                yield MANIFEST
            elif name.lower() == b"id3":
                yield from (frames := list(iter_id3_frames(file, span.body)))
                # FFmpeg writes no ID3 tag into a WAV, so the entire tag is copied unless a frame must not be.
                if self is WAV and all(frame.data for frame in frames) and b"c2pa" not in (data := _read_chunk(span)):
                    yield Chunk(label, data, is_reported=False)
            elif name == b"LIST":
                if (list_type := span.read_payload(4)) != b"INFO":
                    yield Chunk(f"{label} {format_name(list_type)}", _read_chunk(span) if list_type == b"adtl" else b"")
            elif name not in self.handled.split():
                yield Chunk(label, _read_chunk(span) if name in self.copied.split() else b"")


_WAV_COPIED = b"smpl cue plst inst acid iXML axml chna cart _PMX"
_AIFF_COPIED = b"MARK INST COMT MIDI AESD basc trns cate"
WAV = IffFormat("WAV", b"fmt data fact ds64 JUNK junk PAD FLLR PEAK levl bext", _WAV_COPIED)
AIFF = IffFormat("AIFF", b"COMM SSND FVER CHAN FLLR PEAK NAME AUTH ANNO (c)", _AIFF_COPIED)
CAF = IffFormat("CAF", b"desc data pakt kuki chan free peak ovvw info")


def append_chunks(file: BinaryIO, data: bytes) -> None:
    """Append chunks to a WAV or AIFF file, and update its size field."""
    magic = read_at(file, 0, 4)
    insert_at(file, get_size(file), data)
    offset, width = (20, 8) if magic == b"RF64" else (4, 4)
    add_to_size(file, offset, len(data), "big" if magic == b"FORM" else "little", width)


def insert_aiff_frames(file: BinaryIO, data: bytes) -> None:
    """Insert frames into the ID3 chunk of an AIFF file, which must have one."""
    tag = next(span for span in iter_iff_spans(file) if span.name == b"ID3 ")
    byte_count = insert_id3_frames(file, data, tag.body)
    for offset in (4, tag.start + 4):
        add_to_size(file, offset, byte_count, "big")


def append_wav_xmp(file: BinaryIO, packet: bytes) -> None:
    """Append an XMP packet to a WAV file."""
    append_chunks(file, struct.pack("<4sI", b"_PMX", len(packet)) + packet + bytes(len(packet) % 2))
