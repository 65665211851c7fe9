"""The metadata around raw audio streams such as MP3 and FLAC: ID3v2 frames, FLAC blocks and APEv2 tags."""

from collections.abc import Iterator
from typing import BinaryIO

from .chunks import MANIFEST, Chunk, format_name, get_size, insert_at, is_safe_to_copy, read_at, write_at

_HEADER_SIZE = 10
# Cover art, chapters and private data, which FFmpeg copies, and seek tables. Text frames start with "T".
_HANDLED = b"APIC PIC CHAP CTOC PRIV MLLT ASPI SEEK".split()
_READ_AS_TAGS = b"COMM COM USLT ULT".split()
_INVALIDATED = b"SIGN AENC ENCR".split()
_FLAC_HANDLED, _FLAC_APPLICATION, _FLAC_CUESHEET, _FLAC_STREAMINFO_END = (0, 1, 3, 4, 6), 2, 5, 42


def _decode_syncsafe(data: bytes) -> int:
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(reversed(data)))


def _encode_syncsafe(number: int) -> bytes:
    return bytes(number >> shift & 0x7F for shift in (21, 14, 7, 0))


def get_id3_size(file: BinaryIO, offset: int = 0) -> int:
    """Return the size of the ID3v2 tag at `offset` with its header and footer, or 0 if there is none."""
    header = read_at(file, offset, _HEADER_SIZE)
    if len(header) < _HEADER_SIZE or not header.startswith(b"ID3"):
        return 0
    return min(_decode_syncsafe(header[6:]) + _HEADER_SIZE * (2 if header[5] & 0x10 else 1), get_size(file) - offset)


def iter_id3_frames(file: BinaryIO, tag_offset: int = 0) -> Iterator[Chunk]:
    """Yield the inventory of the ID3v2 tag at `tag_offset`, with the copyable frames encoded as version 2.4."""
    if not (tag := read_at(file, tag_offset, get_id3_size(file, tag_offset))):
        return
    version, flags, body = tag[3], tag[5], tag[_HEADER_SIZE:]
    if flags & 0x80 and version < 4:
        body = body.replace(b"\xff\0", b"\xff")
    decode_size = _decode_syncsafe if version == 4 else int.from_bytes
    width, header_size = (3, 6) if version == 2 else (4, 10)
    offset = decode_size(body[:4]) + 4 * (version == 3) if flags & 0x40 else 0  # the extended header
    while len(header := body[offset : offset + header_size]) == header_size and (name := header[:width]).isalnum():
        start = offset + header_size
        offset = start + decode_size(header[width : 2 * width])
        payload = body[start:offset]
        if name == b"GEOB" and b"c2pa" in payload[:64]:
            yield MANIFEST
        elif not (name.startswith(b"T") or name in _HANDLED or b"iTunSMPB" in payload.replace(b"\0", b"")):
            is_valid = version > 2 and not header[-1] and offset <= len(body) and name not in _INVALIDATED
            data = name + _encode_syncsafe(len(payload)) + bytes(2) + payload
            label = f"ID3 frame {format_name(name)}"
            yield Chunk(label, data if is_valid and is_safe_to_copy(payload) else b"", name not in _READ_AS_TAGS)


def insert_id3_frames(file: BinaryIO, data: bytes, offset: int = 0) -> int:
    """Insert frames into the tag at `offset`, and return the number of bytes added, which is even as IFF requires."""
    tag_size = get_id3_size(file, offset)
    insert_at(file, offset + tag_size, padding := bytes(len(data) % 2))
    insert_at(file, offset + _HEADER_SIZE, data)
    write_at(file, offset + 6, _encode_syncsafe(tag_size - _HEADER_SIZE + len(data + padding)))
    return len(data + padding)


def insert_id3_xmp(file: BinaryIO, packet: bytes) -> None:
    """Insert an XMP packet into the ID3v2.4 tag with which FFmpeg starts an MP3 file."""
    payload = b"XMP\0" + packet
    insert_id3_frames(file, b"PRIV" + _encode_syncsafe(len(payload)) + bytes(2) + payload)


def iter_stream_chunks(file: BinaryIO) -> Iterator[Chunk]:
    """Yield the inventory of a file that has no container, only metadata before and after its stream."""
    yield from iter_id3_frames(file)
    offset = get_id3_size(file) + 4
    has_block = read_at(file, offset - 4, 4) == b"fLaC"
    while has_block and len(header := read_at(file, offset, 4)) == 4:
        has_block, block_type, size = not header[0] & 0x80, header[0] & 0x7F, int.from_bytes(header[1:])
        if block_type == _FLAC_CUESHEET:
            yield Chunk("FLAC block CUESHEET", bytes([block_type]) + header[1:] + file.read(size))
        elif block_type == _FLAC_APPLICATION:  # its format is private, and may describe the original samples
            yield Chunk(f"FLAC block APPLICATION {format_name(file.read(4))}")
        elif block_type not in _FLAC_HANDLED:
            yield Chunk(f"FLAC block of type {block_type}")
        offset += 4 + size
    if b"APETAGEX" in read_at(file, max(get_size(file) - 160, 0), 160):  # last, or before an ID3v1 tag
        yield Chunk("APEv2 tag")


def insert_flac_blocks(file: BinaryIO, data: bytes) -> None:
    """Insert blocks after STREAMINFO."""
    insert_at(file, _FLAC_STREAMINFO_END, data)
