"""Adds the tile to latents, and measures it there for the training loss."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant
from ..base import scatter_logits
from ..dsp import image as dsp
from .layout import get_bit_indices

_HALF_MASK_ENERGY = 0.25  # of the detail of normalised latents


@cache_constant(64)
def _get_blur_matrix(length: int) -> Tensor:
    return dsp.compute_gaussian_weights(torch.arange(length) - torch.arange(length)[:, None], 1.0)


def compute_mask(latents: Tensor) -> Tensor:
    """Return the tile's relative amplitude at each position, with a mean square of 1 in each item.

    An autoencoder's decoder turns a change at an edge into a displacement of that edge, which is a large error that
    carries little of the watermark. The mask is low there.
    """
    # These products equal `dsp.blur`, whose many small operations would be 2% of a small model's training step.
    rows, columns = (_get_blur_matrix.get_on_device(latents, length) for length in latents.shape[2:])
    energy = rows @ (latents - rows @ latents @ columns.T).square().mean(dim=1, keepdim=True) @ columns.T
    mask = 1 / (1 + energy / _HALF_MASK_ENERGY)
    return mask * mask.square().mean(dim=(2, 3), keepdim=True).rsqrt()


class LatentTile:
    """Embeds and decodes payloads in latents of shape `(batch, channels, height, width)`. A `TrainableCodec`.

    Args:
        patterns: The change to one period of the latents for each bit of the tile, as `(bits, channels, side, side)`.
        is_centered: Whether to align the tile with the centre of the latents, not with their top left corner.
    """

    def __init__(self, patterns: Tensor, *, is_centered: bool = False) -> None:
        self.patterns, self.is_centered = patterns, is_centered
        # Least squares with a ridge, since an autoencoder with few latents for each period cannot separate all bits.
        rows = patterns.flatten(1).cpu()
        gram = rows @ rows.T
        self._filters = torch.linalg.solve(gram + (0.1 * gram.diag() + 1e-12).diag(), rows).to(patterns.device)

    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        """Return the watermarked latents. See `Codec.embed_payload`."""
        values = payloads[:, get_bit_indices.get_on_device(payloads)]
        tile = torch.einsum("nb,bchw->nchw", values.to(batch), self.patterns.to(batch))
        (height, width), side = batch.shape[-2:], tile.shape[-1]
        repeated = tile.roll(self._get_origin(batch), (2, 3)).tile(math.ceil(height / side), math.ceil(width / side))
        return batch + strength * compute_mask(batch) * repeated[..., :height, :width]

    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        """Return logits of shape `(batch, bits)`, which are linear in `batch`. See `Decoder.decode_logits`."""
        mask, side = compute_mask((batch if reference is None else reference).detach()), self.patterns.shape[-1]
        padded = F.pad(mask * batch, (0, -batch.shape[3] % side, 0, -batch.shape[2] % side))
        tile = padded.unflatten(3, (-1, side)).unflatten(2, (-1, side)).sum(dim=(2, 4)) * side**2 / dsp.get_area(batch)
        tile = tile.roll([-origin for origin in self._get_origin(batch)], (2, 3))
        return scatter_logits(tile.flatten(1) @ self._filters.to(batch).T, get_bit_indices.get_on_device(batch))

    def _get_origin(self, latents: Tensor) -> tuple[int, int]:
        return (latents.shape[2] // 2, latents.shape[3] // 2) if self.is_centered else (0, 0)
