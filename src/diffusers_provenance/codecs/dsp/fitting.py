"""Adds a residual to images within a distortion budget, and optimizes the residual for each image."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant

TensorFunction = Callable[[Tensor], Tensor]

_MAX_MATRIX_SIZE = 1 << 21
_PSNR_FLOOR, _MAX_PSNR_BACKOFF = 36.1, 5.0
_STEP_COUNT = 10
_ROUNDING_MSE = 1 / (12 * 255**2)


def compute_mean_square(x: Tensor) -> Tensor:
    """Return each item's mean square, as `(batch, 1, 1, 1)`."""
    return x.square().mean(dim=(1, 2, 3), keepdim=True)


def compute_gain(x: Tensor, mean_square: Tensor | float, epsilon: float = 1e-20) -> Tensor:
    """Return the factor that scales each item to `mean_square`."""
    return (mean_square / compute_mean_square(x).clamp(min=epsilon)).sqrt()


def psnr_to_mse[T: (float, Tensor)](psnr: T) -> T:
    """Convert a PSNR in dB to the mean squared error of pixels in [0, 1]."""
    return 10 ** (-psnr / 10)


def get_min_psnr(psnr: float) -> float:
    """Return the lowest PSNR that is allowed for an image that cannot carry the watermark at `psnr`."""
    return max(min(psnr, _PSNR_FLOOR), psnr - _MAX_PSNR_BACKOFF)


def list_fallback_psnrs(psnr: float) -> list[float]:
    """Return the budgets of the optimized embeddings that follow one at `psnr`, down to `get_min_psnr`."""
    return [psnr, (psnr + get_min_psnr(psnr)) / 2, get_min_psnr(psnr)]


def find_grey_items(x: Tensor) -> Tensor:
    """Return a mask `(batch, 1, 1, 1)` of the items whose channels are all equal."""
    return (x == x[:, :1]).all(dim=(1, 2, 3), keepdim=True)


def remove_chroma(x: Tensor, is_grey: Tensor) -> Tensor:
    """Replace the channels by their mean in the items where `is_grey` is true."""
    return x.mean(dim=1, keepdim=True).where(is_grey, x)


@cache_constant(16)
def _get_upsampling_matrix(source_length: int, target_length: int) -> Tensor:
    return F.interpolate(torch.eye(source_length)[None, None], (target_length, source_length), mode="bicubic")[0, 0]


def upsample(x: Tensor, height: int, width: int) -> Tensor:
    """Apply bicubic interpolation. With small matrices, one product for each axis is twice as fast."""
    row_count, column_count = x.shape[2:]
    if max(row_count * height, column_count * width) > _MAX_MATRIX_SIZE:
        return F.interpolate(x, (height, width), mode="bicubic")
    # The result is in channels-last memory format, like a decoded image.
    wide = (x @ _get_upsampling_matrix.get_on_device(x, column_count, width).T).permute(0, 2, 3, 1)
    upsampled = _get_upsampling_matrix.get_on_device(x, row_count, height) @ wide.flatten(2)
    return upsampled.unflatten(2, wide.shape[2:]).permute(0, 3, 1, 2)


def add_residual(x: Tensor, residual: Tensor, psnr: Tensor | float) -> Tensor:
    """Add `residual`, upsampled to the size of `x`, and attenuated so that the 8-bit result meets `psnr`.

    A tensor `psnr` has a value for each item, as `(batch, 1, 1, 1)`.
    """
    if residual.shape != x.shape:
        residual = upsample(residual, x.shape[2], x.shape[3])
    mse = psnr_to_mse(psnr if isinstance(psnr, Tensor) else x.new_full((), psnr, dtype=torch.float32))
    budget = (mse - _ROUNDING_MSE).maximum(mse / 2)
    return torch.addcmul(x, residual, compute_gain(residual, budget).clamp(max=1)).clamp_(0, 1)


def optimize_residual(
    residual: Tensor, payloads: Tensor, decode: TensorFunction, weigh: TensorFunction, psnr: float
) -> Tensor:
    """Cancel each image's interference with its payload by gradient ascent on the test statistic (informed embedding).

    Args:
        residual: The initial residual.
        payloads: Values of shape `(batch, bits)`.
        decode: Maps a residual to the logits of the images that contain it.
        weigh: Maps the gradient to the direction of a step, for example through a perceptual mask.
        psnr: The distortion budget, in dB.
    """
    budget = psnr_to_mse(psnr)
    for step in range(_STEP_COUNT):
        with torch.enable_grad():
            residual = residual.detach().requires_grad_()
            similarity = F.cosine_similarity(decode(residual), payloads, eps=1e-12).sum()
            (gradient,) = torch.autograd.grad(similarity, residual)
        direction, step_size = weigh(gradient), 0.3 * (1 - step / _STEP_COUNT)
        residual = residual.detach() + step_size * direction * compute_gain(direction, budget, 1e-30)
        residual = residual * compute_gain(residual, budget).clamp(max=1)
    return residual
