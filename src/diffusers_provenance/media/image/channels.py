"""Converts between the stored samples of images and the floating-point pixels that codecs use.

*Channels* have the shape `(batch, 1 to 4, height, width)`, and are uint8, uint16 or floats in [0, 1]. The last of 2 or
4 channels is alpha. Every function computes on the input's device, and converts a large image in strips of rows.
"""

import math
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_WHITE_LEVEL = 0.85
_MAX_UNREDUCED_PIXELS, _MAX_REDUCED_PIXELS, _MIN_REDUCED_SIDE = 13_000_000, 1 << 22, 1024
_STRIP_ROW_COUNT = 32  # of the reduced image


def convert_to_float(channels: Tensor) -> Tensor:
    """Return float32 values in [0, 1]. A float32 input is not copied."""
    return channels.float() if channels.is_floating_point() else channels.float().div_(torch.iinfo(channels.dtype).max)


def convert_to_dtype(channels: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest values of `dtype`. An input that has it is not copied."""
    if channels.dtype == dtype:
        return channels
    if dtype.is_floating_point:
        return convert_to_float(channels).to(dtype)
    max_value = torch.iinfo(dtype).max
    return (convert_to_float(channels) * max_value).clamp_(0, max_value).round_().to(dtype)


def split_alpha(channels: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return views of the colour channels and of the alpha channel."""
    return (channels[:, :-1], channels[:, -1:]) if channels.shape[1] in (2, 4) else (channels, None)


def composite_pixels(channels: Tensor, background: Tensor | None = None) -> Tensor:
    """Return the pixels over the grey level `background`, by default white."""
    colour, alpha = split_alpha(convert_to_float(channels))
    return (
        colour
        if alpha is None
        else torch.lerp(colour.new_ones(()) if background is None else background, colour, alpha)
    )


def get_reduction_factor(channels: Tensor) -> int:
    """Return the factor at which the pixels of an image of over 13 megapixels take about 50 MB, and otherwise 1."""
    height, width = channels.shape[2:]
    if height * width <= _MAX_UNREDUCED_PIXELS:
        return 1
    return max(
        min(math.ceil(math.sqrt(height * width / _MAX_REDUCED_PIXELS)), min(height, width) // _MIN_REDUCED_SIDE), 1
    )


def _split_strips(channels: Tensor, factor: int) -> tuple[Tensor, ...]:
    return (channels,) if factor == 1 else channels.split(factor * _STRIP_ROW_COUNT, dim=2)


def compute_displayed_pixels(channels: Tensor, factor: int = 1) -> Tensor:
    """Return the pixels over white, or over black for white artwork, which is meant for a dark page.

    Each pixel of the result is the mean of a square of `factor` pixels a side.
    """
    (colour, alpha), strips, background = split_alpha(channels), _split_strips(channels, factor), None
    if alpha is not None:
        minima = reduce(torch.minimum, (composite_pixels(x).amin(dim=(1, 2, 3), keepdim=True) for x in strips))
        background = (minima <= _MIN_WHITE_LEVEL).float()
    if factor == 1:
        return composite_pixels(channels, background)
    # Concatenating the strips' results would fragment the heap, by ten times their size.
    pixels = torch.empty_like(colour[..., ::factor, ::factor], dtype=torch.float32)
    for strip, rows in zip(strips, pixels.split(_STRIP_ROW_COUNT, dim=2), strict=True):
        rows.copy_(F.avg_pool2d(composite_pixels(strip, background), factor, ceil_mode=True))
    return pixels


def remove_alpha(channels: Tensor) -> Tensor:
    """Composite over white, and keep the dtype."""
    colour, alpha = split_alpha(channels)
    if alpha is None:
        return channels
    factor, output = get_reduction_factor(channels), torch.empty_like(colour)
    for strip, output_strip in zip(_split_strips(channels, factor), _split_strips(output, factor), strict=True):
        output_strip.copy_(convert_to_dtype(composite_pixels(strip), channels.dtype))
    return output


def apply_edit(channels: Tensor, pixels: Tensor, edited: Tensor, factor: int = 1) -> Tensor:
    """Return a copy of `channels` with the change from `pixels` to `edited`. Fully transparent pixels are unchanged.

    Args:
        channels: The images.
        pixels: The result of `compute_displayed_pixels(channels, factor)`.
        edited: A modified copy of `pixels`.
        factor: The factor by which the change is upsampled.
    """
    if factor == 1 and split_alpha(channels)[1] is None:
        return convert_to_dtype(edited.clamp(0, 1) if channels.is_floating_point() else edited, channels.dtype)
    output = channels.clone()
    for index, strip in enumerate(_split_strips(output, factor)):
        colour, alpha = split_alpha(strip)
        # One more row on each side makes the interpolation continuous across strips.
        top, (height, width) = index * _STRIP_ROW_COUNT, strip.shape[2:]
        rows, offset = slice(max(top - 1, 0), top + math.ceil(height / factor) + 1), factor * min(top, 1)
        change = F.interpolate(edited[:, :, rows] - pixels[:, :, rows], scale_factor=factor, mode="bilinear")
        change = change[:, :, offset : offset + height, :width]
        if alpha is not None:
            change = change * (convert_to_float(alpha) > 0)
        colour.copy_(convert_to_dtype((convert_to_float(colour) + change).clamp_(0, 1), channels.dtype))
    return output
