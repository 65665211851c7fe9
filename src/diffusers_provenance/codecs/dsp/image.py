"""Colour planes, resampling, filters and spectra for tensors of shape `(batch, channels, height, width)`."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant
from .separable import CUBIC_KERNEL, GaussianKernel, apply_kernel

Size = tuple[int, int]  # height, width

# The luma, red-blue and green-magenta axes. They are orthogonal, so once normalized they preserve energy.
COLOUR_AXES = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])
_UNIT_COLOUR_AXES = F.normalize(COLOUR_AXES, dim=1)
_MAX_GRID_SIDE = 1024
_ENVELOPE_SIGMA, _MAX_ENVELOPE_LAG = 2.5, 13  # of a Gaussian lag window, which is below 1e-6 further out


@cache_constant()
def _get_plane_gains() -> Tensor:
    return 255 / COLOUR_AXES.norm(dim=1)[:, None, None]


def convert_to_planes(x: Tensor) -> Tensor:
    """Return a luma and two chroma planes, in 8-bit levels. Grey pixels have a chroma of exactly zero."""
    red, green, blue = x.expand(-1, 3, -1, -1).unbind(1)
    planes = torch.stack([red + green + blue, red - blue, (red - green) + (blue - green)], dim=1)
    return planes * _get_plane_gains.get_on_device(x)


def convert_to_luma(x: Tensor) -> Tensor:
    """Return the first plane of `convert_to_planes`."""
    return reduce(torch.add, x.split(1, dim=1)) * (255 * math.sqrt(3) / x.shape[1])


def convert_from_planes(planes: Tensor, channel_count: int) -> Tensor:
    """Invert `convert_to_planes`, to 1 or 3 channels."""
    if channel_count == 1:
        return planes[:, :1] / (255 * math.sqrt(3))
    return torch.einsum("pc,bphw->bchw", _UNIT_COLOUR_AXES.to(planes) / 255, planes)


def get_area(x: Tensor) -> int:
    """Return the number of pixels in each item."""
    return x.shape[-2] * x.shape[-1]


def scale_size(x: Tensor, scale: float) -> Size:
    """Return the size of `x` times `scale`, with sides from 1 to 1,024."""
    height, width = (min(max(round(length * scale), 1), _MAX_GRID_SIDE) for length in x.shape[-2:])
    return height, width


def scale_to_area(x: Tensor, side: float) -> Size:
    """Return the size of `x`, scaled to an area of `side ** 2`."""
    return scale_size(x, side / math.sqrt(get_area(x)))


def get_fast_fft_size(size: Sequence[int]) -> Size:
    """Round each side up to a multiple of 4 that has no prime factor above 7. Other FFTs take up to twice as long."""
    height, width = (next(x for x in count(side + -side % 4, 4) if pow(2 * 3 * 5 * 7, x, x) == 0) for side in size)
    return height, width


def resize(x: Tensor, size: Size) -> Tensor:
    """Resample `x` with an antialiased bicubic filter.

    It equals `F.interpolate`, which takes five times as long on a CPU, and limits the scale factor on a GPU.
    """
    return x if x.shape[-2:] == size else apply_kernel(x, CUBIC_KERNEL, size)


class Pyramid:
    """A cache of one batch at several resolutions. The first level is the original."""

    def __init__(self, *levels: Tensor) -> None:
        self.original, self._levels = levels[0], {(level.shape[2], level.shape[3]): level for level in levels}

    def get_level(self, size: Size) -> Tensor:
        """Resample from the smallest level with about twice the resolution of `size`, or else from the original."""
        if size not in self._levels:
            finer = [known for known in self._levels if min(known[0] / size[0], known[1] / size[1]) > 1.9]
            self._levels[size] = resize(self._levels[min(finer)] if finer else self.original, size)
        return self._levels[size]


def compute_gaussian_weights(offsets: Tensor, sigma: float) -> Tensor:
    """Return a Gaussian of `offsets`, truncated at `3 * sigma`, in which each row sums to 1."""
    weights = GaussianKernel(sigma).compute_weights(offsets.abs())
    return weights / weights.sum(dim=1, keepdim=True)


def blur(x: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur."""
    return apply_kernel(x, GaussianKernel(sigma), (x.shape[2], x.shape[3]))


