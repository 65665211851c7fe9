"""Separable filters that may resample, for tensors of shape `(batch, channels, height, width)`.

Each output row is a weighted sum of a few input rows, which `F.embedding_bag` computes several times faster than a
convolution or a dense matrix product. A row's result does not depend on the batch.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant


@dataclass(frozen=True)
class CubicKernel:
    """Keys' cubic kernel with `a = -0.5`."""

    radius = 2.0

    def compute_weights(self, distances: Tensor) -> Tensor:
        """Return the unnormalized weight at each distance."""
        x = distances
        return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2).clamp(max=0) ** 2)


@dataclass(frozen=True)
class GaussianKernel:
    """A Gaussian that is truncated at `3 * sigma`."""

    sigma: float

    @property
    def radius(self) -> float:
        """A distance that is beyond the last whole one with a nonzero weight."""
        return math.floor(3 * self.sigma) + 0.5

    def compute_weights(self, distances: Tensor) -> Tensor:
        """Return the unnormalized weight at each distance."""
        return torch.exp(-0.5 * (distances / self.sigma) ** 2) * (distances <= 3 * self.sigma)


type Kernel = CubicKernel | GaussianKernel

CUBIC_KERNEL = CubicKernel()


def _compute_taps(kernel: Kernel, length: int, new_length: int) -> tuple[Tensor, Tensor]:
    """Return the indices and the weights of each output's inputs. A reduction widens the kernel, against aliasing."""
    scale = max(length / new_length, 1)
    centers = length / new_length * (torch.arange(new_length, dtype=torch.float64)[:, None] + 0.5) - 0.5
    indices = (centers - scale * kernel.radius).floor().long() + 1 + torch.arange(math.ceil(2 * scale * kernel.radius))
    weights = kernel.compute_weights((indices - centers).abs() / scale) * ((indices >= 0) & (indices < length))
    return indices.clamp(0, length - 1), weights / weights.sum(dim=1, keepdim=True)


_get_indices = cache_constant(512)(lambda *arguments: _compute_taps(*arguments)[0])
_get_weights = cache_constant(512)(lambda *arguments: _compute_taps(*arguments)[1])


def _transpose_matrix(matrix: Tensor) -> Tensor:
    """Equals `matrix.T.contiguous()`. A CPU vectorizes the shuffle of a pixel's channels, which is 3 times as fast."""
    if not matrix.is_cpu:
        return matrix.T.contiguous()
    return F.channel_shuffle(matrix.view(1, 1, 1, -1).permute(0, 3, 1, 2), len(matrix)).view(-1, len(matrix))


def _filter_rows(rows: Tensor, kernel: Kernel, length: int, new_length: int) -> Tensor:
    """Filter each matrix of `length` consecutive `rows`, and return the transpose of the stacked results."""
    indices, weights = (x.get_on_device(rows, kernel, length, new_length) for x in (_get_indices, _get_weights))
    if len(rows) > length:
        starts = torch.arange(0, len(rows), length, device=rows.device)[:, None, None]
        indices, weights = (indices + starts).flatten(0, 1), weights.expand(len(starts), -1, -1).flatten(0, 1)
    offsets = torch.arange(0, indices.numel(), indices.shape[1], device=rows.device)
    filtered = F.embedding_bag(indices.flatten(), rows, offsets, mode="sum", per_sample_weights=weights.flatten())
    return _transpose_matrix(filtered)


def apply_kernel(x: Tensor, kernel: Kernel, size: tuple[int, int]) -> Tensor:
    """Filter both axes of `x`, and sample the result at `size`. Near a border, the weights are renormalized."""
    count, channel_count, height, width = x.shape
    group_size = channel_count if x.stride(1) == 1 else 1  # interleaved channels are filtered without a copy
    rows = (x.permute(0, 2, 3, 1) if group_size > 1 else x).reshape(-1, width * group_size)
    columns = _filter_rows(rows, kernel, height, size[0]).view(width, -1)
    filtered = _filter_rows(columns, kernel, width, size[1])
    if group_size > 1:
        return filtered.view(channel_count, count, *size).transpose(0, 1).contiguous()
    return filtered.view(count, channel_count, *size)
