"""Weights a region's cells, bands and harmonics by how much of the ripple they are likely to retain."""

import torch
from torch import Tensor

from ...media.audio.spectrograms import MEL_BAND_COUNT
from ...runtime import cache_constant
from ..dsp.mel import blur_bands, blur_frames, extract_detail
from .carriers import HARMONICS, compute_phasors
from .grid import get_harmonic_weights

_FLOOR_QUANTILE, _FLOOR_STRIDE = 0.15, 8
_SUBFRAME_SHIFTS = (-1.0, -0.5, 0.0, 0.5, 1.0)
_GAIN_DEVIATION = 0.6  # the prior standard deviation of a group of bands' or harmonics' gain, relative to the mean
_MIN_PILOT_Z, _MIN_GAIN = 4.0, 0.05


def extract_views(mel: Tensor) -> Tensor:
    """Return the features of `(1, 1, frames, mels)` under three weightings, as `(views, frames, mels)`.

    The first has every cell. The second has the background: cells near their band's floor, in which music is audible
    between the words of a voice. The third has the foreground, which added noise does not mask.
    """
    detail = extract_detail(mel, band_sigma=2.5)
    variance = blur_bands(blur_frames(detail.square(), 4), 1.5)
    level = blur_frames(mel, 2)
    samples = level[:, :, ::_FLOOR_STRIDE]
    floor = samples.kthvalue(1 + int(_FLOOR_QUANTILE * samples.shape[2]), dim=2, keepdim=True).values
    excess = blur_bands(level - floor, 4)  # in nepers
    tilt = torch.linspace(0.6, 1.4, MEL_BAND_COUNT, device=mel.device)  # the ripple is deeper in the quieter bands
    features = detail / (variance + 0.012)
    weighted = tilt * detail / (variance + 0.025), features * (1.2 - 2.3 * excess).sigmoid()
    return torch.cat([*weighted, features * (4 * excess - 2).sigmoid()])[:, 0]


@cache_constant()
def _get_kernel(length: int, sigma: float) -> Tensor:
    return (-((torch.arange(length)[:, None] - torch.arange(length)) / sigma).square() / 2).exp()


@cache_constant()
def _get_harmonic_filters() -> Tensor:
    """Return the harmonics' weights at each of `_SUBFRAME_SHIFTS`, as `(shifts, harmonics)`."""
    return get_harmonic_weights() * compute_phasors(torch.tensor(_SUBFRAME_SHIFTS)).T


def _estimate_gains(correlations: Tensor, variances: Tensor, sigma: float) -> Tensor:
    """Return the local ratio of correlation to variance along the last axis, relative to its mean and shrunk to 1."""
    total = variances.sum(dim=-1, keepdim=True).clamp(min=1e-12)
    z = (correlations.sum(dim=-1, keepdim=True) / total.sqrt()).clamp(min=_MIN_PILOT_Z)
    kernel, prior = _get_kernel.get_on_device(total, variances.shape[-1], sigma), (_GAIN_DEVIATION * z) ** -2
    gains = (prior + correlations @ kernel / (z * total.sqrt())) / (prior + variances @ kernel / total)
    return gains.clamp(min=_MIN_GAIN)


def estimate_weights(spectra: Tensor, pilot: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate the channel from the model's codeword, at each of several alignments.

    Args:
        spectra: Of shape `(alignments, views, harmonics, mels)`.
        pilot: The spectrum of the model's signs.

    Returns:
        Factors for the features, as `(alignments, views, mels)`, and for the phasors, as `(alignments, harmonics)`.
    """
    filters, pilot = _get_harmonic_filters.get_on_device(spectra), pilot / pilot.abs().square().mean().sqrt()
    variances = torch.view_as_real(spectra).square().sum(dim=(3, 4)) / 2 @ filters.abs().square().T
    scales = variances.clamp(min=1e-12).rsqrt()
    z = ((spectra * pilot.conj()).sum(dim=3) @ filters.conj().T).real * scales
    posteriors = (z.clamp(min=0).square() / 2).flatten(1).softmax(dim=1).view_as(z)
    view_weights = (posteriors * scales).sum(dim=2)
    harmonic_weights = posteriors.sum(dim=1).to(filters.dtype) @ filters
    combined = (view_weights[..., None, None] * spectra).sum(dim=1) * harmonic_weights.conj()[..., None]
    correlations, variances = (combined * pilot.conj()).real, torch.view_as_real(combined).square().sum(dim=-1) / 2
    band_gains = _estimate_gains(correlations.sum(dim=1), variances.sum(dim=1), MEL_BAND_COUNT / 8)
    harmonic_gains = _estimate_gains(correlations.sum(dim=2), variances.sum(dim=2), len(HARMONICS) / 5)
    return view_weights[..., None] * band_gains[:, None], harmonic_weights * harmonic_gains
