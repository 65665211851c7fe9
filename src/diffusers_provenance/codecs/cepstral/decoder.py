"""Decodes the cepstral covariance from log-mel spectrograms, and searches the pitch."""

import math
from typing import Literal, Self, override

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import Record
from ..audio_scan import AudioScan
from ..base import LatentDecoder, Scan, select_items
from ..dsp.mel import blur_bands, blur_frames
from ..weight_files import WeightFile
from .layout import ORDERS, create_coupling, get_bases, select_pairs

# The first is the identity. They cover speeds from 0.8 to 1.25, and pitch shifts of four semitones.
_PITCH_FACTORS = tuple(math.exp(0.02 * step) for step in sorted(range(-12, 13), key=abs))
_VARIANCE_FLOOR, _RIDGE = 0.002, 0.7


class _Settings(Record):
    format_version: Literal[3]
    kind: Literal["cepstral-covariance"]


def _extract_detail(mels: Tensor) -> Tensor:
    """Keep the modulation rates of about 3 to 15 Hz, without the part that is common to neighbouring bands."""
    modulation = mels - blur_frames(mels, 5)
    return F.hardshrink(blur_frames(modulation - blur_bands(modulation, 3), 1), 1e-4)  # exact zeros in silence


def _extract_features(mels: Tensor, reference: Tensor | None = None) -> Tensor:
    """Return the detail of `mels`, divided by the local detail RMS of `reference`, or else of `mels`."""
    detail = _extract_detail(mels)
    power = (detail.detach() if reference is None else _extract_detail(reference)).square()
    return detail * (blur_bands(blur_frames(power, 6), 2) + _VARIANCE_FLOOR).rsqrt()


def _compute_precision(features: Tensor, bases: Tensor) -> tuple[Tensor, Tensor]:
    """Return the regularised inverse of the cepstral correlation matrix, and the scales that normalised it.

    Repeated notes correlate many coefficients at once. The inverse holds partial correlations, which discount those.
    """
    covariance = bases.mT @ (features.mT @ features) @ bases
    scales = (covariance.diagonal(dim1=-2, dim2=-1)[..., None, :] + 1e-12).rsqrt()
    ridge = _RIDGE * torch.eye(len(ORDERS), device=features.device)
    return torch.linalg.inv_ex(covariance * scales * scales.mT + ridge).inverse, scales


def _decode_features(features: Tensor, pitch_factors: tuple[float, ...]) -> Tensor:
    """Return logits of shape `(batch, factors, bits)`."""
    return -select_pairs(_compute_precision(features, get_bases.get_on_device(features, pitch_factors))[0])


class CovarianceDecoder(LatentDecoder):
    """Needs no autoencoder, so one decoder serves every waveform-latent model of a registry.

    Raises:
        ProvenanceError: If `weights` is not this decoder's, or has a later format version.
    """

    kind: Literal["cepstral-covariance"] = "cepstral-covariance"

    def __init__(self, weights: WeightFile) -> None:
        super().__init__(weights)
        weights.load(_Settings)

    @classmethod
    def create(cls) -> Self:
        """Return the decoder of the current layout."""
        return cls(WeightFile.from_tensors(_Settings(format_version=3, kind=cls.kind), {}))

    @override
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        return _decode_features(_extract_features(batch, reference), _PITCH_FACTORS[:1])[:, 0]

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        return _decode_features(_extract_features(batch), _PITCH_FACTORS)

    @override
    def scan(self, batch: Tensor) -> AudioScan:
        features = _extract_features(batch)

        def search(indices: tuple[int, ...]) -> Tensor:
            return _decode_features(select_items(features, indices), _PITCH_FACTORS)

        def compute_presence(index: int, payload: Tensor, row: int) -> Tensor:
            frames, basis = features[index, 0], get_bases.get_on_device(features, _PITCH_FACTORS)[row]
            precision, scales = _compute_precision(frames, basis)
            cepstra = frames @ basis * scales
            return (cepstra @ create_coupling(payload.to(frames))[0] * (cepstra @ precision)).sum(dim=1)

        logits = _decode_features(features, _PITCH_FACTORS[:1])[:, 0]
        return AudioScan.from_scan(Scan.from_tensors(logits, search), compute_presence)
