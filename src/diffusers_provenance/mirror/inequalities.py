"""Validates a system `low <= W x <= high` by linear programming, and brings it into a normal form."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from scipy.optimize import OptimizeResult, linprog

from ..core import ProvenanceError, format_items
from .equalities import Elimination

_MIN_INRADIUS = 1e-7  # in units; the linear programs have this tolerance


class LinearSystem(NamedTuple):
    """The set `normals x <= offsets`, `equality_normals x = equality_offsets`, with a name for each row."""

    normals: Tensor
    offsets: Tensor
    equality_normals: Tensor
    equality_offsets: Tensor
    names: list[str]  # of the inequalities, and then of the equalities

    def rescale(self, units: Tensor) -> LinearSystem:
        """Return the system for `x / units`, in which each row's absolute weights sum to 1."""
        tensors = []
        for normals, offsets in (self[:2], self[2:4]):
            norms = (normals * units).abs().sum(dim=1)
            tensors += [normals * units / norms[:, None], offsets / norms]
        return LinearSystem(tensors[0], tensors[1], tensors[2], tensors[3], self.names)

    def stack_equalities(self) -> Tensor:
        """Return the matrix `[equality_normals, equality_offsets]`."""
        return torch.cat([self.equality_normals, self.equality_offsets[:, None]], dim=1)


def _solve_program(costs: Tensor, *matrices: Tensor, bounds: object = (None, None)) -> OptimizeResult:
    """Minimise `costs . x`. `matrices` are the first four fields of a `LinearSystem`."""
    return linprog(costs.numpy(), *(matrix.numpy() for matrix in matrices), bounds=bounds)


def build_system(weights: Tensor, low: Tensor, high: Tensor, names: Sequence[str]) -> LinearSystem:
    """Split the rows of `low <= weights x <= high` into one-sided inequalities and equalities.

    Raises:
        ProvenanceError: If a row has no nonzero weight, or its bounds exclude every value.
    """
    for is_invalid, cause in (
        (~(low <= high) | (low == math.inf) | (high == -math.inf), "the polytope is empty: low exceeds high in"),
        (~weights.any(dim=1), "every weight is zero in"),
    ):
        if is_invalid.any():
            raise ProvenanceError(f"{cause} {format_items([names[i] for i in is_invalid.nonzero()[:, 0].tolist()])}")
    is_equality = low == high
    has_low, has_high = low.isfinite() & ~is_equality, high.isfinite() & ~is_equality
    indices = torch.cat([mask.nonzero()[:, 0] for mask in (has_low, has_high, is_equality)]).tolist()
    normals, offsets = torch.cat([-weights[has_low], weights[has_high]]), torch.cat([-low[has_low], high[has_high]])
    return LinearSystem(normals, offsets, weights[is_equality], low[is_equality], [names[i] for i in indices])


def measure_widths(system: LinearSystem) -> Tensor:
    """Return the extent of the set along each coordinate, or 1 where that is infinite or zero."""
    widths = []
    for axis in torch.eye(system.normals.shape[1], dtype=torch.float64):
        lowest, highest = (_solve_program(sign * axis, *system[:4]) for sign in (1, -1))
        width = -highest.fun - lowest.fun if lowest.success and highest.success else 0
        widths.append(width if width > 0 and width > 1e-12 * abs(lowest.fun) else 1.0)
    return torch.tensor(widths, dtype=torch.float64)


def remove_implied_inequalities(system: LinearSystem, units: Tensor) -> LinearSystem:
    """Drop each inequality that holds wherever the equalities do, such as `a + b <= 1` beside `a + b = 1`.

    Raises:
        ProvenanceError: If the equalities contradict each other, or determine every coordinate.
    """
    scaled, equality_names = system.rescale(units), system.names[len(system.normals) :]
    elimination = Elimination.from_equalities(scaled.stack_equalities(), torch.ones(1, len(units), dtype=torch.bool))
    point = elimination.solve_pivots(torch.zeros_like(units)[None])[0]
    if not torch.allclose(scaled.equality_normals @ point, scaled.equality_offsets, rtol=1e-9, atol=1e-9):
        raise ProvenanceError(f"the polytope is empty: {format_items(equality_names)} contradict each other")
    if not elimination.is_free.any():
        raise ProvenanceError(f"the polytope is degenerate: {format_items(equality_names)} leave a single point")
    is_constant = (scaled.normals @ elimination.compute_basis()[0]).abs().sum(dim=1) < 1e-12
    indices = torch.nonzero(~(is_constant & (scaled.normals @ point <= scaled.offsets + 1e-12)))[:, 0]
    names = [*(system.names[index] for index in indices.tolist()), *equality_names]
    return system._replace(normals=system.normals[indices], offsets=system.offsets[indices], names=names)


def find_center(system: LinearSystem) -> Tensor:
    """Return a point that maximises the smallest slack of a rescaled `system`, up to a slack of 1.

    Raises:
        ProvenanceError: If the set is empty or has no interior. It names the rows with a nonzero dual variable.
    """
    size, pad = system.normals.shape[1], torch.nn.functional.pad
    matrices = pad(system.normals, (0, 1), value=1), system.offsets, pad(system.equality_normals, (0, 1))
    bounds = [(None, None)] * size + [(None, 1)]
    result = _solve_program(pad(torch.zeros(size), (0, 1), value=-1), *matrices, system.equality_offsets, bounds=bounds)
    if not result.success:
        raise ProvenanceError(f"cannot find a point inside the polytope: {result.message}")
    if (inradius := result.x[-1]) > _MIN_INRADIUS:
        return torch.from_numpy(result.x[:-1])
    multipliers = np.concatenate([result.ineqlin.marginals, result.eqlin.marginals])
    names = format_items(list(dict.fromkeys(system.names[i] for i in np.flatnonzero(np.abs(multipliers) > 1e-9))))
    if inradius < -_MIN_INRADIUS:
        raise ProvenanceError(f"the polytope is empty: {names} contradict each other")
    raise ProvenanceError(f"the polytope is degenerate: {names} leave it no interior; write an equality instead")
