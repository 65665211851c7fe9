"""Compares generated table rows with real ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from .distances import compute_sliced_wasserstein

_MAX_COMPARED_ROW_COUNT, _MIN_ROW_COUNT = 1000, 4


class RowComparison(NamedTuple):
    """The distance from samples to the data, that between two parts of the data, and `compute_neighbor_ratio`."""

    sliced_wasserstein: float
    sliced_wasserstein_floor: float
    nearest_neighbor_ratio: float


def compute_neighbor_ratio(samples: Tensor, data: Tensor) -> float:
    """Divide the mean distance from a sample to its nearest row of `data` by that from a row to its nearest other row.

    The result is about 1 for new rows of the data's distribution, and 0 for copies. Columns are standardised, and
    duplicates in `data` count once.
    """
    data = data.unique(dim=0)
    center, scale = data.mean(dim=0), data.std(dim=0, correction=0).clamp(min=1e-300)
    samples, data = (samples[:_MAX_COMPARED_ROW_COUNT] - center) / scale, (data - center) / scale
    rows = data[:: len(data) // _MAX_COMPARED_ROW_COUNT + 1]
    sample_distances = torch.cat([torch.cdist(batch, data).amin(dim=1) for batch in samples.split(16)])
    row_distances = torch.cat([torch.cdist(x, data).topk(2, largest=False).values[:, 1] for x in rows.split(16)])
    return float(sample_distances.mean() / row_distances.mean())


def compare_rows(samples: Tensor, data: Tensor, generator: torch.Generator) -> RowComparison | None:
    """Compare `samples` with the training rows `data`, or return `None` if too few of those are distinct."""
    if len(data.unique(dim=0)) < _MIN_ROW_COUNT:
        return None
    size = min(_MAX_COMPARED_ROW_COUNT, len(samples), len(data) // 2)
    reference, control = data[torch.randperm(len(data), generator=generator)[: 2 * size]].chunk(2)
    distance, floor = (compute_sliced_wasserstein(x, reference, generator) for x in (samples[:size], control))
    is_varying = data.amax(dim=0) > data.amin(dim=0)
    return RowComparison(distance, floor, compute_neighbor_ratio(samples[:, is_varying], data[:, is_varying]))