def smooth(x: Tensor) -> Tensor:
    """Apply the filter `[1, 2, 1] / 4` along both axes. It is faster than `blur`."""
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")
    x = x[..., 1:, :] + x[..., :-1, :]
    x = x[..., 1:, :] + x[..., :-1, :]
    x = x[..., 1:] + x[..., :-1]
    return (x[..., 1:] + x[..., :-1]).div_(16)


def compute_orientation_gains(vertical: Tensor, horizontal: Tensor, filter_count: int) -> Tensor:
    """Return the gains of oriented filters, whose squares sum to 1, on a grid of frequencies."""
    angles = torch.arange(filter_count)[:, None, None] * math.pi / filter_count
    return F.normalize((torch.atan2(vertical[:, None], horizontal) - angles).cos().abs() ** (filter_count - 1), dim=0)


def remove_rounding_errors(detail: Tensor) -> Tensor:
    """Set tiny values to zero. Whitening would otherwise amplify the float32 errors of a blank image to a signal."""
    return F.hardshrink(detail, 1e-3)


def compute_power(spectrum: Tensor) -> Tensor:
    """Return the squared magnitude of a complex tensor."""
    return torch.add(*torch.view_as_real(spectrum.resolve_conj()).square().unbind(-1))


@cache_constant(128)
def _get_envelope_basis(length: int, is_onesided: bool) -> Tensor:
    """Return the cosines and the sines of one axis's short lags, each scaled by the root of its window."""
    lags = torch.arange(min(_MAX_ENVELOPE_LAG, length // 2) + 1, dtype=torch.float64)[:, None]
    phases = 2 * math.pi / length * lags * torch.arange(length // 2 + 1 if is_onesided else length)
    gains = (_count_mirror_images(lags, length) * torch.exp(-0.5 * (lags / _ENVELOPE_SIGMA) ** 2) / length).sqrt()
    return torch.stack([gains * phases.cos(), gains * phases.sin()])


@cache_constant(128)
def _get_envelope_analysis(length: int) -> Tensor:
    return _get_envelope_basis(length, True) * _count_mirror_images(torch.arange(length // 2 + 1), length)


def _count_mirror_images(indices: Tensor, length: int) -> Tensor:
    """Return how many of the `length` frequencies or lags of a DFT have each absolute value of `indices`."""
    return torch.where(2 * indices % length == 0, 1, 2)


def compute_envelope(power: Tensor, size: Size) -> Tensor:
    """Smooth the power of a real FFT of `size` by keeping only the shortest lags of its autocorrelation.

    So few lags remain that matrix products are several times faster than FFTs.
    """
    vertical = _get_envelope_basis.get_on_device(power, size[0], False).flatten(0, 1)
    horizontal = _get_envelope_basis.get_on_device(power, size[1], True)
    with torch.autocast(power.device.type, enabled=False):
        # The symmetry of `power` pairs cosines only with cosines, and sines with sines.
        rows = (vertical @ power).unflatten(-2, (2, -1))
        rows = rows @ _get_envelope_analysis.get_on_device(power, size[1]).mT @ horizontal
        smoothed = vertical.T @ rows.flatten(-3, -2)
    return smoothed.clamp(min=0) + (1e-3 * power.mean(dim=(-2, -1), keepdim=True) + 1e-3)


def orient_lags(lags: Tensor) -> Tensor:
    """Map each `(plane, dy, dx)` through the 8 flips and quarter turns. Returns `(3, 8, bits)`, the identity first."""
    plane, dy, dx = lags
    oriented = [(plane, sy * a, sx * b) for a, b in ((dy, dx), (dx, dy)) for sy in (1, -1) for sx in (1, -1)]
    return torch.stack(list(map(torch.stack, oriented)), dim=1)


def order_lags(lags: Sequence[tuple[int, ...]]) -> Tensor:
    """Return `lags` as tensor columns in payload order: first an evenly spaced quarter, for the model."""
    order = sorted(range(len(lags)), key=lambda index: index % 8 not in (0, 5))
    return torch.tensor([lags[index] for index in order]).T


def compute_filter_response(lags: Tensor, payloads: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the 2D frequency response of the filters of `shape` whose taps at `lags` are `payloads`."""
    taps = payloads.new_zeros(len(payloads), *shape)
    taps[:, *lags] = payloads
    return torch.fft.rfft2(taps)
