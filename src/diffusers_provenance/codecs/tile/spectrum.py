"""Measures the tile's harmonics in an image, and estimates its period in a resized one."""

import copy
import math
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant
from ..base import select_items
from ..dsp import image as dsp
from .layout import MAX_HARMONIC, SAMPLES_PER_PERIOD, get_harmonics

_MAX_PERIOD_COUNT = 16  # along one axis. Only the centre of a larger image is analysed, which bounds the time.
_ORIENTATION_COUNT, _VARIANCE_SIGMA, _MIN_VARIANCE = 4, 1.4, 0.03
_OVERSAMPLING = 4  # frequencies for each harmonic. Those between the harmonics measure the noise.
# The search covers periods of at least `_MIN_PERIOD` pixels that repeat this often along the image's mean side.
_MIN_PERIOD, _MIN_REPETITIONS, _MAX_REPETITIONS = 14, 2.0, 34.0
_LEVEL_RATIO, _REPETITION_STEP, _MAX_PEAK_POWER = math.sqrt(2), 0.015, 6.0


def _halve(x: Tensor) -> Tensor:
    """Equals `avg_pool2d(x, 2)`, which is several times slower for one channel."""
    rows = x[..., :-1:2, :] + x[..., 1::2, :]
    return (rows[..., :-1:2] + rows[..., 1::2]) / 4


