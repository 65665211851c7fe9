"""Fits the filters of a `LatentCovariance` to a waveform autoencoder.

The probe audio is synthetic, so the result depends only on the autoencoder. Every process of a run, and every later
run, thus embeds the same watermark.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import track_progress
from ...media.audio import spectrograms
from ...media.audio.spectrograms import MEL_BAND_COUNT, SAMPLING_RATE
from ...models.audio_autoencoders import WaveformAutoencoderAdapter
from ..base import BIT_COUNT
from ..dsp.mel import blur_bands, blur_frames
from ..dsp.regression import fit_ridge
from .embedding import COUPLING, LatentCovariance
from .layout import create_coupling, get_bases

_CLIP_COUNT, _CLIP_SECONDS, _VOICE_COUNT, _OVERTONE_COUNT = 48, 4, 3, 12
_TAP_COUNT, _SYNTHESIS_RIDGE, _ANALYSIS_RIDGE = 5, 0.1, 0.01
_PROBE_DEPTH = 0.5  # in nepers
_TEST_CLIP_COUNT, _TEST_STRENGTH = 8, 0.5
_MAX_RELATIVE_RMS = 0.7  # of the change at a strength of 1, relative to the latents' variation in time


def _synthesize_probe(generator: torch.Generator) -> Tensor:
    """Return notes and noise at 16 kHz, with a random spectral envelope and a random modulation of every band."""

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    length = _CLIP_SECONDS * SAMPLING_RATE
    note_count = int(_CLIP_SECONDS * (1 + 4 * sample_uniform()))
    pitches = F.interpolate(55 * 2 ** (3.4 * sample_uniform(_VOICE_COUNT, 1, note_count)), length)
    phases = (pitches.double() / SAMPLING_RATE).cumsum(dim=2).frac().float() * 2 * math.pi
    overtones = torch.arange(1, _OVERTONE_COUNT + 1)[:, None]
    notes = (sample_uniform(_VOICE_COUNT, _OVERTONE_COUNT, 1) * (overtones * phases).sin()).sum(dim=(0, 1))
    samples = notes + 10 ** (1.2 * sample_uniform() - 0.4) * torch.randn(length, generator=generator)
    spectrum = spectrograms.compute_stft(samples)
    noise = torch.randn(2, 1, len(spectrum), MEL_BAND_COUNT, generator=generator)
    envelope = blur_bands(noise[:1, :, :1], 4) * 2 - (2 + 3 * sample_uniform()) * torch.linspace(0, 1, MEL_BAND_COUNT)
    modulation = blur_frames(noise[1:], 1.5)
    log_gain = (envelope + _PROBE_DEPTH * modulation / modulation.std())[0, 0]
    samples = samples + spectrograms.compute_waveform_residual(spectrum, log_gain, length)
    return samples * (0.2 + 0.4 * sample_uniform()) / samples.abs().max()


def _encode_probes(autoencoder: WaveformAutoencoderAdapter, generator: torch.Generator) -> Tensor:
    resample = spectrograms.import_torchaudio_functional().resample
    clips = (_synthesize_probe(generator) for _ in track_progress(range(_CLIP_COUNT), "Calibrating the watermark"))
    waveforms = (resample(clip, SAMPLING_RATE, autoencoder.sampling_rate)[None, None] for clip in clips)
    return torch.cat([autoencoder.encode_waveform(waveform) for waveform in waveforms])


def _decode_modulation(autoencoder: WaveformAutoencoderAdapter, latents: Tensor) -> Tensor:
    """Return the variation in time of each decoded mel band, at the latents' frame rate: `(batch, mels, frames)`."""
    mels = torch.cat([autoencoder.decode_log_mel(part) for part in latents.split(4)])
    spectra = torch.fft.rfft((mels - blur_frames(mels, 5))[:, 0].mT, norm="forward")
    modulation: Tensor = torch.fft.irfft(spectra, latents.shape[2], norm="forward")
    return modulation


def _fit_convolution(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    """Return the kernel whose convolution with `(batch, channels, frames)` best predicts `outputs`."""
    x = inputs.unfold(2, _TAP_COUNT, 1).transpose(1, 2).flatten(2).flatten(0, 1)
    y = outputs[..., _TAP_COUNT // 2 : -(_TAP_COUNT // 2)].mT.flatten(0, 1)
    return fit_ridge(x, y, ridge).unflatten(1, (-1, _TAP_COUNT))


def _fit_filters(latents: Tensor, modulation: Tensor, basis: Tensor) -> LatentCovariance:
    """Regress the modulation and the latents on each other. The latter gives the most probable change that renders it.

    The synthesis is fitted to all bands, so that it leaves the orders outside `basis` unchanged.
    """
    channels = latents - latents.mean(dim=2, keepdim=True)
    analysis = _fit_convolution(channels, basis.T @ modulation, _ANALYSIS_RIDGE)
    synthesis = torch.einsum("cmt,mo->cot", _fit_convolution(modulation, channels, _SYNTHESIS_RIDGE), basis)
    return LatentCovariance(analysis - analysis.mean(dim=2, keepdim=True), synthesis)


@torch.no_grad()
def calibrate_covariance(autoencoder: WaveformAutoencoderAdapter, device: torch.device) -> LatentCovariance:
    """Return the embedding that `autoencoder` renders with the nominal coupling, with its filters on `device`.

    It encodes and decodes about 3 minutes of audio.
    """
    generator, basis = torch.Generator().manual_seed(0), get_bases((1.0,))[0]
    latents = _encode_probes(autoencoder, generator)
    modulation = _decode_modulation(autoencoder, latents)
    embedding = _fit_filters(latents, modulation, basis)

    latents, modulation = latents[:_TEST_CLIP_COUNT], modulation[:_TEST_CLIP_COUNT]
    signs = torch.randn(len(latents), BIT_COUNT, generator=generator).sign()
    marked = embedding.embed_payload(latents, signs, strength=_TEST_STRENGTH)
    expected = _TEST_STRENGTH * COUPLING * create_coupling(signs) @ basis.T @ modulation
    rendered = basis.T @ (_decode_modulation(autoencoder, marked) - modulation)
    response = float((rendered * expected).sum() / expected.square().sum().clamp(min=1e-12))
    relative_rms = float((marked - latents).std() / latents.var(dim=2).mean().sqrt().clamp(min=1e-12)) / _TEST_STRENGTH
    gain = 1 / max(response, relative_rms / _MAX_RELATIVE_RMS, 1e-6)
    return LatentCovariance(embedding.analysis.to(device), gain * embedding.synthesis.to(device))
