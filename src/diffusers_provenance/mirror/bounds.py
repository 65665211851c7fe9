"""Bounds that may be infinite, and the softplus function, which maps the real line onto a half-line."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import ProvenanceError

Bounds = float | Sequence[float | None] | Tensor | None


def parse_bounds(bounds: Bounds, default: float) -> Tensor:
    """Return `bounds` in float64, with `default` in place of each `None`."""
    if isinstance(bounds, Sequence):
        bounds = [default if bound is None else bound for bound in bounds]
    return torch.as_tensor(default if bounds is None else bounds, dtype=torch.float64)


def parse_units(units: Bounds) -> Tensor:
    """Return `units` in float64, or raise `ProvenanceError` unless all are positive and finite."""
    if not (((values := parse_bounds(units, 1.0)) > 0) & values.isfinite()).all():
        raise ProvenanceError(f"units must be positive numbers, got {units}")
    return values


def serialize_bounds(bounds: Tensor) -> Any:
    """Return a number or a list for JSON, which has `None` in place of an infinity."""
    if bounds.ndim:
        return [serialize_bounds(bound) for bound in bounds]
    return float(bounds) if math.isfinite(bounds) else None


def apply_softplus(x: Tensor) -> Tensor:
    """Return `log(1 + exp(x))`."""
    return torch.logaddexp(x, x.new_zeros(()))


def invert_softplus(x: Tensor) -> Tensor:
    """Return `log(exp(x) - 1)`, which is finite for `x <= 0` too."""
    x = x.clamp(min=1e-300)
    return x + torch.log(-torch.expm1(-x))
