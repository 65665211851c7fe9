"""Selects the layouts that an image gets, and strengthens them for an image that decodes weakly."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..dsp import fitting
from ..dsp.image import blur, get_area, scale_to_area
from . import coarse, direct, fine, multiscale

_MAX_SINGLE_SCALE_SIDE = 64
_FINE_LAYOUT_FRACTION, _FALLBACK_FRACTION = 0.2, 0.25  # of the multi-scale layout's distortion


@dataclass(frozen=True)
class EchoEmbedder:
    """The embedding methods of `EchoCodec`, which documents the attributes."""

    psnr: float
    thumbnail_psnr: float
    cells: int
    for_autoencoder: bool

    def embed_payload(self, batch: Tensor, payloads: Tensor) -> Tensor:
        """Add the layout that is decoded without a search, by the same rule for every image."""
        residual = self._compute_residual(batch, direct.downsample(batch, self.cells), payloads)
        return fitting.add_residual(batch, residual, self._get_psnr(batch))

    def iter_embeddings(self, batch: Tensor, payloads: Tensor) -> Iterator[Tensor]:
        """Yield increasingly strong embeddings, which are optimized for each image."""
        if self.for_autoencoder or get_area(batch) <= _MAX_SINGLE_SCALE_SIDE**2:
            return self._iter_single_scale_embeddings(batch, payloads)
        return self._iter_multiscale_embeddings(batch, payloads)

    def _iter_single_scale_embeddings(self, batch: Tensor, payloads: Tensor) -> Iterator[Tensor]:
        grid, psnr = direct.downsample(batch, self.cells), self._get_psnr(batch)
        residual = self._compute_residual(batch, grid, payloads)
        if self.for_autoencoder and not direct.is_thumbnail(batch):
            # The watermark is verified at a much lower strength than it needs to survive an autoencoder. So it is
            # optimized through an approximation of one: attenuation and blur.
            residual = _fit_residual(batch, grid, residual, payloads, psnr - 0.5, lambda x: 0.6 * blur(x, 0.6))
        yield fitting.add_residual(batch, residual, psnr)
        for target_psnr in fitting.list_fallback_psnrs(psnr):
            residual = _fit_residual(batch, grid, residual, payloads, target_psnr)
            yield fitting.add_residual(batch, residual, target_psnr)

    def _iter_multiscale_embeddings(self, batch: Tensor, payloads: Tensor) -> Iterator[Tensor]:
        """Yield the multi-scale layout, and then add more and more of the layout that `decode_logits` reads."""
        budget, is_thumbnail = fitting.psnr_to_mse(self.psnr), direct.is_thumbnail(batch)
        size = scale_to_area(batch, self.cells) if is_thumbnail else direct.get_grid_size(batch, self.cells)
        residual, psnrs = multiscale.compute_residual(batch, size, payloads, self.psnr)
        marked = fitting.add_residual(batch, residual, psnrs)
        if is_thumbnail:
            thumbnail_echo = fine.compute_residual(marked, payloads, _FINE_LAYOUT_FRACTION * budget)
            marked = fitting.add_residual(batch, marked - batch + thumbnail_echo, psnrs)
        yield marked
        grid = direct.downsample(marked, self.cells)
        for psnr in fitting.list_fallback_psnrs(self.psnr):
            # The added layout gets all that `psnr` allows beyond the part that the multi-scale layout keeps.
            added_psnr = -10 * math.log10(fitting.psnr_to_mse(psnr) - (1 - _FALLBACK_FRACTION) * budget)
            added = _fit_residual(batch, grid, torch.zeros_like(grid), payloads, added_psnr)
            total = marked - batch + fitting.upsample(added, batch.shape[2], batch.shape[3])
            yield fitting.add_residual(batch, total, psnrs.clamp(max=psnr))

    def _get_psnr(self, batch: Tensor) -> float:
        return self.thumbnail_psnr if max(batch.shape[-2:]) <= direct.MAX_THUMBNAIL_SIDE else self.psnr

    def _compute_residual(self, batch: Tensor, grid: Tensor, payloads: Tensor) -> Tensor:
        budget = fitting.psnr_to_mse(self._get_psnr(batch))
        if direct.is_thumbnail(batch):
            return fine.compute_residual(batch, payloads, budget)
        # Normalization and upsampling remove some of the echo's energy, and `add_residual` attenuates any excess.
        gains = coarse.VAE_ROBUST_GAINS if self.for_autoencoder else coarse.DEFAULT_GAINS
        return coarse.compute_residual(grid, payloads, 1.8 * budget, gains)


def _create_gradient_mask(grid: Tensor) -> fitting.TensorFunction:
    """Return a function that applies the perceptual mask of `grid` to a gradient, and keeps grey images grey."""
    texture = coarse.measure_texture(coarse.extract_detail(grid))
    mask, is_grey = coarse.compute_perceptual_mask(texture), fitting.find_grey_items(grid)
    return lambda gradient: mask * fitting.remove_chroma(gradient, is_grey)


def _fit_residual(
    batch: Tensor,
    grid: Tensor,
    residual: Tensor,
    payloads: Tensor,
    psnr: float,
    degrade: fitting.TensorFunction = torch.positive,
) -> Tensor:
    """Optimize the `residual` of `grid`, which is `batch` downsampled, for the decoder that reads `batch` directly."""
    decode, weigh = (
        direct.get_layout(batch).decode_logits,
        torch.positive if direct.is_thumbnail(batch) else _create_gradient_mask(grid),
    )
    return fitting.optimize_residual(residual, payloads, lambda x: decode((grid + degrade(x)).clamp(0, 1)), weigh, psnr)
