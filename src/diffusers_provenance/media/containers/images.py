"""The segments, extensions, chunks and tags of JPEG, GIF, WebP and TIFF files."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from PIL import TiffImagePlugin, TiffTags
from PIL.ExifTags import IFD, Base

from .chunks import MANIFEST, Chunk, format_name, get_size, insert_at, is_safe_to_copy, iter_trailer, read_at, write_at
from .iff import iter_iff_spans

# A marker other than a stuffed zero, a restart or the start of the image: none of those has a length.
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_JPEG_END, _JPEG_COMMENT = b"\xd9", b"\xfe"
# Rewritten by the encoder, or compared by value.
_JPEG_HANDLED = (b"JFIF", b"JFXX", b"Adobe", b"Exif\0", b"ICC_PROFILE\0", b"MPF\0", b"Photoshop 3.0\0")
_JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_GIF_HANDLED = (b"\xf9", b"\xfe", b"\xff\x0bNETSCAPE2.0", b"\xff\x0bANIMEXTS1.0")  # timing, comment and loop count
_WEBP_HANDLED = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP", b"EXIF", b"XMP ")
_TIFF_HANDLED = (IFD.Exif, IFD.GPSInfo, Base.IPTCNAA, Base.InterColorProfile, Base.ImageResources)
_TIFF_FIRST_PRIVATE_TAG, _TIFF_MANIFEST = 0x8000, 0xCD41


def _iter_jpeg_markers(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each segment's marker, start and end, up to the end of the image."""
    end, name = 2, b""
    while name != _JPEG_END and (marker := _JPEG_MARKER.search(data, end)):
        name, end = marker[1], marker.end()
        end += 0 if name == _JPEG_END else int.from_bytes(data[end : end + 2])
        yield name, marker.start(), end


def iter_jpeg_segments(file: BinaryIO) -> Iterator[Chunk]:
    """Yield the inventory. Unknown APPn segments are not copied: they may contain previews, raw data and offsets."""
    data, comments = read_at(file, 0, -1), []
    for name, start, end in _iter_jpeg_markers(data):
        if name == _JPEG_END:
            yield from iter_trailer(file, end)
        elif name == _JPEG_COMMENT:
            comments.append(Chunk("JPEG comment (repeated)", data[start:end]))
        elif (number := name[0] - 0xE0) in range(16):
            payload = data[start + 4 : end]
            label = f"JPEG segment APP{number} {format_name(payload[:40].partition(b'\0')[0])}".strip()
            if number == 11 and payload.startswith(b"JP"):
                yield MANIFEST
            elif payload.startswith(b"Ducky"):  # Photoshop's export settings
                yield Chunk(label, data[start:end], is_reported=False)
            elif not payload.startswith((*_JPEG_HANDLED, _JPEG_XMP)):
                yield Chunk(label)
    yield from comments[:-1]  # Pillow passes on only the last comment


def insert_jpeg_segments(file: BinaryIO, data: bytes) -> None:
    """Insert segments after the APPn segments."""
    markers = _iter_jpeg_markers(read_at(file, 0, -1))
    insert_at(file, next(start for name, start, _ in markers if name[0] not in range(0xE0, 0xF0)), data)


def iter_gif_extensions(file: BinaryIO) -> Iterator[Chunk]:
    """Yield the inventory."""
    data = read_at(file, 0, -1)

    def get_palette_size(flags_offset: int) -> int:
        flags = int.from_bytes(data[flags_offset : flags_offset + 1])
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    offset = 13 + get_palette_size(10)
    while (introducer := data[offset : offset + 1]) not in (b";", b""):
        start = offset + 1
        if introducer not in (b"!", b","):  # decoders skip stray bytes
            offset = start
            continue
        offset += 2 if introducer == b"!" else 11 + get_palette_size(offset + 9)
        while offset < len(data) and data[offset]:
            offset += data[offset] + 1
        offset += 1
        if introducer == b"," or (payload := data[start:offset]).startswith(_GIF_HANDLED):
            continue
        if payload.startswith(b"\xff\x0bC2PA_GIF"):
            yield MANIFEST
        elif payload.startswith(b"\xff"):
            is_copied = offset < len(data) and is_safe_to_copy(payload) and b"Thumbnails" not in payload
            name = format_name(payload[2:13])
            yield Chunk(f"GIF extension {name}", b"!" + payload if is_copied else b"", name != "ImageMagick")
        else:
            yield Chunk(f"GIF extension 0x{payload[:1].hex()}")
    yield from iter_trailer(file, offset + 1)


def insert_gif_extensions(file: BinaryIO, data: bytes) -> None:
    """Insert extensions before the trailer. They require version 89a."""
    write_at(file, 0, b"GIF89a")
    write_at(file, get_size(file) - 1, data + b";")


def iter_webp_chunks(file: BinaryIO) -> Iterator[Chunk]:
    """Yield the inventory."""
    end = 8 + int.from_bytes(read_at(file, 4, 4), "little")
    for span in iter_iff_spans(file):
        if span.start < end and span.name not in _WEBP_HANDLED:
            yield MANIFEST if span.name == b"C2PA" else Chunk(f"WebP chunk {format_name(span.name)}")
    yield from iter_trailer(file, end)


def iter_tiff_tags(file: BinaryIO) -> Iterator[Chunk]:
    """Yield the first page's private tags, such as GeoTIFF's, and its sub-images. Text tags are copied as EXIF."""
    file.seek(0)
    for tag, tag_type in TiffImagePlugin.TiffImageFile(file).tag_v2.tagtype.items():
        is_private = tag >= _TIFF_FIRST_PRIVATE_TAG and tag not in range(Base.XPTitle, Base.XPSubject + 1)
        if tag == _TIFF_MANIFEST:
            yield MANIFEST
        elif tag == Base.SubIFDs or (is_private and tag_type != TiffTags.ASCII and tag not in _TIFF_HANDLED):
            yield Chunk(f"TIFF tag {tag}")
