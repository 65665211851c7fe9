"""Copies an image's credits, camera data and colour description between files, in the form of Pillow's `info`."""

import math
import re
import struct
from contextlib import suppress
from typing import IO, Any

from PIL import AvifImagePlugin, Image, ImageOps, PngImagePlugin, TiffImagePlugin, TiffTags
from PIL.ExifTags import Base

from .exif import NESTED_IFDS, PARSING_ERRORS, encode_exif, get_portable_tags, parse_exif, remove_thumbnail

Info = dict[Any, Any]

_IPTC = 0x0404  # the only Photoshop resource that is copied: another contains an unmarked thumbnail
_PHOTOSHOP_PATHS = range(2000, 3000)
_XMP_THUMBNAILS = re.compile(rb"<(x[ma]p:Thumbnails)>.*?(</\1>|\Z)", re.DOTALL)
_MAX_JPEG_SEGMENT_BYTES = 65_000
PNG_XMP_KEYWORD = "XML:com.adobe.xmp"
_CORRUPT_EXIF_KEY = "exif_was_damaged"
_SRGB_GAMMA, _SRGB_CHROMATICITY = 0.45455, (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)


def _read_avif_properties(file: IO[bytes]) -> Info:
    """Read the bit depth and the colour codes, which Pillow does not pass on, under pillow-heif's names."""
    file.seek(0)
    header = file.read(4096).partition(b"mdat")[0]
    info: Info = {}
    if depth := re.search(rb"pixi\0{4}.(.)", header, re.DOTALL):
        info["bit_depth"] = ord(depth[1])
    if codes := re.search(rb"colrnclx\0(.)\0(.)", header, re.DOTALL):
        info["nclx_profile"] = {"color_primaries": ord(codes[1]), "transfer_characteristics": ord(codes[2])}
    return info


