"""Reads an image as a viewer displays it, from a path, bytes, a PIL image, an array or a tensor."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
import torch
from PIL import Image, ImageCms, ImageSequence, UnidentifiedImageError
from torch import Tensor

from ...core import ProvenanceError, UnreadableFile
from ..containers.png import inflate_long_text
from ..inputs import describe_error, open_input
from . import metadata
from .arrays import MAX_PIXELS, check_size, find_range_errors, load_channels
from .channels import composite_pixels, convert_to_dtype, convert_to_float, split_alpha
from .exif import PARSING_ERRORS

pillow_heif.register_heif_opener()

_STRIP_PIXELS = 1 << 22
# An allowlist: Pillow would otherwise pass PostScript to Ghostscript.
FORMATS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), "JPEG"),
    **dict.fromkeys((".tif", ".tiff"), "TIFF"),
    **dict.fromkeys((".heic", ".heif"), "HEIF"),
    **dict.fromkeys((".ppm", ".pgm", ".pnm"), "PPM"),
    **{".png": "PNG", ".webp": "WEBP", ".avif": "AVIF", ".bmp": "BMP", ".gif": "GIF"},
}
_HIGH_DEPTH_TILE = re.compile(r";16|'RGB', 65535")  # how Pillow describes 16-bit samples that it will reduce

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Tensor


@dataclass(frozen=True)
class DecodedImage:
    """An image with its EXIF orientation applied.

    `channels` is `(1, 1 to 4, height, width)`, as in `channels.py`. The properties are float32, in [0, 1].
    """

    channels: Tensor
    is_16_bit: bool = False  # 16-bit grey
    frames: int = 1
    info: dict[Any, Any] = field(default_factory=dict)
    conversion_warnings: tuple[str, ...] = ()  # what decoding discarded
    source: Path | bytes | None = field(default=None, repr=False)  # the file, whose chunks can be copied

    @cached_property
    def pixels(self) -> Tensor:
        """The 1 or 3 colour channels."""
        return convert_to_float(split_alpha(self.channels)[0])

    @property
    def alpha(self) -> Tensor | None:
        """The alpha channel, if there is one."""
        alpha = split_alpha(self.channels)[1]
        return None if alpha is None else convert_to_float(alpha)

    @property
    def composited_pixels(self) -> Tensor:
        """The pixels over a white background. Colour under full transparency is not evidence of a watermark."""
        return composite_pixels(self.channels)

    def to_pil(self) -> Image.Image:
        """Quantise to a PIL image with the same metadata."""
        levels = convert_to_dtype(self.channels, torch.uint16 if self.is_16_bit else torch.uint8)
        image = Image.fromarray(levels[0].permute(1, 2, 0).squeeze(2).contiguous().numpy())
        image.info = dict(self.info)
        return image


def load_image(source: ImageLike | DecodedImage, name: str | None = None) -> DecodedImage:
    """Decode an image, or the first frame of an animation.

    Args:
        source: A path, a file's bytes, a PIL image, or an array or tensor of uint8, uint16 or floats in [0, 1].
        name: Identifies `source` in error messages; by default, its path.

    Raises:
        UnreadableFile: If the file is damaged, unsupported or too large.
        ProvenanceError: If `source` has an unsupported type, shape or range.
    """
    if isinstance(source, DecodedImage):
        return source
    if isinstance(source, Tensor | np.ndarray):
        channels = load_channels(source[None]).cpu()
        _check_range(channels)
        return DecodedImage(channels)
    if not isinstance(source, Image.Image | bytes | str | os.PathLike):
        raise ProvenanceError(f"expected a path, a PIL image, an array or a tensor, got {type(source).__name__}")
    with _open_image(source, name) as image:
        return replace(_decode_pil_image(image), source=_get_file(source))


def load_frames(source: ImageLike) -> list[DecodedImage]:
    """Decode every frame or page of a file or a PIL image. `MAX_PIXELS` limits their total size."""
    with _open_image(source, None) as image:
        if image.height * image.width * getattr(image, "n_frames", 1) > MAX_PIXELS:
            raise ProvenanceError(f"its frames together have more than {MAX_PIXELS:,} pixels")
        frames = [replace(_decode_pil_image(frame), frames=1) for frame in ImageSequence.Iterator(image)]
    frames.sort(key=lambda frame: frame.info.get("primary") is not True)  # a HEIC file's primary image comes first
    return [replace(frames[0], source=_get_file(source)), *frames[1:]]


def _get_file(source: object) -> Path | bytes | None:
    return Path(source) if isinstance(source, str | os.PathLike) else source if isinstance(source, bytes) else None


@contextmanager
def _open_image(source: Any, name: str | None) -> Iterator[Image.Image]:
    name = name or (os.fspath(source) if isinstance(source, str | os.PathLike) else "the image")
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        with open_input(source if isinstance(source, bytes) else Path(source)) as file:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(inflate_long_text(file), formats=sorted(set(FORMATS.values())))
            with image:
                yield image
    except UnidentifiedImageError:
        raise UnreadableFile(f"cannot read {name}: it is not an image in a supported format") from None
    except (*PARSING_ERRORS, OSError, EOFError, RuntimeError, MemoryError, Image.DecompressionBombError) as error:
        raise UnreadableFile(f"cannot read {name}: {describe_error(error)}") from None


def _check_range(channels: Tensor) -> None:
    if errors := find_range_errors(channels):
        raise errors[0]


def _copy_samples(image: Image.Image) -> np.ndarray:
    """Return a writable array. Converting a large image at once would hold three copies of it."""
    if (row_count := max(_STRIP_PIXELS // image.width, 1)) >= image.height:
        return np.array(image)
    first_row = np.asarray(image.crop((0, 0, image.width, 1)))
    samples = np.empty((image.height, *first_row.shape[1:]), first_row.dtype)
    for top in range(0, image.height, row_count):
        samples[top : top + row_count] = image.crop((0, top, image.width, min(top + row_count, image.height)))
    return samples


def _decode_pil_image(image: Image.Image) -> DecodedImage:
    check_size(image.height, image.width)
    # The extra frames of a camera's MPO file are previews and depth maps.
    frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    is_16_bit = image.mode.startswith("I")
    is_high_depth = image.mode == "F" or _HIGH_DEPTH_TILE.search(str(getattr(image, "tile", "")))
    image, info = metadata.apply_exif_orientation(image)
    is_reduced = not is_16_bit and (is_high_depth or int(info.get("bit_depth", 8)) > 8)
    conversion_warnings = ["reduced to 8 bits a channel"] if is_reduced else []
    if image.mode in ("CMYK", "LAB"):
        conversion_warnings.append(f"converted from {image.mode} to RGB")
        if profile := info.pop("icc_profile", None):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not is_16_bit and image.mode != "F":
        mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + ("A" if image.has_transparency_data else "")
        image = image if image.mode == mode else image.convert(mode)
    samples = _copy_samples(image).clip(0, 65535).astype(np.uint16) if is_16_bit else _copy_samples(image)
    channels = torch.from_numpy(samples.reshape(1, image.height, image.width, -1)).permute(0, 3, 1, 2)
    _check_range(channels)
    return DecodedImage(channels, is_16_bit, frames, info, tuple(conversion_warnings))
