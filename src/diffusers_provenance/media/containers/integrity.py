"""Detects truncated and damaged containers, which FFmpeg reads as shorter audio without an error."""

import struct
import zlib
from typing import BinaryIO

from ...core import UnreadableFile
from .chunks import get_size, read_at
from .id3 import get_id3_size
from .iff import iter_iff_spans
from .mp4 import iter_box_spans

_OGG_HEADER = struct.Struct("<4sxB8xIIIB")
_OGG_FIRST_PAGE, _OGG_LAST_PAGE = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = 0x18538067, 0x1F43B675
_TS_PACKET_SIZES = (188, 204)  # from the sync byte, without and with error correction
# A program that writes to a pipe cannot fill in a size, and leaves one near 2**31 or 2**32, or all ones.
_PLACEHOLDER_SIZES = (range(0x7F00_0000, 0x8000_1000), range(0xFFFF_0000, 1 << 32), range((1 << 63) - 1, 1 << 64))


def _check_end(file: BinaryIO, end: int) -> None:
    if end > (file_size := get_size(file)):
        raise UnreadableFile(f"it is truncated or damaged: it has {file_size:,} bytes, but a header requires {end:,}")


def _check_declared_size(file: BinaryIO, offset: int, size: int) -> None:
    if not any(size in sizes for sizes in _PLACEHOLDER_SIZES):
        _check_end(file, offset + size)


def _compute_ogg_checksum(page: bytes) -> int:
    """Compute the CRC of a page. Ogg uses zlib's polynomial with the opposite bit order and no inversion."""
    page = page[:22] + bytes(4) + page[26:]
    checksum = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return int.from_bytes(checksum.to_bytes(4, "little").translate(_REVERSED_BITS))


def _check_ogg_pages(file: BinaryIO, allow_truncated: bool) -> None:
    offset, file_size = get_id3_size(file), get_size(file)
    next_numbers: dict[int, int] = {}  # by the serial number of each stream that has not ended
    while (header := read_at(file, offset, _OGG_HEADER.size)).startswith(b"OggS"):
        _, flags, serial, number, checksum, segment_count = _OGG_HEADER.unpack(header.ljust(_OGG_HEADER.size, b"\0"))
        size = _OGG_HEADER.size + segment_count + sum(read_at(file, offset + _OGG_HEADER.size, segment_count))
        if allow_truncated and offset + size > file_size:
            return
        _check_end(file, offset + size)
        if _compute_ogg_checksum(read_at(file, offset, size)) != checksum:
            raise UnreadableFile(f"it is damaged: the Ogg page at byte {offset:,} has a wrong checksum")
        if not flags & _OGG_FIRST_PAGE and next_numbers.pop(serial, number) != number:
            raise UnreadableFile(f"it is damaged: Ogg pages are missing before byte {offset:,}")
        if not flags & _OGG_LAST_PAGE:
            next_numbers[serial] = number + 1
        offset += size
    if next_numbers and not (allow_truncated and b"OggS".startswith(header)):
        raise UnreadableFile(f"it is truncated or damaged at byte {offset:,}: the Ogg stream has no end-of-stream page")


def _check_matroska_elements(file: BinaryIO) -> None:
    offset, end = 0, get_size(file)
    while offset < end:
        header = read_at(file, offset, 12).ljust(12, b"\0")
        id_width = 9 - header[0].bit_length()
        size_width = 9 - header[id_width].bit_length()
        if id_width > 4 or size_width > 8:
            raise UnreadableFile(f"it is damaged: there is no Matroska element at byte {offset:,}")
        element, unknown_size = int.from_bytes(header[:id_width]), (1 << 7 * size_width) - 1
        size = int.from_bytes(header[id_width : id_width + size_width]) & unknown_size
        offset += id_width + size_width
        if size != unknown_size:
            _check_end(file, offset + size)
            end = offset + size if element == _MATROSKA_SEGMENT else end
        if element not in (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER):  # their children follow
            offset += size


def check_container(file: BinaryIO, format_name: str, allow_truncated: bool) -> None:
    """Raise `UnreadableFile` if the structure of `file` shows missing audio.

    Args:
        file: The encoded audio.
        format_name: FFmpeg's name for the container format.
        allow_truncated: Accept an Ogg file or a transport stream that lacks only its end.
    """
    match format_name.partition(",")[0]:
        case "ogg":
            _check_ogg_pages(file, allow_truncated)
        case "mpegts" if not allow_truncated:
            if not any(read_at(file, max(get_size(file) - size, 0), 1) == b"G" for size in _TS_PACKET_SIZES):
                raise UnreadableFile("it is truncated: the transport stream ends inside a packet")
        case "matroska":
            _check_matroska_elements(file)
        case "wav" | "aiff" | "caf" | "avi":
            for span in iter_iff_spans(file):
                if span.name in (b"data", b"SSND") or span.read_payload(4) == b"movi":
                    _check_declared_size(file, span.body, span.end - span.body)
                    break
        case "mov":
            for box in iter_box_spans(file):
                if box.name in (b"mdat", b"moov", b"moof"):
                    _check_end(file, box.end)
        case "au":
            _check_declared_size(file, *struct.unpack(">II", read_at(file, 4, 8)))
        case "w64":
            _check_declared_size(file, 0, int.from_bytes(read_at(file, 16, 8), "little"))
