"""Processes audio of any rate and length in overlapping blocks at 16 kHz, in constant memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import soxr
import torch
from torch import Tensor

from ...runtime import CPU
from . import spectrograms
from .reading import AudioStream, Samples
from .spectrograms import HOP_LENGTH, MEL_BAND_COUNT, SAMPLING_RATE, compute_log_mel, compute_stft

FRAMES_PER_SECOND = SAMPLING_RATE // HOP_LENGTH
_STRIDE_SECONDS, _OVERLAP_SECONDS = 12, 1  # integers, so that a block starts on a sample at every rate


def _iter_blocks(audio: AudioStream) -> Iterator[tuple[int, Samples, bool]]:
    """Yield each block's first frame, its samples, and whether it is the last, which includes the remainder."""
    stride, overlap = _STRIDE_SECONDS * audio.rate, _OVERLAP_SECONDS * audio.rate
    pending, first_frame = [np.zeros((audio.channels, 0), np.float32)], 0
    for chunk in audio.iter_chunks():
        pending.append(chunk)
        while sum(part.shape[1] for part in pending) >= stride + 4 * overlap:
            samples = np.concatenate(pending, axis=1)
            yield first_frame, samples[:, : stride + overlap], False
            pending, first_frame = [samples[:, stride:]], first_frame + _STRIDE_SECONDS * FRAMES_PER_SECOND
    yield first_frame, np.concatenate(pending, axis=1), True


def resample(samples: Samples, rate: int, new_rate: int) -> Samples:
    """Resample along the last axis. The length is rounded up, so that a round trip never shortens the audio."""
    if rate == new_rate:
        return samples
    padded = np.pad(samples, [(0, 0)] * (samples.ndim - 1) + [(0, math.ceil(rate / new_rate))])
    length = math.ceil(samples.shape[-1] * new_rate / rate)
    return np.ascontiguousarray(soxr.resample(padded.T, rate, new_rate).T[..., :length], np.float32)


def _resample_to_tensor(samples: Samples, rate: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(resample(samples, rate, SAMPLING_RATE))).to(device)


def _has_cancellation(samples: Samples, rate: int) -> bool:
    """Return whether the channels' sum has under half of their energy in some half second, with or without bass."""
    if len(samples) == 1:
        return False
    starts = np.arange(0, samples.shape[1] - 1, rate // 2)
    for signal in (samples, np.diff(samples)):
        energies = (np.square(signal.sum(axis=0)), np.einsum("ct,ct->t", signal, signal))
        mixed, total = (np.add.reduceat(energy, starts) for energy in energies)
        if (mixed < total / 2).any():
            return True
    return False


def _mix_log_mel(spectrum: Tensor, has_cancellation: bool) -> Tensor:
    """Mix `(channels, frames, bins)` down. No cell cancels to under half of what uncorrelated channels give."""
    mel = compute_log_mel(spectrum.mean(dim=0))
    if not has_cancellation:
        return mel
    return mel.maximum((2 * compute_log_mel(spectrum)).logsumexp(dim=0) / 2 - math.log(2 * len(spectrum)))


def compute_stream_log_mel(audio: AudioStream, device: torch.device = CPU) -> Tensor:
    """Return the log-mel spectrogram of the mixdown of all channels, as `(frames, mels)`."""
    parts, margin = [], _OVERLAP_SECONDS * FRAMES_PER_SECOND // 2
    for first_frame, samples, is_last in _iter_blocks(audio):
        if not samples.size:
            return torch.zeros(1, MEL_BAND_COUNT, device=device)
        if _has_cancellation(samples, audio.rate):
            mel = _mix_log_mel(compute_stft(_resample_to_tensor(samples, audio.rate, device)), has_cancellation=True)
        else:
            mel = compute_log_mel(compute_stft(_resample_to_tensor(samples.mean(axis=0), audio.rate, device)))
        end = None if is_last else _STRIDE_SECONDS * FRAMES_PER_SECOND + margin
        parts.append(mel[margin if first_frame else 0 : end])
    return torch.cat(parts)


def apply_mel_gain(
    audio: AudioStream, get_log_gain: Callable[[Tensor, int], Tensor], snr: float, device: torch.device
) -> AudioStream:
    """Apply a time-varying gain for each mel band to every channel, lazily.

    Only the residual is resampled, so the original signal and everything above 8 kHz are preserved.

    Args:
        audio: The input.
        get_log_gain: Maps a block's `(frames, mels)` and the index of its first frame to a log gain of that shape.
        snr: The minimum ratio of each block's energy to its residual's, in decibels.
        device: Where the spectrograms are computed.
    """

    def compute_residual(samples: Samples, first_frame: int) -> Samples:
        spectrum = compute_stft(signal := _resample_to_tensor(samples, audio.rate, device))
        log_gain = get_log_gain(_mix_log_mel(spectrum, _has_cancellation(samples, audio.rate)), first_frame)
        residual = spectrograms.compute_waveform_residual(spectrum, log_gain, signal.shape[1])
        max_energy = signal.square().sum() * 10 ** (-snr / 10)
        residual *= (max_energy / residual.square().sum().clamp(min=1e-30)).sqrt().clamp(max=1)
        return resample(residual.cpu().numpy(), SAMPLING_RATE, audio.rate)[:, : samples.shape[1]]

    def iter_chunks() -> Iterator[Samples]:
        overlap = _OVERLAP_SECONDS * audio.rate
        fade, tail = np.sin(np.linspace(0, np.pi / 2, overlap, dtype=np.float32)) ** 2, None
        for first_frame, block, is_last in _iter_blocks(audio):
            residual = compute_residual(block, first_frame)
            if tail is not None:
                residual[:, :overlap] = tail + fade * (residual[:, :overlap] - tail)
            tail, end = residual[:, -overlap:], None if is_last else -overlap
            samples = block[:, :end]
            yield np.clip(samples + residual[:, :end], np.minimum(samples, -1), np.maximum(samples, 1))

    return replace(audio, iter_chunks=iter_chunks)
