"""Moves training rows off the boundary of their set, where the dual point is infinite."""

import torch
from torch import Tensor

from ...mirror import Constraint

_BOUNDARY_TOLERANCE = 1e-12


def measure_margin(constraint: Constraint, points: Tensor) -> float:
    """Return the width of a margin with room for the points on the boundary and few others, or 0 if there is none."""
    if not (on_boundary := ~constraint.contains(points, -_BOUNDARY_TOLERANCE)).any():
        return 0.0
    others, limit = points[~on_boundary], 0.02 * on_boundary.sum()
    return next((x for x in (1e-3, 1e-4, 1e-5) if (~constraint.contains(others, -x)).sum() <= limit), 1e-6)


def jitter_boundary_points(constraint: Constraint, points: Tensor, margin: float, generator: torch.Generator) -> Tensor:
    """Move each point on the boundary to a random depth within `margin`."""
    if not (on_boundary := ~constraint.contains(points, -_BOUNDARY_TOLERANCE)).any():
        return points
    depths = 10 ** (-0.5 - 0.6 * torch.rand(len(points), 1, generator=generator, dtype=points.dtype))
    return constraint.interior(points, (margin or 1e-6) * depths * on_boundary[:, None])
