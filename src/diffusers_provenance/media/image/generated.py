"""A PIL image whose `save` method declares the file AI-generated."""

import copy
from typing import Any, override

from PIL import ExifTags, Image, PngImagePlugin

from ..xmp import build_generated_xmp
from .metadata import PNG_XMP_KEYWORD


class GeneratedImage(Image.Image):
    """Adds IPTC's `DigitalSourceType` to the caller's options, in PNG, JPEG, WebP, AVIF, HEIF and TIFF files.

    Pillow writes no XMP from `info` in most formats, and a preset `encoderinfo` would replace the caller's `pnginfo`.
    An image that is derived from this one, such as by `resize`, is a plain `Image`.
    """

    @override
    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        # Each encoder ignores the options of the others, so the format need not be known.
        output_id, png_info = self.info.get("output_id"), params.get("pnginfo") or PngImagePlugin.PngInfo()
        params["xmp"] = xmp = build_generated_xmp(output_id, params.get("xmp") or self.info.get("xmp"))
        keyword = PNG_XMP_KEYWORD.encode()
        params["pnginfo"] = png_info = copy.deepcopy(png_info)
        if not any(chunk[1].startswith(keyword) for chunk in png_info.chunks):
            png_info.add_itxt(PNG_XMP_KEYWORD, xmp.decode(errors="replace"))
        if "exif" not in params:  # the TIFF encoder reads `exif` only if there is no `tiffinfo`
            params["tiffinfo"] = tags = copy.deepcopy(params.get("tiffinfo") or {})
            tags.setdefault(ExifTags.Base.XMLPacket, xmp)
        super().save(fp, format, **params)


def declare_generated(image: Image.Image, output_id: str | None = None) -> GeneratedImage:
    """Return a copy of `image` that is saved with IPTC's `DigitalSourceType`, and with `output_id` if it is set."""
    generated = GeneratedImage()
    generated.__setstate__(Image.Image.__getstate__(image))
    generated.info = image.info | ({"output_id": output_id} if output_id else {})
    return generated
