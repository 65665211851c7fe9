"""Maps of where an image carries a codeword, and the statistics of their rectangles.

A *presence map* has the shape `(batch, 2, rows, columns)`: each cell's correlation with the codeword, and the variance
that this correlation has without the watermark. Its statistics are estimates, and no part of the hypothesis test.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant

CELL_COUNT, _MIN_BOX_LENGTH = 24, 3  # along each axis
# A box is reported in place of the image if its z-score is this many times as high, and its square this much higher.
_MIN_BOX_GAIN, _MIN_BOX_MARGIN = 1.25, 20.0
_MIN_VARIANCE_FRACTION = 1e-3


def pool_products(products: Tensor, oversampling: float) -> Tensor:
    """Return the presence map of the terms `(batch, height, width)` of a correlation.

    `oversampling` is the number of terms for each independent value.
    """
    moments = torch.stack([products, oversampling * products.square()], dim=1)
    return F.adaptive_avg_pool2d(moments, CELL_COUNT) * (products.shape[1] * products.shape[2] / CELL_COUNT**2)


@cache_constant()
def _get_intervals() -> Tensor:
    """Return the start and the end of each side that a box can have, as fractions of the image's."""
    return torch.triu_indices(CELL_COUNT + 1, CELL_COUNT + 1, _MIN_BOX_LENGTH) / CELL_COUNT


def _select_cells(starts: Tensor, ends: Tensor) -> Tensor:
    """Return 1 for the cells, on a new last axis, that lie entirely within each interval."""
    indices, tolerance = torch.arange(CELL_COUNT, device=starts.device), 0.01
    is_after_start = indices >= CELL_COUNT * starts[..., None] - tolerance
    return (is_after_start & (indices + 1 <= CELL_COUNT * ends[..., None] + tolerance)).to(starts.dtype)


def _sum_boxes(presence: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums of every box, as `(batch, 2, boxes)`, and those of the entire map, as `(batch, 2, 1)`."""
    cells = _select_cells(*_get_intervals.get_on_device(presence))
    return (cells @ presence @ cells.T).flatten(2), presence.flatten(2).sum(dim=2, keepdim=True)


def _compute_z(moments: Tensor, total_variances: Tensor) -> Tensor:
    return moments[:, 0] * moments[:, 1].maximum(_MIN_VARIANCE_FRACTION * total_variances + 1e-30).rsqrt()


def find_boxes(presence: Tensor) -> Tensor:
    """Return each item's rectangle with the highest z-score, as fractions `(left, top, right, bottom)` of its size."""
    sums, totals = _sum_boxes(presence)
    z, indices = _compute_z(sums, totals[:, 1]).max(dim=1, keepdim=True)
    full_z = _compute_z(totals, totals[:, 1])
    intervals = _get_intervals.get_on_device(presence)
    sides = intervals.T[torch.cat([indices.remainder(intervals.shape[1]), indices // intervals.shape[1]], dim=1)]
    is_distinct = z > (_MIN_BOX_GAIN * full_z).maximum((full_z.square() + _MIN_BOX_MARGIN).sqrt())
    return sides.mT.flatten(1).where(is_distinct, torch.arange(4, device=z.device) // 2)


def measure_unevenness(presence: Tensor) -> Tensor:
    """Return for each item the largest z-score of the difference between a box and the rest of the image."""
    sums, totals = _sum_boxes(presence)
    fractions = sums[:, 1] / (totals[:, 1] + 1e-30)
    moments = torch.stack([sums[:, 0] - fractions * totals[:, 0], sums[:, 1] * (1 - fractions)], dim=1)
    return _compute_z(moments, 10 * totals[:, 1]).abs().amax(dim=1)  # a higher floor, for nearly complete boxes


def score_boxes(presence: Tensor, boxes: Tensor) -> Tensor:
    """Return the z-score inside one box of each item. `boxes` are as those of `find_boxes`."""
    columns, rows = _select_cells(boxes[:, :2], boxes[:, 2:]).unbind(1)
    sums = (presence * (rows[:, None, :, None] * columns[:, None, None])).sum(dim=(2, 3))
    return _compute_z(sums, presence[:, 1].sum(dim=(1, 2)))
