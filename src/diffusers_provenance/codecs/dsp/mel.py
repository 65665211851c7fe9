"""Filters and a masking model for log-mel spectrograms of shape `(batch, 1, frames, mels)`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...media.audio.spectrograms import MEL_BAND_COUNT, get_band_centres, get_band_widths
from ...runtime import cache_constant
from .image import compute_gaussian_weights

_BLOCK_FRAME_COUNT = 32
_UNMIXED_DEPTH = 0.22  # in nepers; above the depth that is fitted to a clip that is not mixed


@cache_constant(32)
def _get_blur_matrix(length: int, sigma: float) -> Tensor:
    """Return the Gaussian blur that maps `length` bins, padded by `3 * sigma` on each side, to those bins."""
    radius = int(3 * sigma)
    return compute_gaussian_weights(torch.arange(length + 2 * radius) - radius - torch.arange(length)[:, None], sigma)


@cache_constant()
def get_band_warps(pitch_factors: tuple[float, ...]) -> Tensor:
    """Return the right-hand factor of a spectrogram that inverts each pitch shift, as `(factors, mels, mels)`."""
    centres = get_band_centres()
    shifted = torch.tensor(pitch_factors)[:, None] * centres
    upper = torch.searchsorted(centres, shifted).clamp(1, MEL_BAND_COUNT - 1)
    indices = upper - (centres[upper] - shifted) / (centres[upper] - centres[upper - 1])
    return (1 - (torch.arange(MEL_BAND_COUNT)[:, None] - indices[:, None]).abs()).clamp(min=0)


def blur_bands(x: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur along the frequency axis."""
    radius = int(3 * sigma)
    return F.pad(x, (radius, radius, 0, 0), mode="replicate") @ _get_blur_matrix.get_on_device(x, x.shape[-1], sigma).T


def blur_frames(x: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur along the time axis. Matrix products on short blocks are faster than a convolution."""
    radius, frame_count = int(3 * sigma), x.shape[-2]
    padded = F.pad(x, (0, 0, radius, radius + -frame_count % _BLOCK_FRAME_COUNT), mode="replicate")
    blocks = padded.unfold(-2, _BLOCK_FRAME_COUNT + 2 * radius, _BLOCK_FRAME_COUNT).mT
    return (_get_blur_matrix.get_on_device(x, _BLOCK_FRAME_COUNT, sigma) @ blocks).flatten(-3, -2)[..., :frame_count, :]


def compute_loudness(x: Tensor) -> Tensor:
    """Return each bin's power, relative to white noise with the total power of its item."""
    power = blur_frames((2 * x.detach()).exp(), 2)
    return power / (power * get_band_widths.get_on_device(x)).mean(dim=(-2, -1), keepdim=True)


def extract_detail(x: Tensor, band_sigma: float = 1.5) -> Tensor:
    """Remove sustained notes, which are constant in time, and onsets, which are constant in frequency."""
    x = x - blur_frames(x, 5)
    return F.hardshrink(x - blur_bands(x, band_sigma), 1e-4)  # exact zeros in silence


def extract_features(x: Tensor, reference: Tensor | None = None) -> Tensor:
    """Return the detail of `x`, divided by the local detail variance of `reference`, or else of `x`."""
    detail = extract_detail(x)
    reference_detail = detail.detach() if reference is None else extract_detail(reference)
    return detail / (blur_frames(reference_detail.square(), 6) + 0.01)


def cancel_pattern(x: Tensor, pattern: Tensor) -> Tensor:
    """Return the features of `x` without `pattern`, whose depth in each band is fitted by weighted least squares.

    In a mix, a band in which one clip's watermark has its full depth is a band in which that clip masks the others.
    Such bands are attenuated.
    """
    detail, pattern = extract_detail(x), extract_detail(pattern)
    weighted = pattern / (blur_frames(detail.square(), 6) + 0.01)
    correlation, energy = (blur_bands((weighted * y).mean(dim=2, keepdim=True), 1.5) for y in (detail, pattern))
    depth = (correlation / energy.clamp(min=1e-12)).clamp(min=0)
    residual = detail - depth * pattern
    variance = blur_bands(blur_frames(residual.square(), 3), 1.0) + 0.01
    return residual / variance * (1 - depth / _UNMIXED_DEPTH).clamp(min=0.15)


def fit_depth_to_snr(
    loudness: Tensor, compute_depth: Callable[[Tensor], Tensor], retained_power: float, snr: float
) -> Tensor:
    """Return `compute_depth(loudness / scale)`, with each item's highest `scale` that meets `snr`, found by bisection.

    Args:
        loudness: From `compute_loudness`.
        compute_depth: Maps the scaled loudness to a modulation depth in nepers. Quiet bins add little distortion
            power, so it gives them the greatest depth.
        retained_power: The fraction of the modulation's power that reaches the waveform.
        snr: In dB.
    """
    weights = loudness * get_band_widths.get_on_device(loudness)
    low, high = (loudness.new_full((len(loudness), 1, 1, 1), limit) for limit in (-10.0, 6.0))
    for _ in range(10):
        log_scale = (low + high) / 2
        depth = compute_depth(loudness / log_scale.exp())
        is_too_loud = retained_power * (depth.square() * weights).mean(dim=(-2, -1), keepdim=True) > 10 ** (-snr / 10)
        low, high = low.where(is_too_loud, log_scale), log_scale.where(is_too_loud, high)
    return depth