class LumaPyramid:
    """The luma of images `(batch, channels, height, width)` in [0, 1], which is halved on demand.

    Attributes:
        area: The number of pixels of each image.
    """

    def __init__(self, images: Tensor) -> None:
        self.area = dsp.get_area(images)
        self._levels = [reduce(torch.add, images.split(1, dim=1)).contiguous()]
        self._gain = 255 / images.shape[1]

    def select_items(self, indices: tuple[int, ...]) -> LumaPyramid:
        """Return the pyramid of the images at `indices`."""
        selected = copy.copy(self)
        selected._levels = [select_items(level, indices) for level in self._levels]
        return selected

    def resample(self, period: float) -> tuple[Tensor, tuple[float, float], tuple[float, float]]:
        """Resample to about `SAMPLES_PER_PERIOD` samples for each `period` pixels.

        Returns:
            The luma in 8-bit levels. For each axis, the size of a sample and the position of the first one's edge,
            both in periods.
        """
        index = 0
        while period > 3 * SAMPLES_PER_PERIOD and min(self._levels[index].shape[-2:]) > 1:
            index, period = index + 1, period / 2
            if index == len(self._levels):
                self._levels.append(_halve(self._levels[-1]))
        sides = (luma := self._levels[index]).shape[-2:]
        lengths = [min(side, round(_MAX_PERIOD_COUNT * period)) for side in sides]
        top, left = ((side - length) // 2 for side, length in zip(sides, lengths, strict=True))
        height, width = (max(round(length * SAMPLES_PER_PERIOD / period), 1) for length in lengths)
        samples = self._gain * dsp.resize(luma[..., top : top + lengths[0], left : left + lengths[1]], (height, width))
        return samples, (lengths[0] / height / period, lengths[1] / width / period), (top / period, left / period)


def _extract_detail(samples: Tensor) -> Tensor:
    return dsp.remove_rounding_errors(samples - dsp.blur(samples, 1.0))


@cache_constant(32)
def _get_analysis_filters(size: dsp.Size) -> Tensor:
    vertical, horizontal = torch.fft.fftfreq(size[0]), torch.fft.rfftfreq(size[1])
    gains = dsp.compute_orientation_gains(vertical, horizontal, _ORIENTATION_COUNT)
    return gains * torch.hypot(4 * vertical[:, None], 4 * horizontal).sqrt()


@cache_constant()
def _get_frequencies() -> Tensor:
    """Return the frequencies, in cycles per period, that extend half a harmonic beyond the highest one."""
    limit = _OVERSAMPLING * MAX_HARMONIC + _OVERSAMPLING // 2
    return torch.arange(-limit, limit + 1) / _OVERSAMPLING


@cache_constant()
def _get_synthesis_filters() -> Tensor:
    return dsp.compute_orientation_gains(_get_frequencies(), _get_frequencies(), _ORIENTATION_COUNT)


def _split_orientations(samples: Tensor) -> Tensor:
    size = dsp.get_fast_fft_size(samples.shape[2:])
    spectra = torch.fft.rfft2(_extract_detail(samples), size) * _get_analysis_filters.get_on_device(samples, size)
    return torch.fft.irfft2(spectra, size)[..., : samples.shape[2], : samples.shape[3]]


def _normalize_variance(detail: Tensor, min_variance: float) -> Tensor:
    """Divide by the local variance to the power of 3/4. Two roots are much faster than one power."""
    gain = dsp.blur(detail.detach().square(), _VARIANCE_SIGMA).add_(min_variance).rsqrt_()
    return detail * (gain / gain.rsqrt())


def measure_harmonics(luma: LumaPyramid, period: float, ratios: Tensor | None = None) -> Tensor:
    """Return the Fourier coefficients of a pattern with `period`, each divided by the noise at its frequency.

    An edge disturbs only its own orientation and position, so each orientation is weighted by its local variance.

    Args:
        luma: The images.
        period: In pixels.
        ratios: Factors near 1 on `period`, as `(batch, ratios)`, whose measurements share the weighting.

    Returns:
        Complex values of shape `(batch, ratios, 15, 15)`, for -7 to 7 cycles per period. Phases refer to the top left
        corner.
    """
    samples, steps, origins = luma.resample(period)
    bands = _normalize_variance(_split_orientations(samples), _MIN_VARIANCE)
    centres = [
        origin + step * (torch.arange(length, device=samples.device) + 0.5)
        for length, step, origin in zip(samples.shape[-2:], steps, origins, strict=True)
    ]
    divisors = [1.0] if ratios is None else ratios[..., None, None, None].unbind(1)
    return torch.stack([_transform_bands(bands, *(x / divisor for x in centres)) for divisor in divisors], dim=1)


def _transform_bands(bands: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`rows` and `columns` are the positions of the samples in periods, for all items or as `(batch, 1, 1, length)`."""
    frequencies = -2 * math.pi * _get_frequencies.get_on_device(bands)[:, None]
    center = len(frequencies) // 2
    vertical, horizontal = frequencies * rows, frequencies[center:] * columns
    # Each axis is transformed by one real product, with the cosines and the sines together.
    products = bands @ torch.stack([horizontal.cos(), horizontal.sin()], dim=-2).flatten(-3, -2).mT
    products = torch.cat([vertical.cos(), vertical.sin()], dim=-2) @ products
    cosines, sines = torch.view_as_complex(products.unflatten(-1, (-1, 2))).chunk(2, dim=-2)
    half = ((cosines + 1j * sines) * _get_synthesis_filters.get_on_device(bands)[..., center:]).sum(dim=1)
    spectrum = torch.cat([half[..., 1:].flip(1, 2).conj_physical(), half], dim=2)  # that of a real signal is symmetric
    noise = F.avg_pool2d(dsp.compute_power(spectrum.detach()), _OVERSAMPLING + 1, _OVERSAMPLING)
    harmonics = slice(_OVERSAMPLING // 2, None, _OVERSAMPLING)
    return spectrum[:, harmonics, harmonics] * (noise + 1e-6).rsqrt()


def _score_periods(luma: LumaPyramid, min_period: float) -> tuple[Tensor, Tensor]:
    """Return periods from `min_period` to `_LEVEL_RATIO` times that, and the excess power at their harmonics."""
    samples, steps, _ = luma.resample(min_period * _LEVEL_RATIO**0.25)
    detail = _normalize_variance(_extract_detail(samples), 4 * _MIN_VARIANCE)
    size = dsp.get_fast_fft_size([2 * length for length in samples.shape[2:]])
    # The transposed layout gives the half plane of `HARMONICS`.
    power = dsp.compute_power(torch.fft.rfft2(detail.mT, size[::-1]))
    coarse = F.adaptive_avg_pool2d(power, (SAMPLES_PER_PERIOD, SAMPLES_PER_PERIOD // 2))
    noise = F.interpolate(coarse, power.shape[2:], mode="bilinear")
    repetitions = max(side * step for side, step in zip(samples.shape[-2:], steps, strict=True))
    count = math.ceil(repetitions * math.log(_LEVEL_RATIO) / _REPETITION_STEP)
    ratios = _LEVEL_RATIO ** (torch.arange(count, device=samples.device) / count)
    rows, columns = (
        (harmonics * length * step * _LEVEL_RATIO**0.25 / ratios[:, None]).round().long()
        for harmonics, length, step in zip(get_harmonics.get_on_device(samples), size, steps, strict=True)
    )
    # A negative column counts from the end, as a negative frequency does.
    indices = (columns.remainder(power.shape[2]) * power.shape[3] + rows.clamp(max=power.shape[3] - 1)).flatten()
    power, noise = (x.flatten(1).gather(1, indices.expand(len(x), -1)) for x in (power, noise))
    # Clipping stops a regular texture, with a few strong peaks, from outranking the tile.
    scores = (power / (noise + 1e-6)).clamp(max=_MAX_PEAK_POWER).unflatten(1, rows.shape).mean(dim=2)
    return min_period * ratios, scores - scores.median(dim=1, keepdim=True).values


def estimate_periods(luma: LumaPyramid, count: int) -> list[Tensor]:
    """Return each image's `count` periods, in pixels, whose harmonics have the most power.

    Each rank has the shape `(batch, 1)`, except that the best period is followed by two neighbours. The selection uses
    no key, so the rejected periods are not hypotheses of the statistical test.
    """
    mean_side, levels = math.sqrt(luma.area), []
    period = max(_MIN_PERIOD, mean_side / _MAX_REPETITIONS)
    while period < mean_side / _MIN_REPETITIONS:
        levels.append(_score_periods(luma, period))
        period *= _LEVEL_RATIO
    if not levels:
        return []
    periods, scores = (torch.cat(parts, dim=-1) for parts in zip(*levels, strict=True))
    scores = F.avg_pool1d(F.avg_pool1d(scores, 5, 1, 2), 5, 1, 2)
    peaks = scores.where(scores == F.max_pool1d(scores, 21, 1, 10), -math.inf)
    best, *others = peaks.topk(min(count, len(periods))).indices.split(1, dim=1)
    return [periods[x] for x in (torch.cat([best, best - 2, best + 2], dim=1).clamp(0, len(periods) - 1), *others)]
