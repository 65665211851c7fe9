"""The closed-form mirror map of a polytope `low <= A^T x <= high` whose matrix `A` has independent columns."""

from abc import abstractmethod

import torch
from torch import Tensor

from .base import Constraint, Settings, check_positive
from .bounds import Bounds
from .cube import Cube


class LinearBoxConstraint(Constraint):
    """A `Polytope` whose matrix `A` is a linear operator that a subclass implements.

    The coefficients `c = A^T x` pass through the map `f` of `Cube(low, high)`. The component of `x` that is orthogonal
    to the columns of `A` is unchanged:

    ```text
    y = x + A (A^T A)^-1 (scale f(A^T x) - A^T x)
    x = y + A (A^T A)^-1 (f^-1(A^T y / scale) - A^T y)
    log det(dx/dy) = Cube(low, high).log_det(A^T y / scale) - m log(scale)
    ```

    Args:
        low: The lower bounds of `A^T x`.
        high: The upper bounds of `A^T x`.
        scale: The scale of the dual space in the constrained directions.
        column_norms: The Euclidean norm of each column of `A`.
        inverse_norm: The spectral norm of the pseudoinverse of `A`.
    """

    def __init__(self, low: Bounds, high: Bounds, scale: float, column_norms: Tensor, inverse_norm: float) -> None:
        self.box, self.scale = Cube(low, high), check_positive(scale, "scale")
        self._column_norms, self._inverse_norm = column_norms, inverse_norm

    @abstractmethod
    def coefficients(self, x: Tensor) -> Tensor:
        """Return `A^T x` for rows `x` of shape `(batch, coordinates)`."""

    @abstractmethod
    def _compute_displacement(self, change: Tensor) -> Tensor:
        """Return the shortest vector that changes the coefficients by `change`: `A (A^T A)^-1 change`."""

    def with_coefficients(self, x: Tensor, target: Tensor) -> Tensor:
        """Return the nearest rows to `x` whose coefficients are `target`."""
        return x + self._compute_displacement(target - self.coefficients(x))

    def _excess(self, x: Tensor) -> Tensor:
        return self.box._excess(self.coefficients(x))

    def _to_dual(self, x: Tensor) -> Tensor:
        inside = self.box._interior(self.coefficients(x), x.new_tensor(1e-15))
        return self.with_coefficients(x, self.scale * self.box._to_dual(inside))

    def _to_primal(self, y: Tensor, eps: float, tiny: float) -> Tensor:
        target = self.box._to_primal(self.coefficients(y) / self.scale, eps, tiny)
        free = self.with_coefficients(y, torch.zeros_like(target))
        # Rounding a point changes its coefficients by a fraction of its norm. The bounds need that margin, and the
        # norm is limited so that the margin cannot fill the interval between them.
        relative_error = 4 * eps * (self._column_norms.to(y) / (self.box.high - self.box.low).to(y))
        max_norm = 0.1 / relative_error.max()
        free = free * max_norm / free.norm(dim=1, keepdim=True).clamp(min=max_norm)
        norm = free.norm(dim=1, keepdim=True) + self._inverse_norm * target.norm(dim=1, keepdim=True)
        return self.with_coefficients(free, self.box._interior(target, (relative_error * norm).clamp(max=0.5)))

    def _log_det(self, y: Tensor) -> Tensor:
        dual = self.coefficients(y) / self.scale
        return self.box._log_det(dual) - dual.shape[1] * y.new_tensor(self.scale).log()

    def _interior(self, x: Tensor, margin: Tensor) -> Tensor:
        return self.with_coefficients(x, self.box._interior(self.coefficients(x), margin))


class SlabPolytope(LinearBoxConstraint):
    """The implementation of a `Polytope` with `mirror_map="slabs"`, whose matrix `A` is `directions`."""

    def __init__(self, directions: Tensor, low: Bounds, high: Bounds, scale: float) -> None:
        self.directions, self._inverse = directions, torch.linalg.pinv(directions)
        super().__init__(low, high, scale, directions.norm(dim=0), float(torch.linalg.matrix_norm(self._inverse, 2)))

    def settings(self) -> Settings:
        """Return the arguments of `Polytope` that fix this map."""
        return {"scale": self.scale}

    def coefficients(self, x: Tensor) -> Tensor:
        """Return `A^T x` for rows `x` of shape `(batch, coordinates)`."""
        return x @ self.directions.to(x)

    def _compute_displacement(self, change: Tensor) -> Tensor:
        return change @ self._inverse.to(change)
