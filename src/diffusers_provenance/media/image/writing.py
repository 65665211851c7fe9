"""Encodes an image as a file's bytes, with all the metadata that the format supports."""

import io
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from ...core import ProvenanceError
from ..containers import copy_chunks, get_chunk_warnings
from . import metadata
from .channels import convert_to_float, remove_alpha, split_alpha
from .palette import quantize_colours
from .reading import FORMATS, DecodedImage, load_image

# Lossy formats use high quality and no chroma subsampling, which would erase a small image's watermark.
_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 97, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True, "method": 2},
    "AVIF": {"quality": 95, "subsampling": "4:4:4"},
    "HEIF": {"quality": 95, "chroma": 444},
    "TIFF": {"compression": "tiff_adobe_deflate"},
    "PNG": {"compress_level": 3},
    "GIF": {"optimize": False},  # `quantize_colours` leaves few unused colours to remove
}
_ALPHA_FORMATS = {"PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF"}
MULTI_FRAME_FORMATS = _ALPHA_FORMATS
_HIGH_DEPTH_FORMATS = {"PNG", "TIFF", "PPM"}
_LOSSLESS_FORMATS = {"PNG", "WEBP", "TIFF"}


def get_image_format(suffix: str) -> str:
    """Return Pillow's format for a file name extension, or raise `ProvenanceError` if it cannot be written."""
    if suffix.lower() not in FORMATS:
        raise ProvenanceError(f"cannot write {suffix!r} files; use one of {', '.join(sorted(FORMATS))}")
    return FORMATS[suffix.lower()]


def get_image_conversion_warnings(image: DecodedImage, format: str, saved: DecodedImage) -> list[str]:
    """Describe what the source of `image` contains that its copy in `format`, decoded as `saved`, does not."""
    messages, alpha = list(image.conversion_warnings), split_alpha(image.channels)[1]
    if alpha is not None and format not in _ALPHA_FORMATS and convert_to_float(alpha.min()) < 1:
        messages.append(f"{format} has no transparency, so the image was composited over white")
    if image.is_16_bit and format not in _HIGH_DEPTH_FORMATS:
        messages.append("reduced to 8 bits a channel")
    messages += metadata.get_metadata_warnings(image.info, saved.info)
    return messages + get_chunk_warnings(image.source, saved.source)


def _convert_to_pil(image: DecodedImage, format: str) -> Image.Image:
    """Return what the encoder of `format` gets, without metadata."""
    channels = image.channels if format in _ALPHA_FORMATS else remove_alpha(image.channels)
    pil_image = DecodedImage(channels, image.is_16_bit and format in _HIGH_DEPTH_FORMATS).to_pil()
    if format == "GIF" and pil_image.mode == "RGB":
        palette, indices = quantize_colours(pil_image)
        pil_image = Image.fromarray(indices)
        pil_image.putpalette(palette.tobytes())
    return pil_image


def preview_frame(frame: DecodedImage, format: str) -> tuple[DecodedImage, DecodedImage]:
    """Return the frame to pass to `encode_image`, and that frame as a file in `format` will decode.

    A GIF's frame gets its palette here, so that it is not quantized a second time.
    """
    if format == "GIF" and frame.channels.shape[1] == 3:
        palette, indices = quantize_colours(frame.to_pil())
        frame = replace(frame, channels=torch.from_numpy(palette[indices[None]]).permute(0, 3, 1, 2))
        return frame, frame
    if format in _LOSSLESS_FORMATS and frame.channels.shape[1] >= 3:  # WebP converts grey to RGB
        return frame, load_image(_convert_to_pil(frame, format))
    return frame, load_image(encode_image(frame, format))


def encode_image(image: DecodedImage, format: str, later_frames: Sequence[DecodedImage] = ()) -> bytes:
    """Encode `image`, its metadata and any `later_frames` in a format from `get_image_format`."""
    options = _OPTIONS.get(format, {}) | metadata.get_save_options(image.info, format, 1 + len(later_frames))
    if later_frames:
        sizes = {frame.channels.shape[2:] for frame in (image, *later_frames)}
        if format not in ("TIFF", "HEIF") and len(sizes) > 1:
            raise ProvenanceError(f"its frames differ in size, which {format} does not support")
        options |= {"save_all": True, "append_images": [_convert_to_pil(frame, format) for frame in later_frames]}
        options["duration"] = [round(frame.info.get("duration", 100)) for frame in (image, *later_frames)]
        if format == "PNG" and image.info.get("default_image"):  # a fallback image outside the animation
            options |= {"default_image": True, "duration": options["duration"][1:]}
        # A GIF without a loop count plays once.
        options |= {"loop": image.info.get("loop", 1)} if "loop" in image.info or format != "GIF" else {}
        options |= {"disposal": 2} if format == "GIF" else {}  # each frame replaces the previous frame entirely
    file = io.BytesIO(encode_pil_image(_convert_to_pil(image, format), format, **options))
    copy_chunks(image.source, file)
    return file.getvalue()


def encode_pil_image(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    """Encode with `Image.save` and its `options`, or raise `ProvenanceError`."""
    buffer = io.BytesIO()
    try:
        image.save(buffer, format, **options)
    except (OSError, ValueError, TypeError, OverflowError, struct.error) as error:
        raise ProvenanceError(f"cannot write this image as {format}: {error}") from None
    return buffer.getvalue()
