"""Adds the cepstral covariance to latents, and measures it there for the training loss."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from .layout import create_coupling, select_pairs

COUPLING = 0.5  # the RMS of what is added to a cepstral coefficient at a strength of 1, relative to its own
_POWER_FRAME_COUNT, _POWER_FLOOR = 5, 0.002


@dataclass(frozen=True)
class LatentCovariance:
    """Embeds and decodes payloads in latents of shape `(batch, channels, frames)`. A `TrainableCodec`.

    The change is a linear filter of the latents' variation in time, so silence stays silent.

    Attributes:
        analysis: The convolution from latents to the modulation of their cepstrum, as `(orders, channels, taps)`.
        synthesis: The convolution from a modulation of the cepstrum to latents, as `(channels, orders, taps)`.
    """

    analysis: Tensor
    synthesis: Tensor

    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        """Return the watermarked latents. See `Codec.embed_payload`."""
        cepstra, coupling = self._predict_cepstra(batch), COUPLING * strength
        # The division keeps the variance of each coefficient.
        coupled = (cepstra + coupling * create_coupling(payloads) @ cepstra) / math.sqrt(1 + coupling**2)
        return batch + F.conv1d(coupled - cepstra, self.synthesis, padding="same")

    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        """Return logits of shape `(batch, bits)`. See `Decoder.decode_logits`."""
        cepstra = self._predict_cepstra(batch)
        power = (cepstra.detach() if reference is None else self._predict_cepstra(reference)).square()
        local_power = F.avg_pool1d(power.mean(dim=1, keepdim=True), _POWER_FRAME_COUNT, 1, _POWER_FRAME_COUNT // 2)
        weights = 1 / (local_power + _POWER_FLOOR)
        cepstra = cepstra * (weights / ((weights * power).sum(dim=2, keepdim=True) + 1e-6)).sqrt()
        return select_pairs(cepstra @ cepstra.mT)

    def _predict_cepstra(self, latents: Tensor) -> Tensor:
        padding = [self.analysis.shape[2] // 2] * 2
        return F.conv1d(F.pad(latents, padding, mode="replicate"), self.analysis)
