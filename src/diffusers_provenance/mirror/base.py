"""The base class of constraints, which validates points and manages floating-point precision."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ..core import ProvenanceError, format_items

_MAX_DUAL = 1e100  # every map saturates far below it, and its square is finite
BOUNDARY_TOLERANCE = 1e-6  # a point outside by this fraction of the set's size counts as on the boundary

Settings = dict[str, Any]


def _flatten_points(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return `points` in at least float32, and as rows of float64."""
    points = torch.as_tensor(points)
    if points.ndim < 2:
        raise ProvenanceError(f"points are batched on the first axis, so they need two or more axes; got {points.ndim}")
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    return points, points.flatten(1).to("cpu" if points.is_mps else points.device, torch.float64)


def _restore_layout(rows: Tensor, points: Tensor) -> Tensor:
    return (rows.view(points.shape) if rows.shape[1] == points.shape[1:].numel() else rows).to(points)


class Constraint(ABC):
    """A convex set with a mirror map `y = grad phi(x)`, a bijection from its interior to an unconstrained dual space.

    A diffusion model that is trained on `to_dual(x)` generates only points of the set, once `to_primal` is applied.

    Points are batched on the first axis, and the other axes are flattened into coordinates. Half precision is too
    coarse to stay inside a set, so such inputs give float32 results. The underscore-prefixed methods that a subclass
    implements receive `(batch, coordinates)` tensors of float64, which autocast does not convert.

    Example:
        ```python
        import torch
        from diffusers_provenance.mirror import Ball

        constraint, x = Ball(), torch.tensor([[0.3, -0.4]])
        y = constraint.to_dual(x)
        assert torch.allclose(constraint.to_primal(y), x)
        log_density = torch.distributions.Normal(0.0, 1.0).log_prob(y).sum(dim=1) - constraint.log_det(y)
        ```
    """

    def to_dual(self, x: Tensor) -> Tensor:
        """Map points of the set to the dual space.

        Args:
            x: Points of shape `(batch, ...)`.

        Returns:
            The dual points, which are finite for boundary points too. They have the shape of `x`, or
            `(batch, dual_size(coordinates))` if the dual space has fewer dimensions.

        Raises:
            ProvenanceError: If a point lies outside the set, or the shape of `x` does not fit it.
        """
        x, rows = _flatten_points(x)
        if outside := torch.nonzero(~(self._excess(rows) <= BOUNDARY_TOLERANCE)).flatten().tolist():
            raise ProvenanceError(f"points {format_items(outside)} lie outside the {type(self).__name__.lower()}")
        return _restore_layout(self._to_dual(rows), x)

    def to_primal(self, y: Tensor) -> Tensor:
        """Map dual points back into the set.

        Args:
            y: Dual points of shape `(batch, ...)`.

        Returns:
            Points that are strictly inside the set for any finite `y`, even after rounding to their dtype.

        Raises:
            ProvenanceError: If the shape of `y` does not fit the set.
        """
        y, rows = _flatten_points(y)
        info = torch.finfo(y.dtype)
        return _restore_layout(self._to_primal(rows.clamp(-_MAX_DUAL, _MAX_DUAL), max(info.eps, 1e-14), info.tiny), y)

    def log_det(self, y: Tensor) -> Tensor:
        """Compute `log det(dx/dy)`, so that `log p(x) = log p_dual(y) - log_det(y)`.

        Args:
            y: Dual points of shape `(batch, ...)`.

        Returns:
            The log-determinants, of shape `(batch,)`.
        """
        y, rows = _flatten_points(y)
        return self._log_det(rows.clamp(-_MAX_DUAL, _MAX_DUAL)).clamp(min=torch.finfo(y.dtype).min).to(y)

    def contains(self, x: Tensor, tolerance: float = 0.0) -> Tensor:
        """Test whether points are in the set, which includes its boundary.

        Args:
            x: Points of shape `(batch, ...)`.
            tolerance: How far outside a point may lie, as a fraction of the set's size.

        Returns:
            A boolean tensor of shape `(batch,)`.
        """
        x, rows = _flatten_points(x)
        return (self._excess(rows) <= tolerance).to(x.device)

    def interior(self, x: Tensor, margin: float | Tensor) -> Tensor:
        """Move the points that are outside the set or near its boundary into its interior.

        Args:
            x: Points of shape `(batch, ...)`.
            margin: The minimum distance from the boundary, as a fraction of the set's size: a number, or a tensor
                of shape `(batch, 1)`.

        Returns:
            Points of the shape of `x`.
        """
        x, rows = _flatten_points(x)
        return _restore_layout(self._interior(rows, torch.as_tensor(margin).to(rows)), x)

    def snapped(self, x: Tensor, margin: float) -> Tensor:
        """Round each coordinate that is near its bound to that bound, which restores exact zeros.

        Args:
            x: Points of shape `(batch, ...)`.
            margin: The distance below which a coordinate is rounded, as a fraction of the set's size.

        Returns:
            Points of the shape of `x`. Sets without per-coordinate bounds leave them unchanged.
        """
        x, rows = _flatten_points(x)
        return _restore_layout(self._snapped(rows, margin), x)

    def dual_size(self, size: int) -> int:
        """Return the number of dual coordinates for points with `size` coordinates."""
        return size

    def split_blocks(self, size: int) -> list[tuple[Constraint, int]]:
        """Return the independent factors of the set for points with `size` coordinates, each with its size."""
        return [(self, size)]

    @abstractmethod
    def settings(self) -> Settings:
        """Return the JSON-serializable arguments from which `from_settings` recreates the constraint."""

    @abstractmethod
    def _excess(self, x: Tensor) -> Tensor:
        """Return each row's distance outside the set, as a fraction of the set's size. It is negative inside."""

    @abstractmethod
    def _to_dual(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _to_primal(self, y: Tensor, eps: float, tiny: float) -> Tensor:
        """Invert `_to_dual`. `eps` and `tiny` are from the `finfo` of the dtype that the result is rounded to."""

    @abstractmethod
    def _log_det(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def _interior(self, x: Tensor, margin: Tensor) -> Tensor: ...

    def _round_to_bounds(self, x: Tensor, margin: float) -> Tensor:
        """Round each coordinate that is within `margin` of its bound, and leave the others unchanged."""
        return x

    def _snapped(self, x: Tensor, margin: float) -> Tensor:
        return self._round_to_bounds(x, margin)

    # `SliceMap` calls the following methods on each block.

    def _contains_rounded(self, x: Tensor, error: Tensor) -> Tensor:
        """Return whether each row is in the set, if its coordinates may have been rounded by `error`, `(batch, 1)`."""
        return self._excess(x) <= BOUNDARY_TOLERANCE

    def _describe_violation(self, x: Tensor) -> str:
        """Complete "... lie outside" for the single row `x`, which may have missing coordinates."""
        return repr(self)

    def _get_equalities(self, size: int) -> Tensor:
        """Return the matrix `[E, e]` of the equalities `E x = e`, in the coordinates of the potential."""
        return torch.zeros(0, size + 1, dtype=torch.float64)

    def _fill(self, x: Tensor, y: Tensor) -> Tensor:
        """Replace the NaN of `x` so that the potential's gradient along the slice equals that of the dual point `y`."""
        raise ProvenanceError(f"a {type(self).__name__} cannot fill in some of a row's cells")

    def _slice_log_det(self, x: Tensor, is_missing: Tensor) -> Tensor:
        """Return `log det(dx/dy)` of the slice through `x`. Without `_fill`, every coordinate is missing."""
        return self._log_det(self._to_dual(x))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.settings().items() if name != "kind")
        return f"{type(self).__name__}({fields})"


def check_positive(value: float, name: str) -> float:
    """Return the argument `name` as a float, or raise `ProvenanceError` unless it is positive and finite."""
    if not 0 < value < float("inf"):
        raise ProvenanceError(f"{name} must be a positive number, got {value}")
    return float(value)
