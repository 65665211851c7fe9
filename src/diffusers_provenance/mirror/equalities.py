"""Gauss-Jordan elimination of linear equalities, for a batch of rows that each have their own unknown coordinates."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

_MIN_PIVOT = 1e-9


class Elimination(NamedTuple):
    """The equalities `E x = e`, each solved for one unknown coordinate of a row: its pivot.

    The pivots are the last independent unknowns. A coordinate that is free in a row is therefore free when all
    coordinates are unknown, and has a dual coordinate.

    Attributes:
        equations: The reduced `[E, e]`, `(batch, equalities, coordinates + 1)`.
        pivots: One-hot, `(batch, equalities, coordinates)`. It is zero for an equality without an unknown.
        is_free: Whether a coordinate is unknown and no pivot, `(batch, coordinates)`.
    """

    equations: Tensor
    pivots: Tensor
    is_free: Tensor

    @classmethod
    def from_equalities(cls, equalities: Tensor, is_unknown: Tensor) -> Self:
        """Reduce `equalities`, the matrix `[E, e]` with weights of order 1, for each row of `is_unknown`."""
        equations = equalities.repeat(len(is_unknown), 1, 1)
        pivots, is_free = torch.zeros_like(equations[:, :, :-1]), is_unknown
        ranks = torch.arange(1, is_unknown.shape[1] + 1, device=is_unknown.device)
        for index in range(len(equalities)):
            equation = equations[:, index]
            candidates = ranks * (is_free & (equation[:, :-1].abs() > _MIN_PIVOT))
            is_pivot = candidates == candidates.amax(dim=1, keepdim=True).clamp(min=1)
            weights = (equations[:, :, :-1] * is_pivot[:, None]).sum(dim=2, keepdim=True)
            equation = equation / weights[:, index].where(is_pivot.any(dim=1, keepdim=True), 1)
            equations = equations - weights * equation[:, None]
            equations[:, index], pivots[:, index], is_free = equation, is_pivot, is_free & ~is_pivot
        return cls(equations, pivots, is_free)

    def solve_pivots(self, x: Tensor) -> Tensor:
        """Return `x` with the pivots that satisfy the equalities."""
        residuals = self.equations[:, :, -1:] - self.equations[:, :, :-1] @ x[:, :, None]
        return x + (self.pivots * residuals).sum(dim=1)

    def compute_basis(self) -> Tensor:
        """Return `(batch, coordinates, coordinates)`, whose column `j` is `dx/dx_j`, or zero unless `j` is free."""
        identity = torch.eye(self.is_free.shape[1]).to(self.equations)
        return (identity - self.pivots.mT @ self.equations[:, :, :-1]) * self.is_free[:, None]

    def reduce_gradient(self, gradient: Tensor) -> Tensor:
        """Return `basis^T gradient`: the total derivatives with respect to the free coordinates."""
        return (gradient - (self.equations[:, :, :-1] * (self.pivots @ gradient[:, :, None])).sum(1)) * self.is_free