def apply_exif_orientation(image: Image.Image) -> tuple[Image.Image, Info]:
    """Return `image` as a viewer displays it, and its metadata without thumbnails. Corrupt EXIF is not an error."""
    info = _read_avif_properties(image.fp) if isinstance(image, AvifImagePlugin.AvifImageFile) and image.fp else {}
    orientation = 1
    if isinstance(image, TiffImagePlugin.TiffImageFile) and Base.IPTCNAA in image.tag_v2:
        image.tag_v2.tagtype[Base.IPTCNAA] = TiffTags.UNDEFINED  # most writers call these bytes integers
        info["photoshop"] = {_IPTC: image.tag_v2[Base.IPTCNAA]}
    portable = get_portable_tags(image.getexif()) if image.format == "TIFF" else None  # while its file is open
    image.load()
    with suppress(*PARSING_ERRORS):
        orientation = image.getexif().get(Base.Orientation, 1)
    if orientation in range(2, 9):
        portable = portable or get_portable_tags(image.getexif())
        image = image.copy()
        for key in ("exif", "Raw profile type exif"):  # or Pillow would rewrite them
            image.info.pop(key, None)
        image.getexif()[Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
    if isinstance(exif := image.info.get("exif"), bytes):
        info["exif"] = remove_thumbnail(exif)
    if isinstance(xmp := image.info.get("xmp"), bytes):
        info["xmp"] = _XMP_THUMBNAILS.sub(b"", xmp)
    if portable:
        tags, is_corrupt = portable
        info |= ({"exif": encode_exif(tags)} if tags else {}) | ({_CORRUPT_EXIF_KEY: True} if is_corrupt else {})
    return image, {key: value for key, value in image.info.items() if key not in ("transparency", "compression")} | info


def _get_iptc(info: Info) -> bytes:
    return bytes(info.get("photoshop", {}).get(_IPTC, b""))


def _get_texts(info: Info) -> dict[str, str]:
    """Return a PNG's text chunks, and the comment of a JPEG or a GIF."""
    texts = {key: text for key, text in info.items() if isinstance(text, str) and key != PNG_XMP_KEYWORD}
    if isinstance(comment := info.get("comment"), bytes):
        texts["Comment"] = comment.decode(errors="replace")
    return texts


def _remove_texts(info: Info) -> Info:
    """Return `info` without a PNG's text chunks, whose keywords may collide with any key."""
    return {key: value for key, value in info.items() if not isinstance(value, str)}


def _build_png_info(info: Info, texts: dict[str, str]) -> PngImagePlugin.PngInfo:
    chunks = PngImagePlugin.PngInfo()
    for key, text in texts.items():
        chunks.add_itxt(key, text)
    if xmp := info.get("xmp"):
        chunks.add_itxt(PNG_XMP_KEYWORD, xmp.decode(errors="replace"))
    for name, values in ((b"gAMA", [info["gamma"]] if "gamma" in info else ()), (b"cHRM", info.get("chromaticity"))):
        if values:
            chunks.add(name, struct.pack(f">{len(values)}I", *(round(100_000 * value) for value in values)))
    if "srgb" in info:
        chunks.add(b"sRGB", bytes([info["srgb"]]))
    return chunks


def _pack_iptc_segment(iptc: bytes) -> bytes:
    resource = b"Photoshop 3.0\x008BIM" + struct.pack(">HHI", _IPTC, 0, len(iptc)) + iptc + bytes(len(iptc) % 2)
    return b"\xff\xed" + struct.pack(">H", len(resource) + 2) + resource


def _get_tiff_options(info: Info, is_single: bool) -> dict[str, Any]:
    # Pillow writes nested tags reliably only into a single page, and only without compression.
    tags = {tag: value for tag, value in parse_exif(info.get("exif")).items() if is_single or tag not in NESTED_IFDS}
    packets = {Base.XMLPacket: info.get("xmp"), Base.IPTCNAA: _get_iptc(info)}
    tags |= {int(tag): data for tag, data in packets.items() if data}
    return {"tiffinfo": tags} | ({"compression": "raw"} if tags.keys() & NESTED_IFDS else {})


def get_save_options(info: Info, format: str, frame_count: int) -> dict[str, Any]:
    """Return the metadata options for `Image.save`, which ignores those that `format` does not support."""
    info, texts = _remove_texts(info), _get_texts(info)
    options = {key: info[key] for key in ("icc_profile", "exif", "xmp", "dpi", "comment") if info.get(key)}
    if format == "PNG":
        return options | {"pnginfo": _build_png_info(info, texts)}
    if format == "TIFF":
        return options | _get_tiff_options(info, is_single=frame_count == 1)
    if format == "HEIF" and (colour := info.get("nclx_profile")):
        return options | {"nclx_profile": colour | {"matrix_coefficients": 6, "full_range_flag": 1}}
    if format == "AVIF":  # Pillow would rewrite EXIF that contains an orientation
        options["exif"] = encode_exif(tags) if (tags := parse_exif(info.get("exif"))) else b""
    if format == "JPEG" and 0 < len(_get_iptc(info)) < _MAX_JPEG_SEGMENT_BYTES:
        options["extra"] = _pack_iptc_segment(_get_iptc(info))
    if comment := texts.get("Comment"):
        options.setdefault("comment", comment.encode())
    return options


def _get_colour_space(info: Info) -> object:
    """Return a comparable description of the colour space, or `None` for sRGB."""
    if profile := info.get("icc_profile"):
        return profile
    if nclx := info.get("nclx_profile"):
        primaries, transfer = nclx["color_primaries"], nclx["transfer_characteristics"]
        return None if primaries in (1, 2) and transfer in (1, 2, 6, 13) else (primaries, transfer)  # 2 is unspecified
    declared = info.get("gamma", _SRGB_GAMMA), *info.get("chromaticity", _SRGB_CHROMATICITY)
    pairs = zip(declared, (_SRGB_GAMMA, *_SRGB_CHROMATICITY), strict=False)
    is_srgb = all(math.isclose(value, srgb, abs_tol=0.01) for value, srgb in pairs)
    return None if is_srgb or "srgb" in info else declared


def get_metadata_warnings(info: Info, saved: Info) -> list[str]:
    """Describe the metadata that is in a source's `info` but not in `saved`, the `info` of its copy."""
    texts = set(_get_texts(info).values()) - {"", *_get_texts(saved).values()}
    info, saved = _remove_texts(info), _remove_texts(saved)
    exif, saved_exif = info.get("exif"), saved.get("exif")
    is_dropped = {
        "colour profile": _get_colour_space(info) and _get_colour_space(info) != _get_colour_space(saved),
        "EXIF": exif and exif != saved_exif and (not saved_exif or parse_exif(exif).keys() - parse_exif(saved_exif)),
        "damaged EXIF tags": info.get(_CORRUPT_EXIF_KEY),
        "XMP": info.get("xmp") and not saved.get("xmp"),
        "IPTC": _get_iptc(info) and not _get_iptc(saved),
        "Photoshop paths": any(resource in _PHOTOSHOP_PATHS for resource in info.get("photoshop", ())),
        "text or comment": texts,
        "previews, depth maps or gain maps": any(info.get(key) for key in ("mp", "depth_images", "aux")),
    }
    return [f"not kept: its {name}" for name, missing in is_dropped.items() if missing]
