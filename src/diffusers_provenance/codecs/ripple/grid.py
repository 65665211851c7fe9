"""Correlates the model's codeword with a region at every tempo, pitch and time shift, using one FFT over time."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant
from ..audio import PERIOD
from ..dsp.mel import get_band_warps
from .carriers import HARMONICS, compute_phasors, sum_harmonics

_MAX_LOG_FACTOR = 0.228  # tempo and speed from 0.8 to 1.25, with a margin
_PITCH_STEP = 0.016  # in log frequency; a third of a mel band above 1 kHz
_MAX_PITCH_STEP = round(_MAX_LOG_FACTOR / _PITCH_STEP)
_PITCH_FACTORS = tuple(math.exp(_PITCH_STEP * step) for step in range(-_MAX_PITCH_STEP, _MAX_PITCH_STEP + 1))
_MAX_COMBINED_PITCH_STEP = 7  # two semitones, together with an independent tempo
_LENGTH_STEP, _OVERSAMPLING = 256, 4
_CACHE_SIZE = 16  # a region has one of 6 padded lengths, and its tables are cached for the host and for the device
# The fractions of the model test's rate for: a time shift only, tempo, pitch, speed, and tempo with another pitch.
_EDIT_FRACTIONS = (0.5, 0.15, 0.1, 0.15, 0.1)
_CANDIDATE_ROW_COUNT, _PEAK_COUNT = 96, 4
_MAX_SHIFT_DISTANCE, _MAX_PITCH_DISTANCE = 6, 3  # within which two candidates belong to one peak


class Geometry(NamedTuple):
    """A change of tempo by the factor `tempo`, and of pitch by `pitch_step` steps. A change of speed has both."""

    tempo: float = 1.0
    pitch_step: int = 0

    def compute_phasors(self, features: Tensor, shift: int = 0) -> Tensor:
        """Return the phasors of `(..., frames, mels)` whose central frame is at the position `shift` of the pattern."""
        frame_count = features.shape[-2]
        frames = torch.arange(frame_count, device=features.device)
        return compute_phasors(self.tempo * (frames - frame_count // 2) + shift)

    def get_band_warp(self, reference: Tensor) -> Tensor:
        """Return the matrix that inverts the pitch shift, as `(shifted mels, original mels)`."""
        return get_band_warps.get_on_device(reference, _PITCH_FACTORS)[self.pitch_step + _MAX_PITCH_STEP]


class Peak(NamedTuple):
    """One hypothesis of the grid.

    Attributes:
        geometry: Its tempo and pitch.
        shift: The argument of `Geometry.compute_phasors`.
        view: The index of the features.
        test_count: Its Bonferroni factor. The reciprocals of the entire grid's factors sum to 1.
        log_odds: The logarithm of its likelihood ratio, divided by `test_count`.
    """

    geometry: Geometry
    shift: int
    view: int
    test_count: float
    log_odds: float


@cache_constant()
def get_harmonic_weights() -> Tensor:
    """Return each harmonic's weight. The content's fluctuations are weaker at the higher ones."""
    return torch.linspace(-0.25, 0.25, len(HARMONICS)).exp()


@cache_constant(_CACHE_SIZE)
def _get_tempos(length: int) -> Tensor:
    """Return factors whose step moves the ends of `length` frames by one frame. The central one is 1."""
    step_count = math.ceil(_MAX_LOG_FACTOR * length / 2)
    return (torch.arange(-step_count, step_count + 1) * 2 / length).exp()


@cache_constant(_CACHE_SIZE)
def _get_fft_bins(length: int) -> Tensor:
    """Return the bin of each harmonic at each tempo, as `(harmonics, tempos)`."""
    return (torch.tensor(HARMONICS)[:, None] * _get_tempos(length) * (_OVERSAMPLING * length / PERIOD)).round().long()


@cache_constant(_CACHE_SIZE)
def _get_rows(length: int, view_count: int) -> Tensor:
    """Return the view, tempo index, pitch index and Bonferroni factor of each row, as `(4, rows)`."""
    tempos = _get_tempos(length)
    shape = view_count, len(tempos), 2 * _MAX_PITCH_STEP + 1
    views, tempo_indices, pitch_indices = indices = torch.ones(shape).nonzero().T
    pitch_steps, is_stretched = pitch_indices - _MAX_PITCH_STEP, tempo_indices != len(tempos) // 2
    edits = [
        ~is_stretched & (pitch_steps == 0),
        pitch_steps == 0,
        ~is_stretched,
        pitch_steps == (tempos[tempo_indices].log() / _PITCH_STEP).round(),
        (views == 0) & (pitch_steps.abs() <= _MAX_COMBINED_PITCH_STEP),
    ]
    rates = torch.stack([fraction * edit / edit.sum() for fraction, edit in zip(_EDIT_FRACTIONS, edits, strict=True)])
    is_searched = rates.any(dim=0)
    return torch.cat([indices[:, is_searched], (PERIOD / rates.sum(dim=0)[None, is_searched]).ceil().long()])


def _correlate_rows(views: Tensor, pilot: Tensor, length: int) -> Tensor:
    """Return the z-score of each row of `_get_rows` at each time shift."""
    padded = F.pad(views.mT, (0, _OVERSAMPLING * length - views.shape[1])).roll(-(views.shape[1] // 2), dims=2)
    bins = _get_fft_bins.get_on_device(views, length)
    # `(harmonics, tempos, views, mels)`. No searched harmonic reaches a quarter of the frame rate.
    spectra = torch.fft.rfft(padded)[..., : _OVERSAMPLING * length // 4].permute(2, 0, 1).contiguous()[bins]
    warped = torch.einsum(
        "pmn,knc->kmpc", get_band_warps.get_on_device(views, _PITCH_FACTORS), torch.view_as_real(pilot)
    )
    warped = warped / warped.square().mean(dim=(0, 1, 3), keepdim=True).sqrt()
    terms = spectra.flatten(1, 2) @ torch.view_as_complex(warped.contiguous()).conj()
    weights = get_harmonic_weights.get_on_device(views)
    energies = torch.linalg.vector_norm(torch.view_as_real(spectra).flatten(-2), dim=-1).square()
    scales = (weights.square() @ energies.flatten(1)).clamp(min=1e-12).rsqrt()
    view, tempo, pitch, _ = _get_rows.get_on_device(views, length, len(views))
    spectrum_indices = tempo * len(views) + view
    selected = terms.flatten(1).index_select(1, spectrum_indices * terms.shape[2] + pitch).T
    return sum_harmonics(selected * (weights * scales[spectrum_indices, None]))


def find_peaks(views: Tensor, pilot: Tensor) -> list[Peak]:
    """Return the most probable distinct hypotheses, by decreasing `log_odds`.

    Args:
        views: One region's features under several weightings, as `(views, frames, mels)`.
        pilot: The spectrum of the model's signs.
    """
    frame_count = views.shape[1]
    length = -(-frame_count // _LENGTH_STEP) * _LENGTH_STEP
    z, rows = _correlate_rows(views, pilot, length), _get_rows(length, len(views))
    log_counts = _get_rows.get_on_device(views, length, len(views))[-1].log()
    best = (z.amax(dim=1).square() / 2 - log_counts).topk(_CANDIDATE_ROW_COUNT).indices
    log_odds = (z[best].clamp(min=0).square() / 2 - log_counts[best, None]).cpu().numpy()
    view, tempo_index, pitch_index, test_count = rows[:, best.cpu()].numpy()
    tempos, peaks = _get_tempos(length).numpy()[tempo_index], []
    for _ in range(_PEAK_COUNT):
        row, shift = divmod(int(log_odds.argmax()), PERIOD)
        geometry = Geometry(float(tempos[row]), int(pitch_index[row]) - _MAX_PITCH_STEP)
        peaks.append(Peak(geometry, shift, view[row], test_count[row], log_odds[row, shift]))
        # Two hypotheses share evidence if their positions in the pattern coincide anywhere in the region.
        distances = np.abs((np.arange(PERIOD) - shift + PERIOD // 2) % PERIOD - PERIOD // 2)
        max_distances = _MAX_SHIFT_DISTANCE + np.abs(tempos - tempos[row]) * frame_count / 2
        is_similar = np.abs(pitch_index - pitch_index[row]) <= _MAX_PITCH_DISTANCE
        log_odds[is_similar[:, None] & (distances <= max_distances[:, None])] = -np.inf
    return peaks
