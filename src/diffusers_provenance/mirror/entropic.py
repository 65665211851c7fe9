"""The mirror map of any polytope: the gradient of an entropy of its slacks."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..core import format_items
from .base import BOUNDARY_TOLERANCE, Constraint, Settings
from .equalities import Elimination
from .inequalities import LinearSystem, find_center, remove_implied_inequalities
from .newton import Potential
from .slices import estimate_rounding_errors

_MAX_DUAL = 1e9
_EQUALITY_TOLERANCE = 1e-6  # relative to the sum of the absolute terms
_FILL_MARGIN = 1e-9
_MAX_CHUNK_ELEMENT_COUNT = 1 << 21


class EntropicPolytope(Constraint):
    """The implementation of a `Polytope` with `mirror_map="entropic"`.

    The potential is a function of `x / units`. The dual point is its gradient minus that at `center`, with one
    coordinate for each coordinate of `x` that the equalities leave free.

    Args:
        system: The inequalities and equalities.
        units: The typical size of each coordinate.
        center: An interior point, or `None` to find one.
    """

    def __init__(self, system: LinearSystem, units: Tensor, center: Tensor | None) -> None:
        self.system, self.units = remove_implied_inequalities(system, units), units
        self._scaled = scaled = self.system.rescale(units)
        self._elimination = self._eliminate(torch.ones(1, len(units), dtype=torch.bool))
        if center is None:
            center = units * self._elimination.solve_pivots(find_center(scaled)[None])[0]
        self.center, self._free_indices = center, self._elimination.is_free[0].nonzero()[:, 0]
        normals = torch.cat([scaled.normals, scaled.equality_normals])
        projector = torch.eye(len(units)).double() - torch.linalg.pinv(normals, rtol=1e-10) @ normals
        self._potential = Potential(scaled.normals, scaled.offsets, projector)
        self._center_gradient = self._potential.compute_gradient((center / units)[None])
        # The bounds that the inequalities of a single coordinate set.
        weights = self.system.normals * (self.system.normals.count_nonzero(dim=1) == 1)[:, None]
        limits, pad = self.system.offsets[:, None] / weights + 0.0, torch.nn.functional.pad  # + 0.0: no negative zero
        self._low = pad(limits.where(weights < 0, -math.inf), (0, 0, 0, 1), value=-math.inf).amax(dim=0)
        self._high = pad(limits.where(weights > 0, math.inf), (0, 0, 0, 1), value=math.inf).amin(dim=0)

    def settings(self) -> Settings:
        """Return the arguments of `Polytope` that fix this map."""
        return {"mirror_map": "entropic", "units": self.units.tolist(), "center": self.center.tolist()}

    def dual_size(self, size: int) -> int:
        """Return the number of coordinates that the equalities leave free."""
        return len(self._free_indices)

    def _eliminate(self, is_missing: Tensor) -> Elimination:
        return Elimination.from_equalities(self._scaled.stack_equalities(), is_missing)

    def _split_rows(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Split tensors of rows into chunks, to bound the memory of the Hessians."""
        row_count = _MAX_CHUNK_ELEMENT_COUNT // (len(self.units) * (len(self.units) + len(self.system.normals))) + 1
        return zip(*(tensor.split(row_count) for tensor in tensors), strict=True)

    def _compute_violations(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's `normals x - offsets` and `|equality_normals x - equality_offsets|`."""
        normals, offsets, equality_normals, equality_offsets, _ = self.system
        return x @ normals.T - offsets, (x @ equality_normals.T - equality_offsets).abs()

    def _excess(self, x: Tensor) -> Tensor:
        (violations, errors), system = self._compute_violations(x), self.system
        errors = errors / (x.abs() @ system.equality_normals.abs().T).clamp(min=1e-300)
        terms = [
            violations / (system.normals.abs() @ self.units),
            errors.masked_fill(errors <= _EQUALITY_TOLERANCE, -1),
        ]
        return torch.cat([*terms, 0 * x - 1], dim=1).amax(dim=1)  # the last term rejects infinite coordinates

    def _find_rounded_violations(self, x: Tensor, error: Tensor) -> Tensor:
        """Return the mask of the inequalities and then the equalities that rounding by `error` cannot explain."""
        masks, system = [], self.system
        # Rounding to the nearest value changes an inequality by less than `error` for each term.
        groups = (system.normals, 0.999), (system.equality_normals, 1.001)
        for violations, (normals, factor) in zip(self._compute_violations(x), groups, strict=True):
            magnitudes = x.abs() @ normals.abs().T
            tolerances = (error * normals.abs().sum(dim=1)).minimum(5e-3 * normals.count_nonzero(dim=1) * magnitudes)
            floors = BOUNDARY_TOLERANCE * magnitudes.maximum(normals.abs() @ self.units)
            masks.append(~(violations <= (factor * tolerances).maximum(floors)))
        return torch.cat(masks, dim=1)

    def _contains_rounded(self, x: Tensor, error: Tensor) -> Tensor:
        return ~self._find_rounded_violations(x, error).any(dim=1)

    def _describe_violation(self, x: Tensor) -> str:
        filled = self._fill(x, x.new_zeros(1, self.dual_size(x.shape[1]))) if x.isnan().any() else x
        indices = self._find_rounded_violations(filled, estimate_rounding_errors(x))[0].nonzero()[:, 0].tolist()
        return f"the polytope: the first of these rows violates {format_items([self.system.names[i] for i in indices])}"

    def _to_dual(self, x: Tensor) -> Tensor:
        gradient = self._potential.compute_gradient(x / self.units) - self._center_gradient
        return self._elimination.reduce_gradient(gradient)[:, self._free_indices]

    def _to_gradient(self, y: Tensor) -> Tensor:
        y = y * (_MAX_DUAL / y.abs().amax(dim=1, keepdim=True).clamp(min=_MAX_DUAL))
        return self._center_gradient + y.new_zeros(len(y), len(self.units)).index_copy(1, self._free_indices, y)

    def _to_primal(self, y: Tensor, eps: float, tiny: float) -> Tensor:
        basis, start = self._elimination.compute_basis()[:, :, self._free_indices], self.center / self.units
        chunks = self._split_rows(self._to_gradient(y))
        x = self.units * torch.cat([self._potential.solve_gradient(g, start.expand_as(g), basis) for (g,) in chunks])
        x = x.where(x.isfinite().all(dim=1, keepdim=True), self.center)
        # Whether or not Newton's method has converged, each slack then exceeds the rounding error of its terms.
        weights = eps * (3 + len(self.units) ** 0.5) * self.system.normals.abs().T
        return self._move_to_center(x, self.center.abs() @ weights + tiny, (x - self.center).abs() @ weights)

    def _move_to_center(self, x: Tensor, minimum: Tensor, growth: Tensor | float = 0.0) -> Tensor:
        """Return `center + t (x - center)` for the largest `t <= 1` whose slacks are `minimum + t growth` or more."""
        available = -self._compute_violations(self.center[None])[0] - minimum
        required = (x - self.center) @ self.system.normals.T + growth
        fractions = (available / required.clamp(min=1e-300)).where(required > 0, 1).clamp(0, 1)
        fraction = torch.nn.functional.pad(fractions, (0, 1), value=1).amin(dim=1, keepdim=True)
        return x.where(fraction == 1, self.center + fraction * (x - self.center))

    def _log_det(self, y: Tensor) -> Tensor:
        x = self._to_primal(y, 1e-14, 1e-300)
        return self._slice_log_det(x, torch.ones_like(x, dtype=torch.bool))

    def _slice_log_det(self, x: Tensor, is_missing: Tensor) -> Tensor:
        log_dets = []
        for points, mask in self._split_rows(x / self.units, is_missing):
            elimination, slacks = self._eliminate(mask), self._potential.compute_slacks(points).clamp(min=1e-14)
            hessian = self._potential.compute_hessian(-1 / torch.expm1(-slacks), elimination.compute_basis())
            log_dets.append((elimination.is_free * self.units.log()).sum(dim=1) - hessian.slogdet().logabsdet)
        return torch.cat(log_dets)

    def _restore_equalities(self, x: Tensor) -> Tensor:
        """Correct each coordinate in proportion to its distance from its bounds, so that zeros remain zeros."""
        if not len(normals := self._scaled.equality_normals):
            return x
        distances = (torch.minimum(x - self._low, self._high - x) / self.units).clamp(1e-30, 1)
        residuals = self._scaled.equality_offsets - (x / self.units) @ normals.T
        weighted = normals * distances[:, None]
        correction = residuals[:, None] @ torch.linalg.pinv(weighted @ normals.T, hermitian=True) @ weighted
        return x + self.units * correction[:, 0]

    def _interior(self, x: Tensor, margin: Tensor) -> Tensor:
        low, high = self._low + margin * self.units, self._high - margin * self.units
        x = self._restore_equalities(x.clamp(low.minimum(self.center), high.maximum(self.center)))
        return self._move_to_center(x, margin * (self.system.normals.abs() @ self.units))

    def _round_to_bounds(self, x: Tensor, margin: float) -> Tensor:
        x = x.where(x > self._low + margin * self.units, self._low)
        return x.where(x < self._high - margin * self.units, self._high)

    def _snapped(self, x: Tensor, margin: float) -> Tensor:
        rounded = self._round_to_bounds(x, margin)
        snapped = self._restore_equalities(rounded).where(rounded == x, rounded)
        is_changed = (rounded != x).any(dim=1) & (self._excess(snapped) <= 0)
        return snapped.where(is_changed[:, None], x)

    def _get_equalities(self, size: int) -> Tensor:
        return self._scaled.stack_equalities()

    def _fill(self, x: Tensor, y: Tensor) -> Tensor:
        filled = self._solve_slices(x, y)
        if (is_outside := ~(self._excess(filled) <= 0)).any():  # the slice is empty, or `y` is too large to converge
            filled[is_outside] = self._solve_slices(x[is_outside], torch.zeros_like(y[is_outside]))
        return filled

    def _solve_slices(self, x: Tensor, y: Tensor) -> Tensor:
        potential, solutions = self._potential._replace(offsets=self._potential.offsets - _FILL_MARGIN), []
        for points, gradient in self._split_rows(x, self._to_gradient(y)):
            elimination = self._eliminate(points.isnan())
            start = elimination.solve_pivots(points.where(~points.isnan(), self.center) / self.units)
            solutions.append(potential.solve_gradient(gradient, start, elimination.compute_basis()))
        return x.where(~x.isnan(), self._round_to_bounds(self.units * torch.cat(solutions), _FILL_MARGIN / 2))
