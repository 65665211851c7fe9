"""The mirror map of table rows that have missing cells, rounded cells, or cells on the boundary."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Constraint
from .equalities import Elimination

_MAX_DIGIT_COUNT = 7
_MEAN_JITTER_DEPTH = 1 / 6  # as a fraction of the margin: the geometric mean of the depths that training samples


def estimate_rounding_errors(x: Tensor) -> Tensor:
    """Return half a unit of each row's last decimal digit, `(rows, 1)`. NaN and float32's own error are ignored."""
    errors = x.new_full((len(x), 1), 0.5 * 10.0**-_MAX_DIGIT_COUNT)
    for digit_count in reversed(range(_MAX_DIGIT_COUNT)):
        is_rounded = torch.isclose(x, x.round(decimals=digit_count), rtol=1.2e-7, atol=0, equal_nan=True)
        errors[is_rounded.all(dim=1)] = 0.5 * 10.0**-digit_count
    return errors


class Block(NamedTuple):
    """An independent factor of a constraint, its primal and dual coordinates, and its boundary margin."""

    constraint: Constraint
    columns: slice
    dual_columns: slice
    margin: float


class SliceMap:
    """Maps rows of float64 on the CPU, in which NaN is a missing cell.

    The observed cells of a row select a slice of the set. The constraint's potential, restricted to that slice, is the
    slice's mirror map. Its dual coordinates are those of the missing cells that no equality determines.

    Args:
        constraint: The set.
        size: The number of columns.
        margins: For all blocks or for each: the distance from a bound within which a generated cell moves onto it.
    """

    def __init__(self, constraint: Constraint, size: int, margins: float | Sequence[float] = 0.0) -> None:
        parts, start, self.dual_size = constraint.split_blocks(size), 0, 0
        margins = margins if isinstance(margins, Sequence) else [margins] * len(parts)
        self.blocks: list[Block] = []
        equalities = []
        for (part, count), margin in zip(parts, margins, strict=True):
            dual_start, self.dual_size = self.dual_size, self.dual_size + part.dual_size(count)
            self.blocks.append(Block(part, slice(start, start + count), slice(dual_start, self.dual_size), margin))
            equalities.append(part._get_equalities(count)[:, :-1])
            start += count
        self._equalities = torch.nn.functional.pad(torch.block_diag(*equalities), (0, 1))
        self._is_dual = Elimination.from_equalities(self._equalities, torch.ones(1, size, dtype=torch.bool)).is_free[0]

    def find_violations(self, x: Tensor) -> Tensor:
        """Return `(rows, blocks)`: whether no values of the missing cells put a row in the set, up to its rounding."""
        filled, violations = self.fill_cells(x, x.new_zeros(len(x), self.dual_size)), []
        for block in self.blocks:
            errors = estimate_rounding_errors(x[:, block.columns])
            violations.append(~block.constraint._contains_rounded(filled[:, block.columns], errors))
        return torch.stack(violations, dim=1)

    def move_inside(self, x: Tensor, depth: float | None = None) -> Tensor:
        """Move complete rows to at least `depth` inside the set: by default, to where training puts boundary rows."""
        depths = [_MEAN_JITTER_DEPTH * block.margin if depth is None else depth for block in self.blocks]
        return torch.cat(
            [b.constraint.interior(x[:, b.columns], d) for b, d in zip(self.blocks, depths, strict=True)], 1
        )

    def to_dual(self, x: Tensor) -> Tensor:
        """Return the dual points of complete rows inside the set."""
        return torch.cat([block.constraint._to_dual(x[:, block.columns]) for block in self.blocks], dim=1)

    def reduce_dual(self, y: Tensor, is_missing: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slice's dual points, which are linear in `y`, and the mask of their coordinates within `y`."""
        gradient, elimination = y.new_zeros(is_missing.shape), Elimination.from_equalities(self._equalities, is_missing)
        gradient[:, self._is_dual] = y
        return elimination.reduce_gradient(gradient)[:, self._is_dual], elimination.is_free[:, self._is_dual]

    def compute_log_det(self, x: Tensor, is_missing: Tensor) -> Tensor:
        """Return `log det(dx/dy)` of the slices through the complete rows `x`."""
        total = x.new_zeros(len(x))
        for block in self.blocks:
            mask = is_missing[:, block.columns]
            if (rows := mask.any(dim=1)).any():
                total[rows] += block.constraint._slice_log_det(x[rows, block.columns], mask[rows])
        return total

    def fill_cells(self, x: Tensor, y: Tensor) -> Tensor:
        """Replace each NaN by the slice's point that has the same `reduce_dual` as `y`. The result has `y`'s dtype."""
        x = x.to(y, copy=True)
        for block in self.blocks:
            cells, dual = x[:, block.columns], y[:, block.dual_columns]
            is_empty = cells.isnan().all(dim=1)
            if (is_partial := cells.isnan().any(dim=1) & ~is_empty).any():
                cells[is_partial] = _fill_partial_rows(block, cells[is_partial], dual[is_partial])
            if is_empty.any():
                cells[is_empty] = _fill_empty_rows(block, dual[is_empty])
        return x


def _fill_empty_rows(block: Block, y: Tensor) -> Tensor:
    x = block.constraint.to_primal(y)
    return _select_inside(block, block.constraint.snapped(x, block.margin), x) if block.margin else x


def _fill_partial_rows(block: Block, x: Tensor, y: Tensor) -> Tensor:
    filled = block.constraint._fill(x, y)
    if not block.margin:
        return filled
    # A cell that is rounded to its bound counts as observed, and the other missing cells make up for the change.
    rounded = block.constraint._round_to_bounds(filled, block.margin)
    is_rounded = x.isnan() & (rounded != filled)
    if (rows := is_rounded.any(dim=1)).any():
        snapped = block.constraint._fill(rounded.where(is_rounded, x)[rows], y[rows])
        filled[rows] = _select_inside(block, snapped, filled[rows])
    return filled


def _select_inside(block: Block, preferred: Tensor, fallback: Tensor) -> Tensor:
    return preferred.where(block.constraint.contains(preferred)[:, None], fallback)
