"""Adds a low-amplitude ripple with a period of 1.28 s to the log-mel spectrogram.

A periodic watermark can be synchronized in any excerpt, and a spectrogram watermark survives lossy compression and
vocoders.
"""

import math
from typing import override

import torch
from torch import Tensor

from ...media.audio.spectrograms import MEL_BAND_COUNT
from ..audio import PERIOD, AudioCodec
from ..audio_scan import AudioScan
from ..base import BIT_COUNT, MODEL_BIT_COUNT, Scan, select_items
from ..dsp.mel import blur_bands, extract_features, fit_depth_to_snr
from . import carriers
from .search import RippleSearch

_MAX_FILE_DEPTH = 2.5 * math.log(10) / 20  # in quiet bins of the central band
_FILE_RETAINED_POWER = 0.33  # the fraction of the modulation's power that reaches the waveform


def _demodulate_batch(features: Tensor) -> Tensor:
    return carriers.demodulate_features(features[:, 0], carriers.get_phasors(features, features.shape[2]))


class RippleCodec(AudioCodec):
    """A spread-spectrum codec whose search covers time shifts, cuts, tempo, pitch, added noise and a voice-over."""

    @override
    def compute_pattern(self, payloads: Tensor, frame_count: int, start_frame: int) -> Tensor:
        return carriers.modulate_payloads(payloads, carriers.get_phasors(payloads, frame_count, start_frame))

    @override
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        return carriers.correlate_carriers(_demodulate_batch(extract_features(batch, reference)))

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        return carriers.decode_shifts(_demodulate_batch(extract_features(batch)), BIT_COUNT)

    @override
    def scan(self, batch: Tensor) -> AudioScan:
        features = extract_features(batch)

        def compute_presence(index: int, payload: Tensor, row: int) -> Tensor:
            phasors = carriers.get_phasors(batch, batch.shape[2], row)
            return carriers.compute_presence(features[index, 0], payload, phasors)

        logits = carriers.correlate_carriers(_demodulate_batch(features))
        scan = Scan.from_tensors(logits, lambda indices: self.search_alignments(select_items(batch, indices)))
        return AudioScan(
            scan.logits,
            scan.search,
            compute_presence=compute_presence,
            search_guided=lambda index, model_signs: RippleSearch(batch[index, None], model_signs),
        )

    @override
    def decode_audit_logits(self, batch: Tensor, model_signs: Tensor) -> Tensor:
        # A model generates the ripple at an arbitrary phase, to which the covariance between bands is invariant.
        features = extract_features(batch)[:, 0]
        spectra = carriers.demodulate_blocks(features, carriers.get_phasors(batch, batch.shape[2]), PERIOD)
        covariance = torch.einsum("bwkm,bwkn->bkmn", spectra.conj(), spectra)
        # Adjacent bands are correlated in any audio, but only in phase.
        bands = torch.arange(MEL_BAND_COUNT, device=batch.device)
        covariance = torch.complex(covariance.real * ((bands[:, None] - bands).abs() > 3), covariance.imag)
        aligned = (carriers.compute_spectra(model_signs)[:, None] @ covariance)[:, :, 0]
        model_logits = carriers.correlate_carriers(spectra.sum(dim=1))[:, :MODEL_BIT_COUNT]
        return torch.cat([model_logits, carriers.correlate_carriers(aligned)[:, MODEL_BIT_COUNT:]], dim=1)

    @override
    def _scale_file_pattern(self, loudness: Tensor, payloads: Tensor, snr: float, start_frame: int) -> Tensor:
        pattern = self.compute_pattern(payloads, loudness.shape[2], start_frame)
        pattern = pattern - blur_bands(pattern, 3)  # the decoder ignores what adjacent bands have in common
        pattern = pattern / pattern.square().mean(dim=(2, 3), keepdim=True).sqrt().clamp(min=1e-12)
        # A wide band fluctuates less, so the same depth gives more evidence there.
        depth = _MAX_FILE_DEPTH * torch.linspace(0.8, 1.2, MEL_BAND_COUNT, device=loudness.device)
        return pattern * fit_depth_to_snr(loudness, lambda x: depth / (1 + x), _FILE_RETAINED_POWER, snr)
