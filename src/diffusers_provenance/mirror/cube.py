"""The axis-aligned box, whose coordinates may be bounded on both sides, on one, or on neither."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import ProvenanceError
from .base import Constraint, Settings
from .bounds import Bounds, apply_softplus, invert_softplus, parse_bounds, parse_units, serialize_bounds


class Cube(Constraint):
    """The set `low <= x <= high`. Each coordinate is mapped separately.

    ```text
    two bounds:   x = low + (high - low) sigmoid(2 y)
    lower bound:  x = low + units softplus(y)
    upper bound:  x = high - units softplus(-y)
    no bound:     x = units y
    ```

    Args:
        low: The lower bound of all coordinates, or one bound for each. `-inf` or `None` is no bound.
        high: The upper bound of all coordinates, or one bound for each. `inf` or `None` is no bound.
        units: The typical size of the coordinates that lack a bound, or one size for each coordinate. The map of a
            half-line is logarithmic within this distance of its bound, and linear beyond it.

    Raises:
        ProvenanceError: If `low >= high`, a unit is not positive, or the arguments' lengths differ.

    Example:
        ```python
        import torch
        from diffusers_provenance.mirror import Cube

        cube = Cube(low=[0, -40], high=[14, 60])
        assert cube.to_primal(torch.zeros(1, 2)).tolist() == [[7, 10]]
        assert (Cube(0, float("inf")).to_primal(100 * torch.randn(8, 3)) > 0).all()
        ```
    """

    def __init__(self, low: Bounds = 0.0, high: Bounds = 1.0, units: Bounds = 1.0) -> None:
        self.low, self.high, self.units = parse_bounds(low, -math.inf), parse_bounds(high, math.inf), parse_units(units)
        if len({values.shape for values in (self.low, self.high, self.units) if values.ndim}) > 1:
            raise ProvenanceError(f"low, high and units must have the same length, got {low}, {high} and {units}")
        if not (self.low < self.high).all():
            raise ProvenanceError(f"each lower bound must be below its upper bound, got {low} and {high}")
        self.is_bounded = bool((self.high - self.low).isfinite().all())

    def settings(self) -> Settings:
        """Return the arguments for `from_settings`."""
        settings = {"kind": "cube", "low": serialize_bounds(self.low), "high": serialize_bounds(self.high)}
        return settings if self.is_bounded else settings | {"units": self.units.tolist()}

    def split_blocks(self, size: int) -> list[tuple[Constraint, int]]:
        """Return one interval for each of `size` coordinates."""
        self._get_bounds(torch.empty(0, size))
        intervals = zip(*(values.expand(size) for values in (self.low, self.high, self.units)), strict=True)
        return [(Cube(*interval), 1) for interval in intervals]

    def _get_bounds(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the bounds, and each coordinate's size: the distance between them, or else its unit."""
        if any(values.ndim and values.shape[-1] != x.shape[1] for values in (self.low, self.high, self.units)):
            raise ProvenanceError(f"the bounds do not fit points with {x.shape[1]} coordinates")
        width = self.high - self.low
        return self.low.to(x), self.high.to(x), width.where(width.isfinite(), self.units).to(x)

    def _select_by_bounds(self, both: Tensor, lower: Tensor, upper: Tensor, neither: Tensor) -> Tensor:
        has_low, has_high = self.low.to(both).isfinite(), self.high.to(both).isfinite()
        return torch.where(has_low, both.where(has_high, lower), upper.where(has_high, neither))

    def _excess(self, x: Tensor) -> Tensor:
        low, high, size = self._get_bounds(x)
        return (torch.maximum(low - x, x - high) / size).amax(dim=1)

    def _describe_violation(self, x: Tensor) -> str:
        return f"the range from {self.low.tolist()} to {self.high.tolist()}"

    def _to_dual(self, x: Tensor) -> Tensor:
        low, high, size = self._get_bounds(x)
        above, below = x - low.nan_to_num(neginf=0), high.nan_to_num(posinf=0) - x
        y = (above.clamp(min=1e-300).log() - below.clamp(min=1e-300).log()) / 2  # atanh
        if self.is_bounded:
            return y
        return self._select_by_bounds(y, invert_softplus(above / size), -invert_softplus(below / size), x / size)

    def _to_primal(self, y: Tensor, eps: float, tiny: float) -> Tensor:
        low, high, size = self._get_bounds(y)
        start, end = low.nan_to_num(neginf=0), high.nan_to_num(posinf=0)
        x = torch.lerp(start.expand_as(y), end.expand_as(y), torch.sigmoid(2 * y))
        if not self.is_bounded:
            x = self._select_by_bounds(x, start + size * apply_softplus(y), end - size * apply_softplus(-y), size * y)
        return x.clamp(low + eps * start.abs() + tiny, high - eps * end.abs() - tiny).clamp(-1 / tiny, 1 / tiny)

    def _log_det(self, y: Tensor) -> Tensor:
        terms = math.log(2) + F.logsigmoid(2 * y) + F.logsigmoid(-2 * y)
        if not self.is_bounded:
            terms = self._select_by_bounds(terms, F.logsigmoid(y), F.logsigmoid(-y), torch.zeros_like(y))
        return (terms + self._get_bounds(y)[2].log()).sum(dim=1)

    def _interior(self, x: Tensor, margin: Tensor) -> Tensor:
        low, high, size = self._get_bounds(x)
        return x.clamp(low + margin * size, high - margin * size)

    def _round_to_bounds(self, x: Tensor, margin: float) -> Tensor:
        low, high, size = self._get_bounds(x)
        return x.where(x > low + margin * size, low).where(x < high - margin * size, high)
