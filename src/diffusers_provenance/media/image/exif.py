"""Selects the EXIF tags that can be copied between files of any format."""

import struct
from contextlib import suppress
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

Tags = dict[int, Any]

NESTED_IFDS = (IFD.Exif, IFD.GPSInfo)
_BINARY_TAGS = {Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject, Base.Rating}
_BINARY_TAGS |= {Base.XResolution, Base.YResolution, Base.ResolutionUnit, Base.WhitePoint, Base.PrimaryChromaticities}
# What Pillow raises for a tag of the wrong type or length.
PARSING_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError, struct.error)


class _Latin1String(str):
    """Pillow reads a tag's bytes as Latin-1 and writes them as ASCII, which would turn `©` into `??`."""

    def encode(self, *_: Any, **__: Any) -> bytes:
        return str.encode(self, "latin-1", "replace")


def encode_exif(tags: Tags) -> bytes:
    """Serialise `tags` as an EXIF block."""
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def remove_thumbnail(data: bytes) -> bytes:
    """Erase the thumbnail, an unmarked copy of the image. Nothing moves, so a maker note's offsets stay valid."""
    base = 6 if data.startswith(b"Exif\0\0") else 0
    order, edited, exif = "<" if data[base:].startswith(b"II") else ">", bytearray(data), Image.Exif()
    with suppress(*PARSING_ERRORS):
        exif.load(data)
        thumbnail = exif.get_ifd(IFD.IFD1)
        is_jpeg = Base.JpegIFOffset in thumbnail
        start = base + thumbnail[Base.JpegIFOffset if is_jpeg else Base.StripOffsets]
        span = slice(start, start + thumbnail[Base.JpegIFByteCount if is_jpeg else Base.StripByteCounts])
        directory = base + struct.unpack_from(f"{order}I", data, base + 4)[0]
        link = directory + 2 + 12 * struct.unpack_from(f"{order}H", data, directory)[0]
        struct.pack_into("I", edited, link, 0)
        edited[span] = bytes(len(edited[span]))
    return bytes(edited)


def get_portable_tags(exif: Image.Exif) -> tuple[Tags, bool]:
    """Return the tags that do not describe a file's layout or orientation, and whether any was too corrupt to copy."""
    portable: Tags = {}
    is_corrupt = False
    for group in (None, *NESTED_IFDS):
        tags: Any = {}
        try:
            tags = exif.get_ifd(group) if group else exif
        except PARSING_ERRORS:
            is_corrupt = True
        for tag in tags.keys() - {Base.IPTCNAA}:
            try:
                value = exif.get_ifd(tag) if tag == IFD.Interop else tags[tag]  # may declare Adobe RGB
                value = _Latin1String(value) if isinstance(value, str) else value
                if group or tag in _BINARY_TAGS or isinstance(value, str):
                    encode_exif({group: {tag: value}} if group else {tag: value})
                    (portable.setdefault(group, {}) if group else portable)[tag] = value
            except PARSING_ERRORS:
                is_corrupt = True
    return portable, is_corrupt


def parse_exif(data: bytes | None) -> Tags:
    """Return the portable tags of an EXIF block, without those that are corrupt."""
    exif = Image.Exif()
    with suppress(*PARSING_ERRORS):
        exif.load(data or b"")
    return get_portable_tags(exif)[0]
