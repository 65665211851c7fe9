"""The echo in an autoencoder's latents, which is the watermark that a latent diffusion model is trained on.

An autoencoder removes most of a low-amplitude change to pixels, but its decoder retains a change to latents well enough
for its encoder to recover it. The watermark is a linear filter between latent channels, so it applies at any
resolution. The lags and the decoder are a stored format.
"""

import math

import torch
from torch import Tensor

from ...runtime import cache_constant
from ..base import BIT_COUNT, CONCEPT_BIT_COUNT, MODEL_BIT_COUNT, list_bit_indices, scatter_logits
from ..dsp import image as dsp

_BIT_INDICES = list_bit_indices(48, 144)
_COMPONENT_COUNT = 4
# Images have a high autocorrelation at the shortest lags, and spectrograms also along both axes (notes and onsets).
_HALF_PLANE = [(dy, dx) for dy in range(13) for dx in range(-12, 13) if (dy, dx) > (0, 0) and math.hypot(dy, dx) >= 2]
_IMAGE_OFFSETS = tuple(sorted(_HALF_PLANE, key=lambda lag: (lag[0] ** 2 + lag[1] ** 2, lag)))
_AUDIO_OFFSETS = tuple((frames, bands) for frames in range(2, 50) for bands in (-2, -1, 1, 2))


@cache_constant()
def _get_lags(channel_count: int, offsets: tuple[tuple[int, int], ...]) -> Tensor:
    """Return a column `(channel, other channel, dy, dx)` for each bit."""
    lags = [(a, b, *offset) for offset in offsets for a in range(channel_count) for b in range(channel_count)]
    return dsp.order_lags(lags[: len(_BIT_INDICES)])


def _extract_detail(latents: Tensor) -> Tensor:
    return latents - dsp.blur(latents, 1.0)


def _decorrelate_channels(pair: Tensor) -> Tensor:
    """Apply to both batches in `pair` the symmetric matrices that give the second one an identity covariance."""
    reference = pair[1].detach().flatten(2)
    values, vectors = torch.linalg.eigh(reference @ reference.mT / reference.shape[2])
    return torch.einsum("bcd,nbdhw->nbchw", vectors * (values[:, None].clamp(min=0) + 1e-4).rsqrt() @ vectors.mT, pair)


def _whiten_spectra(latents: Tensor, reference: Tensor, size: dsp.Size) -> Tensor:
    """Return the spectra of the detail, normalized across channels, space and frequency by `reference`."""
    pair = _decorrelate_channels(torch.stack([_extract_detail(latents), _extract_detail(reference.detach())]))
    pair = pair / (dsp.blur(pair[1].detach().square().mean(dim=1, keepdim=True), 0.6) + 0.09).sqrt()
    spectra = torch.fft.rfft2(_decorrelate_channels(pair), size)
    power = dsp.compute_power(spectra[1].detach()).mean(dim=1, keepdim=True)
    return spectra[0] * dsp.compute_envelope(power, size).rsqrt()


class LatentEcho:
    """Embeds and decodes payloads in latents of shape `(batch, channels, height, width)`. A `TrainableCodec`."""

    model_bit_count, concept_bit_count, bit_count = MODEL_BIT_COUNT, CONCEPT_BIT_COUNT, BIT_COUNT

    _gain = 0.3  # the echo's amplitude at a strength of 1, relative to the detail
    _offsets: tuple[tuple[int, int], ...] = _IMAGE_OFFSETS

    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        """Return the watermarked latents. See `Codec.embed_payload`."""
        x = self.project(batch)
        response, size = self._compute_response(x, payloads), self._get_layout(x)[1]
        response = response + response.transpose(1, 2).conj()  # only the symmetric part changes a correlation
        echo = torch.fft.irfft2((response * torch.fft.rfft2(_extract_detail(x), size)[:, None]).sum(dim=2), size)
        gain = strength * self._gain * math.sqrt(x.shape[1] / (2 * len(_BIT_INDICES)))
        return batch + self._unproject(gain * echo[..., : x.shape[-2], : x.shape[-1]])

    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        """Return logits of shape `(batch, bits)`. See `Decoder.decode_logits`."""
        lags, size = self._get_layout(x := self.project(batch))
        spectra = _whiten_spectra(x, x if reference is None else self.project(reference), size)
        correlation = torch.fft.irfft2(spectra[:, :, None] * spectra[:, None].conj(), size)
        return scatter_logits(correlation[:, *lags], _BIT_INDICES)

    def compute_presence(self, batch: Tensor, payloads: Tensor) -> Tensor:
        """Return each latent row's term in the dot product of the logits and `payloads`, as `(batch, height)`."""
        _, size = self._get_layout(x := self.project(batch))
        spectra = _whiten_spectra(x, x, size)
        echo = torch.fft.irfft2((self._compute_response(x, payloads) * spectra[:, None]).sum(dim=2), size)
        return (echo * torch.fft.irfft2(spectra, size)).sum(dim=(1, 3))[:, : x.shape[2]]

    def _get_layout(self, x: Tensor) -> tuple[Tensor, dsp.Size]:
        """Return the lags, and an FFT size at which they do not wrap around."""
        lags = _get_lags(x.shape[1], self._offsets)
        radius = int(lags[2:].abs().max())
        height, width = (max((length + radius + 7) // 8 * 8, 2 * radius + 2) for length in x.shape[-2:])
        return lags, (height, width)

    def _compute_response(self, x: Tensor, payloads: Tensor) -> Tensor:
        (lags, size), values = self._get_layout(x), payloads[:, _BIT_INDICES].to(x)
        return dsp.compute_filter_response(lags, values, (x.shape[1], x.shape[1], *size))

    def project(self, latents: Tensor) -> Tensor:
        """Return the channels that carry the watermark."""
        return latents

    def _unproject(self, x: Tensor) -> Tensor:
        return x


class AudioLatentEcho(LatentEcho):
    """Uses only the principal components of the channels, since an audio autoencoder's decoder ignores the others."""

    _gain, _offsets = 0.45, _AUDIO_OFFSETS

    def __init__(self, basis: Tensor) -> None:
        self.basis = basis

    @classmethod
    def from_latents(cls, latents: Tensor) -> AudioLatentEcho:
        """Fit the basis to a batch of typical latents."""
        detail = _extract_detail(latents).transpose(0, 1).flatten(1).cpu()
        return cls(torch.linalg.eigh(detail @ detail.T).eigenvectors[:, -_COMPONENT_COUNT:])

    def project(self, latents: Tensor) -> Tensor:
        """Return the principal components."""
        return torch.einsum("ck,bchw->bkhw", self.basis.to(latents), latents)

    def _unproject(self, x: Tensor) -> Tensor:
        return torch.einsum("ck,bkhw->bchw", self.basis.to(x), x)
