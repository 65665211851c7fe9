"""Distortion metrics and features of audio."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..media.audio.blocks import compute_stream_log_mel
from ..media.audio.reading import AudioStream, Samples, load_audio

_DB_PER_LOG_UNIT = 20 / math.log(10)  # log-mel values are natural logarithms of magnitudes


def compute_si_snr(original: Samples, distorted: Samples) -> float:
    """Return the scale-invariant signal-to-noise ratio in dB, at most 100."""
    x, y = (samples.astype(np.float64).ravel() for samples in (original, distorted))
    projection = x * (x @ y) / (x @ x)
    return -10 * math.log10(max(float(np.mean((y - projection) ** 2) / np.mean(projection**2)), 1e-10))


def compute_mel_distortion(original: Tensor, distorted: Tensor) -> float:
    """Return the RMS difference between two log-mel spectrograms, in dB."""
    return _DB_PER_LOG_UNIT * float((distorted - original).square().mean().sqrt())


def compute_audio_distortion(original: Path | AudioStream, distorted: Path | AudioStream) -> dict[str, float]:
    """Return the SI-SNR and the mel distortion, in dB, over the length that both streams have."""
    audio = load_audio(original)
    x, y = audio.read_all(), load_audio(distorted).read_all()
    x, y = x[:, : y.shape[1]], y[:, : x.shape[1]]
    mels = (compute_stream_log_mel(AudioStream.from_samples(samples, audio.rate)) for samples in (x, y))
    return {"SI-SNR": compute_si_snr(x, y), "mel change, rms": compute_mel_distortion(*mels)}


def compute_mel_statistics(mels: Sequence[Tensor]) -> dict[str, float]:
    """Return three mean statistics, in dB, of log-mel spectrograms of shape `(1, frames, bands)`.

    They are the spectral tilt, the standard deviation over time (`spread`), and the absolute difference between
    consecutive frames (`flutter`).
    """
    rows = [[x[:, :32].mean() - x[:, 32:].mean(), x.std(dim=0).mean(), x.diff(dim=0).abs().mean()] for (x,) in mels]
    means = _DB_PER_LOG_UNIT * torch.tensor(rows).mean(dim=0)
    return dict(zip(("tilt", "spread", "flutter"), means.tolist(), strict=True))


def compute_band_statistics(mels: Sequence[Tensor]) -> Tensor:
    """Return loudness-invariant KID features: each mel band's level, standard deviation and temporal variation."""
    rows = [
        torch.cat([(x.mean(dim=0) - x.mean()) / 2, 2 * x.std(dim=0) - 1, 8 * x.diff(dim=0).abs().mean(dim=0) - 1])
        for (x,) in mels
    ]
    return torch.stack(rows).double()
