"""Searches one region for the ripple, guided by the model's codeword."""

import math
from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from ...core.statistics import Alignments, Floats, Indices, normalize_logits
from ..audio import PERIOD
from ..audio_scan import AudioAlignments, GuidedSearch
from ..base import MODEL_BIT_COUNT
from ..dsp.mel import cancel_pattern
from . import carriers
from .grid import Geometry, find_peaks, get_harmonic_weights
from .tracking import track_phasors
from .weighting import estimate_weights, extract_views

_WINDOW_PERIOD_COUNT = 3
# The priors of a tracked alignment, on the scale of `Peak.log_odds`.
_CUT_LOG_ODDS, _CUT_AND_TEMPO_LOG_ODDS = math.log(0.1), math.log(0.002)


class _Shifts(NamedTuple):
    """Spectra `(count, harmonics, mels)` of all or part of `features`, which are to be decoded at every time shift."""

    features: Tensor
    geometry: Geometry
    spectra: Tensor


def _demodulate_parts(features: Tensor, geometry: Geometry) -> _Shifts:
    """Demodulate the entire region, and then each window. Periods have equal weights in a window, at any level."""
    features = features @ geometry.get_band_warp(features)
    periods = carriers.demodulate_blocks(features, geometry.compute_phasors(features), PERIOD)
    norms = torch.linalg.vector_norm(torch.view_as_real(periods).flatten(1), dim=1).clamp(min=1e-12)
    windows = (periods / norms[:, None, None]).unfold(0, min(_WINDOW_PERIOD_COUNT, len(periods)), 1).sum(dim=-1)
    return _Shifts(features, geometry, torch.cat([periods.sum(dim=0, keepdim=True), windows]))


def _create_alignments(groups: Sequence[_Shifts]) -> AudioAlignments:
    """Decode the model's bits at every time shift of every spectrum. The concept bits are decoded on demand."""
    spectra = torch.cat([group.spectra for group in groups])
    spectrum_groups = [group for group in groups for _ in range(len(group.spectra))]

    def get_rows(rows: Indices) -> Floats:
        indices, shifts = divmod(rows, PERIOD)
        rotations = carriers.get_phasors(spectra, PERIOD).T[shifts, :, None].conj()
        return carriers.correlate_carriers(spectra[indices] * rotations).cpu().numpy()

    def compute_presence(payload: Tensor, row: int) -> Tensor:
        features, geometry, _ = spectrum_groups[row // PERIOD]
        return carriers.compute_presence(features, payload, geometry.compute_phasors(features, row % PERIOD))

    leading_logits = carriers.decode_shifts(spectra, MODEL_BIT_COUNT).flatten(0, 1).cpu().numpy()
    return AudioAlignments(Alignments(leading_logits, get_rows), compute_presence)


class RippleSearch(GuidedSearch):
    """Searches a log-mel spectrogram of shape `(1, 1, frames, mels)` for tempo, pitch, time shifts and cuts."""

    def __init__(self, mel: Tensor, model_signs: Floats) -> None:
        self._mel, self._views = mel, extract_views(mel)
        self._pilot = carriers.compute_spectra(torch.from_numpy(model_signs).to(mel.device))
        self._peaks = find_peaks(self._views, self._pilot)
        # The original tempo and pitch are always tried, because cuts can leave only spurious peaks.
        self._common_geometries = list(dict.fromkeys([Geometry(), self._peaks[0].geometry]))
        tracked_phasors, tracked_log_odds = zip(*map(self._track_cuts, self._common_geometries), strict=True)
        self._geometries = [peak.geometry for peak in self._peaks] + self._common_geometries
        peak_phasors = (peak.geometry.compute_phasors(mel, peak.shift) for peak in self._peaks)
        self._phasors = torch.stack([*peak_phasors, *tracked_phasors])
        self.best_alignments = self._decode_alignments([peak.log_odds for peak in self._peaks] + [*tracked_log_odds])

    @override
    def search_parts(self) -> AudioAlignments:
        return _create_alignments([_demodulate_parts(self._views[0], item) for item in self._common_geometries])

    @override
    def search_residual(self, payload: Tensor) -> AudioAlignments:
        concept_logits = normalize_logits(self._logits[:, MODEL_BIT_COUNT:])
        index = int((concept_logits @ payload[0, MODEL_BIT_COUNT:].cpu().numpy()).argmax())
        geometry = self._geometries[index]
        pattern = carriers.modulate_payloads(payload, self._phasors[index]) @ geometry.get_band_warp(payload).T
        shifts = _demodulate_parts(cancel_pattern(self._mel, pattern)[0, 0], geometry)
        return _create_alignments([shifts._replace(spectra=shifts.spectra[:1])])

    def _track_cuts(self, geometry: Geometry) -> tuple[Tensor, float]:
        features = self._views[0] @ geometry.get_band_warp(self._views)
        pilot = self._pilot * get_harmonic_weights.get_on_device(features)[:, None]
        phasors, log_ratio = track_phasors(features, pilot, geometry.compute_phasors(features))
        return phasors, log_ratio + (_CUT_LOG_ODDS if geometry == Geometry() else _CUT_AND_TEMPO_LOG_ODDS)

    def _decode_alignments(self, log_odds: list[float]) -> AudioAlignments:
        """Decode the peaks and the tracked alignments, and order them by `log_odds`."""
        warps = torch.stack([geometry.get_band_warp(self._views) for geometry in self._geometries])
        spectra = carriers.demodulate_features(self._views, self._phasors.flatten(0, 1))
        spectra = torch.einsum("vakm,amn->avkn", spectra.unflatten(1, (len(warps), -1)), warps.to(spectra.dtype))
        feature_weights, harmonic_weights = estimate_weights(spectra, self._pilot)
        weighted = (spectra * feature_weights[:, :, None]).sum(dim=1) * harmonic_weights.conj()[..., None]
        # The model's test needs logits that its signs have not weighted, which a tracked alignment does not have.
        plain = torch.stack([spectra[index, peak.view] for index, peak in enumerate(self._peaks)])
        plain = plain * get_harmonic_weights.get_on_device(plain)[:, None]
        logits = carriers.correlate_carriers(torch.cat([weighted, plain])).cpu().numpy()
        self._logits, tracked_count = logits[: len(weighted)], len(weighted) - len(plain)
        model_logits = np.pad(logits[len(weighted) :, :MODEL_BIT_COUNT], ((0, tracked_count), (0, 0)))
        test_counts = np.array([peak.test_count for peak in self._peaks] + [np.inf] * tracked_count)
        order = np.argsort(np.negative(log_odds), kind="stable")
        features, phasors = self._views[0], self._phasors * harmonic_weights[..., None]  # the other views omit frames

        def compute_presence(payload: Tensor, row: int) -> Tensor:
            return carriers.compute_presence(features @ warps[order[row]], payload, phasors[order[row]])

        alignments = Alignments(model_logits[order], self._logits[order].__getitem__, test_counts[order])
        return AudioAlignments(alignments, compute_presence)
