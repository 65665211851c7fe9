"""Distances between two sets of vectors."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_sliced_wasserstein(x: Tensor, y: Tensor, generator: torch.Generator, direction_count: int = 50) -> float:
    """Return the sliced 2-Wasserstein distance between two sets of the same shape `(points, dimensions)`."""
    directions = F.normalize(torch.randn(x.shape[1], direction_count, generator=generator, dtype=torch.float64), dim=0)
    x_quantiles, y_quantiles = ((points.double() @ directions).sort(dim=0).values for points in (x, y))
    return float((x_quantiles - y_quantiles).square().mean().sqrt())
