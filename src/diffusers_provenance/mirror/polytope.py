"""Polytopes `low <= A^T x <= high`, with any number of inequalities and equalities."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ..core import ProvenanceError
from .base import Constraint, Settings
from .bounds import Bounds, parse_bounds, parse_units, serialize_bounds
from .entropic import EntropicPolytope
from .inequalities import build_system, measure_widths
from .slabs import SlabPolytope

Matrix = Tensor | Sequence[Sequence[float]]


class Polytope(Constraint):
    """The set `low <= A^T x <= high`. It may be unbounded, and `low == high` is an equality.

    The `"slabs"` map has a closed form, and needs independent columns of `A` with finite, distinct bounds. The
    `"entropic"` map fits every polytope, and is inverted by Newton's method on the CPU. Each independent equality
    removes one dimension from its dual space.

    Args:
        directions: `A`, of shape `(coordinates, m)`: one column for each inequality.
        low: The lower bound of all `m` coefficients, or one bound for each. `-inf` or `None` is no bound.
        high: The upper bound of all `m` coefficients, or one bound for each. `inf` or `None` is no bound.
        scale: For the slab map, the scale of the dual space in the constrained directions.
        mirror_map: By default, `"slabs"` if it fits.
        units: For the entropic map, the typical size of each coordinate. By default, the set's extent, or else 1.
        center: For the entropic map, the interior point whose dual is zero. By default, the deepest one.
        names: The name of each inequality in error messages.

    Raises:
        ProvenanceError: If the set is empty or has no interior, or the arguments do not fit each other.

    Example:
        ```python
        import torch
        from diffusers_provenance.mirror import Polytope

        band = Polytope([[1.0], [1.0]], low=0, high=1)  # 0 <= x_1 + x_2 <= 1
        assert band.contains(band.to_primal(torch.randn(8, 2))).all()

        rows = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, -2], [1, 1, 1]]  # x_2 <= 2 x_3, and a sum of 1
        recipe = Polytope(torch.tensor(rows).T, low=[0.3, 0, 0, None, 1], high=[0.6, None, None, 0, 1])
        assert recipe.contains(recipe.to_primal(torch.randn(8, 2))).all()
        ```
    """

    def __init__(
        self,
        directions: Matrix,
        low: Bounds = -1.0,
        high: Bounds = 1.0,
        scale: float = 1.0,
        *,
        mirror_map: Literal["slabs", "entropic"] | None = None,
        units: Bounds = None,
        center: Sequence[float] | Tensor | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        self.directions = a = torch.as_tensor(directions, dtype=torch.float64)
        if a.ndim != 2 or not a.numel() or not a.isfinite().all():
            raise ProvenanceError(f"directions must be a finite matrix; the one of shape {tuple(a.shape)} is not")
        self.low, self.high, (size, count) = parse_bounds(low, -math.inf), parse_bounds(high, math.inf), a.shape
        if {self.low.shape, self.high.shape} - {(), (count,)}:
            raise ProvenanceError(f"low and high need one bound for each of the {count} columns of directions")
        widths, self._names = self.high - self.low, names
        fits_slabs = ((widths > 0) & widths.isfinite()).all() and torch.linalg.matrix_rank(a) == count
        self._map: SlabPolytope | EntropicPolytope
        if fits_slabs and mirror_map in (None, "slabs"):
            self._map = SlabPolytope(a, self.low, self.high, scale)
            return
        if mirror_map not in (None, "entropic") or scale != 1:
            rule = "independent directions with finite, distinct bounds"
            raise ProvenanceError(f"mirror_map={mirror_map!r} with scale={scale} is invalid: slabs need {rule}")
        if names is not None and len(names) != count:
            raise ProvenanceError(f"got {len(names)} names for {count} inequalities")
        row_names = names or [f"inequality {index}" for index in range(count)]
        system = build_system(a.T, self.low.expand(count), self.high.expand(count), row_names)
        sizes = measure_widths(system) if units is None else parse_units(units)
        point = None if center is None else torch.as_tensor(center, dtype=torch.float64)
        if sizes.shape not in ((), (size,)) or (point is not None and point.shape != (size,)):
            raise ProvenanceError(f"units and center need one value for each of the {size} coordinates")
        self._map = EntropicPolytope(system, sizes.expand(size), point)
        if point is not None and not self.contains(point[None], -1e-12):
            raise ProvenanceError(f"center must be an interior point, got {point.tolist()}")

    def settings(self) -> Settings:
        """Return the arguments for `from_settings`."""
        bounds = {"low": serialize_bounds(self.low), "high": serialize_bounds(self.high)}
        names = {"names": list(self._names)} if self._names else {}
        return {"kind": "polytope", "directions": self.directions.tolist()} | bounds | self._map.settings() | names

    def dual_size(self, size: int) -> int:
        """Return the number of dual coordinates for points with `size` coordinates."""
        return self._map.dual_size(size)

    def coefficients(self, x: Tensor) -> Tensor:
        """Return `A^T x` for rows `x` of shape `(batch, coordinates)`."""
        return self._prepare_rows(x).to(x) @ self.directions.to(x)

    def split_blocks(self, size: int) -> list[tuple[Constraint, int]]:
        """Return the implementation of the mirror map, as a single block."""
        self._prepare_rows(torch.empty(0, size))
        return [(self._map, size)]

    def _prepare_rows(self, rows: Tensor, *, is_dual: bool = False) -> Tensor:
        """Check the size of `rows`, and move them to the device on which the map computes."""
        size = self.dual_size(len(self.directions)) if is_dual else len(self.directions)
        if rows.shape[1] != size:
            kind = "dual coordinates" if is_dual else "coordinates"
            raise ProvenanceError(f"the polytope has {size} {kind}, and the points {rows.shape[1]}")
        return rows.cpu() if isinstance(self._map, EntropicPolytope) else rows

    def _excess(self, x: Tensor) -> Tensor:
        return self._map._excess(self._prepare_rows(x)).to(x)

    def _to_dual(self, x: Tensor) -> Tensor:
        return self._map._to_dual(self._prepare_rows(x)).to(x)

    def _to_primal(self, y: Tensor, eps: float, tiny: float) -> Tensor:
        return self._map._to_primal(self._prepare_rows(y, is_dual=True), eps, tiny).to(y)

    def _log_det(self, y: Tensor) -> Tensor:
        return self._map._log_det(self._prepare_rows(y, is_dual=True)).to(y)

    def _interior(self, x: Tensor, margin: Tensor) -> Tensor:
        return self._map._interior(rows := self._prepare_rows(x), margin.to(rows)).to(x)

    def _snapped(self, x: Tensor, margin: float) -> Tensor:
        return self._map._snapped(self._prepare_rows(x), margin).to(x)
