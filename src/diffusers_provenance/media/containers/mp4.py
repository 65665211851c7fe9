"""The boxes of ISO base media files: MP4, QuickTime, HEIF and AVIF."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

from .chunks import MANIFEST, Chunk, Span, add_to_size, format_name, get_size, insert_at, is_safe_to_copy, read_at

_STRUCTURE = b"ftyp styp meta moov mdat moof mfra sidx free skip wide".split()
_XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_ITEMS_HANDLED = (b"covr", b"gnre", b"\xa9too", b"free", b"iTunSMPB", b"Encoding Params")
_NUMERIC_ITEMS_READ_AS_TAGS = b"trkn disk cpil pgap stik rtng hdvd pcst tves tvsn akID".split()


def iter_box_spans(file: BinaryIO, parent: Span | None = None) -> Iterator[Span]:
    """Yield the boxes in `parent`, or at the top level."""
    offset, end = (parent.body, min(parent.end, get_size(file))) if parent else (0, get_size(file))
    if parent and parent.name == b"meta" and read_at(file, offset, 4) == bytes(4):
        offset += 4  # the version and flags, which QuickTime omits
    while offset + 8 <= end:
        size, name = struct.unpack(">I4s", read_at(file, offset, 8))
        header_size = 16 if size == 1 else 8
        size = int.from_bytes(file.read(8)) if size == 1 else size or end - offset
        if size < header_size:
            return
        yield Span(file, name, offset, offset + header_size, offset + size)
        offset += size


def _find_item_list_path(file: BinaryIO) -> dict[bytes, Span]:
    """Return the nested boxes down to the list of iTunes items, as far as they exist."""
    path, box = {}, None
    for name in (b"moov", b"udta", b"meta", b"ilst"):
        if not (box := next((child for child in iter_box_spans(file, box) if child.name == name), None)):
            break
        path[name] = box
    return path


def iter_mp4_boxes(file: BinaryIO) -> Iterator[Chunk]:
    """Yield the inventory: unknown top-level boxes, user data and iTunes items."""
    for box in iter_box_spans(file):
        if box.name == b"uuid" and box.read_payload(4) == b"\xd8\xfe\xc3\xd6":
            yield MANIFEST
        elif box.name not in _STRUCTURE:
            yield Chunk(f"box {format_name(box.name)}")
    path = _find_item_list_path(file)
    for box in iter_box_spans(file, path[b"udta"]) if b"udta" in path else ():
        if box.name not in (b"meta", b"chpl", b"free") and not box.name.startswith(b"\xa9"):
            yield Chunk(f"MP4 user data {format_name(box.name)}")
    for item in iter_box_spans(file, path[b"ilst"]) if b"ilst" in path else ():
        fields = {box.name: box.read_payload() for box in iter_box_spans(file, item)}
        name, payload = fields.get(b"name", b"")[4:] or item.name, item.read_payload()
        # A name that starts with a zero byte is an index into QuickTime's keys, which are tags.
        if name not in _ITEMS_HANDLED and not name.startswith(b"\0"):
            data = (len(payload) + 8).to_bytes(4) + item.name + payload if is_safe_to_copy(payload) else b""
            text = fields.get(b"data", b"")[8:].decode(errors="replace")
            yield Chunk(f"MP4 atom {format_name(name)}", data, name not in _NUMERIC_ITEMS_READ_AS_TAGS, text)


def insert_mp4_items(file: BinaryIO, data: bytes) -> None:
    """Append iTunes items to the item list, if there is one. FFmpeg writes it after the samples, which do not move."""
    if item_list := (path := _find_item_list_path(file)).get(b"ilst"):
        insert_at(file, item_list.end, data)
        for box in path.values():
            add_to_size(file, box.start, len(data), "big")


def append_mp4_xmp(file: BinaryIO, packet: bytes) -> None:
    """Append an XMP packet as a top-level box."""
    insert_at(file, get_size(file), (24 + len(packet)).to_bytes(4) + b"uuid" + _XMP_UUID + packet)
