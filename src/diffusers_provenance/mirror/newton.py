"""Inverts the mirror map of a general polytope, which has no closed form, by a primal-dual Newton method."""

from typing import NamedTuple

import torch
from torch import Tensor

from .bounds import apply_softplus, invert_softplus

_MAX_ITERATION_COUNT, _STEP_TOLERANCE = 50, 1e-10
_MIN_DERIVATIVE = 1e-10  # a proximal term: it bounds the Hessian's condition number, and leaves the solution unchanged
_MAX_MULTIPLIER = 1e12


class Potential(NamedTuple):
    """The convex function whose gradient is `projector x - normals^T softplus^-1(offsets - normals x)`.

    `projector` projects onto the directions in which the set is unbounded both ways.
    """

    normals: Tensor
    offsets: Tensor
    projector: Tensor

    def compute_slacks(self, x: Tensor) -> Tensor:
        """Return `offsets - normals x` for each row of `x`."""
        return self.offsets - x @ self.normals.T

    def compute_gradient(self, x: Tensor) -> Tensor:
        """Return the gradient at each row of `x`."""
        return x @ self.projector - invert_softplus(self.compute_slacks(x)) @ self.normals

    def compute_hessian(self, weights: Tensor, basis: Tensor) -> Tensor:
        """Return the Hessian in the coordinates of `basis`, with a 1 on the diagonal for each zero column of it.

        Args:
            weights: The derivative of `softplus^-1` at each slack, `(batch, inequalities)`.
            basis: `(batch or 1, coordinates, directions)`.
        """
        normals = self.normals @ basis
        constant = basis.mT @ self.projector @ basis + torch.diag_embed((~basis.any(dim=1)).to(basis))
        return normals.mT @ (weights[:, :, None] * normals) + constant

    def solve_gradient(self, gradient: Tensor, start: Tensor, basis: Tensor) -> Tensor:
        """Return the points `start + basis v` at which the gradient, along `basis`, equals `gradient`.

        The multipliers `softplus^-1(slack)` are variables of their own, so `start` may lie outside the set, and a
        slack may be too small to be computed from the point. If no such point is inside the set, the result
        minimises the squared violations.
        """
        x, solutions, indices = start, start, torch.arange(len(start), device=start.device)
        multipliers = invert_softplus(self.compute_slacks(x).clamp(min=0.01))
        # An inequality that is constant along `basis` must not contribute its rounding error.
        is_varying = ((self.normals @ basis).abs().sum(dim=2) > 1e-12).expand_as(multipliers)
        for _ in range(_MAX_ITERATION_COUNT):
            slacks, derivatives = apply_softplus(multipliers), multipliers.sigmoid() + _MIN_DERIVATIVE
            residuals = self.compute_slacks(x) - slacks
            forces = ((multipliers + residuals / derivatives) * is_varying) @ self.normals
            right_side = (gradient - x @ self.projector + forces)[:, None] @ basis
            factor = torch.linalg.cholesky_ex(self.compute_hessian(is_varying / derivatives, basis)).L
            step = (torch.cholesky_solve(right_side.mT, factor).mT @ basis.mT)[:, 0]
            changes = (residuals - step @ self.normals.T) * is_varying
            # Softplus is convex, so a linearised increase of a multiplier overshoots. The slack's increase does not.
            linear = multipliers + changes / derivatives
            multipliers = linear.where(changes <= 0, linear.minimum(invert_softplus(slacks + changes)))
            x, multipliers = x + step, multipliers.clamp(-_MAX_MULTIPLIER, _MAX_MULTIPLIER)
            solutions = solutions.index_copy(0, indices, x)
            errors = torch.cat([step, changes], dim=1).abs().amax(dim=1)
            magnitudes = torch.cat([x, gradient], dim=1).abs().amax(dim=1)
            if not (is_pending := errors > _STEP_TOLERANCE + 1e-12 * magnitudes).any():
                break
            x, multipliers, gradient, indices = (values[is_pending] for values in (x, multipliers, gradient, indices))
            basis, is_varying = basis if len(basis) == 1 else basis[is_pending], is_varying[is_pending]
        return solutions
