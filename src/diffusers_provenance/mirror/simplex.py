"""The simplex, with the entropic mirror map."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Constraint, Settings, check_positive

_SUM_TOLERANCE = 1e-6


class Simplex(Constraint):
    """The set `x >= 0`, `sum(x) <= total`, with the negative entropy as its mirror potential.

    With the fractions `p_i = x_i / total` for `i = 1..d`, and the remainder `p_0 = 1 - sum(p_i)`:

    ```text
    y_i = log(p_i / p_0)
    x_i = total exp(y_i) / (1 + sum(exp(y)))
    log det(dx/dy) = sum(log p_i for i = 0..d) + d log(total)
    ```

    Args:
        total: The upper bound of the sum of the coordinates.
        complete: Whether a point has the remainder as its last coordinate. The coordinates then sum to exactly
            `total`, and the dual space has one dimension fewer.

    Raises:
        ProvenanceError: If `total` is not positive and finite.

    Example:
        ```python
        import torch
        from diffusers_provenance.mirror import Simplex

        percentages = Simplex(total=100, complete=True)
        assert percentages.to_dual(torch.tensor([[20.0, 30.0, 50.0]])).shape == (1, 2)
        ```
    """

    def __init__(self, total: float = 1.0, complete: bool = False) -> None:
        self.total, self.complete = check_positive(total, "total"), bool(complete)

    def settings(self) -> Settings:
        """Return the arguments for `from_settings`."""
        return {"kind": "simplex", "total": self.total, "complete": self.complete}

    def dual_size(self, size: int) -> int:
        """Return the number of dual coordinates for points with `size` coordinates."""
        return size - self.complete

    def _to_fractions(self, x: Tensor) -> Tensor:
        fractions = x / self.total
        return fractions if self.complete else torch.cat([fractions, 1 - fractions.sum(dim=1, keepdim=True)], dim=1)

    def _from_fractions(self, fractions: Tensor) -> Tensor:
        fractions = self.total * fractions / fractions.sum(dim=1, keepdim=True)
        return fractions if self.complete else fractions[:, :-1]

    def _excess(self, x: Tensor) -> Tensor:
        fractions = self._to_fractions(x)
        sum_error, negativity = (fractions.sum(dim=1) - 1).abs(), -fractions.amin(dim=1)
        return torch.where(sum_error > _SUM_TOLERANCE, sum_error.maximum(negativity), negativity)

    def _to_dual(self, x: Tensor) -> Tensor:
        logs = self._to_fractions(x).clamp(min=1e-300).log()
        return logs[:, :-1] - logs[:, -1:]

    def _to_primal(self, y: Tensor, eps: float, tiny: float) -> Tensor:
        fractions = F.pad(y, (0, 1)).softmax(dim=1)
        if not self.complete:  # the remainder must exceed the rounding error of the other coordinates' sum
            fractions = torch.cat([fractions[:, :-1], fractions[:, -1:].clamp(min=eps * (3 + y.shape[1] ** 0.5))], 1)
        return self._from_fractions(fractions).clamp(min=tiny)

    def _log_det(self, y: Tensor) -> Tensor:
        return F.pad(y, (0, 1)).log_softmax(dim=1).sum(dim=1) + y.shape[1] * math.log(self.total)

    def _interior(self, x: Tensor, margin: Tensor) -> Tensor:
        return self._from_fractions(self._to_fractions(x).maximum(margin))

    def _round_to_bounds(self, x: Tensor, margin: float) -> Tensor:
        return x.masked_fill(x < margin * self.total, 0)

    def _snapped(self, x: Tensor, margin: float) -> Tensor:
        x = self._round_to_bounds(x, margin)
        return self._from_fractions(x) if self.complete else x

    def _contains_rounded(self, x: Tensor, error: Tensor) -> Tensor:
        tolerance = 1.001 * x.shape[1] * (error[:, 0] / self.total).clamp(2e-7, 5e-3)
        return (self._excess(x) <= tolerance) & (x >= -1e-9).all(dim=1)

    def _get_equalities(self, size: int) -> Tensor:
        return F.pad(torch.ones(int(self.complete), size, dtype=torch.float64), (0, 1), value=self.total)

    def _include_remainder(self, is_missing: Tensor) -> Tensor:
        return is_missing if self.complete else F.pad(is_missing, (0, 1), value=True)

    def _fill(self, x: Tensor, y: Tensor) -> Tensor:
        fractions = F.pad(y, (0, 1)).masked_fill(~self._include_remainder(x.isnan()), -math.inf).softmax(dim=1)
        limit = self.total if self.complete else self.total * (1 - 1e-14)  # the sum's rounding must not exceed `total`
        return x.where(~x.isnan(), (limit - x.nansum(dim=1, keepdim=True)).clamp(min=0) * fractions[:, : x.shape[1]])

    def _slice_log_det(self, x: Tensor, is_missing: Tensor) -> Tensor:
        parts, mask = self.total * self._to_fractions(x).clamp(min=1e-300), self._include_remainder(is_missing)
        return (parts.log() * mask).sum(dim=1) - (parts * mask).sum(dim=1).log()
