"""The ripple's carriers, which are a stored format, and their modulation and demodulation.

A *spectrum* has a complex amplitude for each harmonic of the period and each mel band. *Phasors* of shape
`(harmonics, frames)` give each harmonic's phase in each frame, so they describe any tempo, time shift or cut.
"""

import hashlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...media.audio.spectrograms import MEL_BAND_COUNT
from ...runtime import cache_constant
from ..audio import PERIOD
from ..base import BIT_COUNT

HARMONICS = range(6, 24)  # 5 to 18 Hz: above musical rhythm, and below the cutoff of the STFT window


@cache_constant()
def _get_carriers() -> Tensor:
    """Return a unit phasor for each bit, harmonic and band. The carriers are public: the key determines the signs."""
    shape = (BIT_COUNT, len(HARMONICS), MEL_BAND_COUNT)
    phases = torch.frombuffer(bytearray(hashlib.shake_256(b"ripple").digest(math.prod(shape))), dtype=torch.uint8)
    return torch.polar(torch.ones(()), phases.view(shape) * (2 * math.pi / 256))


@cache_constant()
def _get_real_carriers() -> Tensor:
    """Return the carriers as `(bits, harmonics * mels * 2)`, with which a correlation needs no complex product."""
    return torch.view_as_real(_get_carriers()).flatten(1)


@cache_constant()
def _get_matched_filter() -> Tensor:
    """Return the conjugate carriers as `(harmonics, mels, bits)`."""
    return _get_carriers().permute(1, 2, 0).conj().resolve_conj().contiguous()


def compute_phasors(positions: Tensor) -> Tensor:
    """Return `(..., harmonics, frames)`, for `(..., frames)` positions in the pattern, which may be fractional."""
    harmonics = torch.arange(HARMONICS.start, HARMONICS.stop, device=positions.device)[:, None]
    angles = (2 * math.pi / PERIOD) * harmonics * (positions % PERIOD)[..., None, :]
    return torch.complex(angles.cos(), angles.sin())


@cache_constant()
def _get_repeated_phasors(frame_count: int) -> Tensor:
    return compute_phasors(torch.arange(frame_count))


def get_phasors(reference: Tensor, frame_count: int, start_frame: int = 0) -> Tensor:
    """Return the phasors of an unedited excerpt, on the device of `reference`."""
    start = start_frame % PERIOD
    padded_count = -(-(start + frame_count) // 2048) * 2048
    return _get_repeated_phasors.get_on_device(reference, padded_count)[:, start : start + frame_count]


def compute_spectra(payloads: Tensor) -> Tensor:
    """Return the spectra of `(..., bits)`, which may be only the first bits of a payload."""
    parts = payloads.float() @ _get_real_carriers.get_on_device(payloads.float())[: payloads.shape[-1]]
    return torch.view_as_complex(parts.unflatten(-1, (len(HARMONICS), MEL_BAND_COUNT, 2)))


def modulate_payloads(payloads: Tensor, phasors: Tensor) -> Tensor:
    """Return patterns of shape `(batch, 1, frames, mels)`, with a mean square of 1 for unit phasors."""
    spectra = compute_spectra(payloads)
    rms = (torch.view_as_real(spectra).square().sum(dim=(1, 3)).mean(dim=1) / 2).sqrt().clamp(min=1e-12)
    parts = torch.cat([spectra.real, spectra.imag], dim=1) / rms[:, None, None]
    return (torch.cat([phasors.real, -phasors.imag]).T @ parts)[:, None]  # the real part of the complex product


def demodulate_features(features: Tensor, phasors: Tensor) -> Tensor:
    """Return the spectra `(..., harmonics, mels)` of features of shape `(..., frames, mels)`."""
    parts = torch.cat([phasors.real, -phasors.imag], dim=-2) @ features
    return torch.complex(*parts.chunk(2, dim=-2))


def demodulate_blocks(features: Tensor, phasors: Tensor, block_length: int) -> Tensor:
    """Return the spectra of consecutive blocks of frames, as `(..., blocks, harmonics, mels)`."""
    padding = -features.shape[-2] % block_length
    blocks = F.pad(features, (0, 0, 0, padding)).unflatten(-2, (-1, block_length))
    return demodulate_features(blocks, F.pad(phasors, (0, padding)).unflatten(1, (-1, block_length)).transpose(0, 1))


def correlate_carriers(spectra: Tensor) -> Tensor:
    """Return the logits `(..., bits)` of `(..., harmonics, mels)`."""
    return torch.view_as_real(spectra).flatten(-3) @ _get_real_carriers.get_on_device(spectra).T


def sum_harmonics(terms: Tensor) -> Tensor:
    """Return a correlation at every time shift, as `(..., PERIOD)`, from its complex terms `(..., harmonics)`."""
    phasors = torch.view_as_real(get_phasors(terms, PERIOD).T.contiguous()).flatten(1)
    return torch.view_as_real(terms.contiguous()).flatten(-2) @ phasors.T


def decode_shifts(spectra: Tensor, bit_count: int) -> Tensor:
    """Decode the first `bit_count` bits of `(count, harmonics, mels)`, as `(count, PERIOD, bit_count)`."""
    terms = spectra.transpose(0, 1) @ _get_matched_filter.get_on_device(spectra)[..., :bit_count]
    return sum_harmonics(terms.permute(1, 2, 0)).mT


def compute_presence(features: Tensor, payload: Tensor, phasors: Tensor) -> Tensor:
    """Return the correlation of each frame of `(frames, mels)` with the pattern of a payload `(1, bits)`."""
    return (features * modulate_payloads(payload, phasors)[0, 0]).sum(dim=-1)
