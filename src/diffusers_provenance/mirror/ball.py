"""The Euclidean ball, with the mirror map of its log-barrier."""

import torch
from torch import Tensor

from .base import Constraint, Settings, check_positive


class Ball(Constraint):
    """The set `|x| <= R`, with the barrier `phi(x) = -gamma * log(R^2 - |x|^2)`.

    In `d` dimensions, with `q = sqrt(R^2 |y|^2 + gamma^2)`:

    ```text
    y = 2 gamma x / (R^2 - |x|^2)
    x = R^2 y / (q + gamma)
    log det(dx/dy) = d log(R^2 / (q + gamma)) + log(gamma / q)
    ```

    Args:
        radius: `R`.
        gamma: The weight of the barrier, which scales the dual space.

    Raises:
        ProvenanceError: If `radius` or `gamma` is not positive and finite.

    Example:
        ```python
        import torch
        from diffusers_provenance.mirror import Ball

        ball = Ball(radius=2.0)
        assert ball.contains(ball.to_primal(100 * torch.randn(8, 3))).all()
        ```
    """

    def __init__(self, radius: float = 1.0, gamma: float = 0.5) -> None:
        self.radius, self.gamma = check_positive(radius, "radius"), check_positive(gamma, "gamma")

    def settings(self) -> Settings:
        """Return the arguments for `from_settings`."""
        return {"kind": "ball", "radius": self.radius, "gamma": self.gamma}

    def _excess(self, x: Tensor) -> Tensor:
        return x.norm(dim=1) / self.radius - 1

    def _to_dual(self, x: Tensor) -> Tensor:
        slack = self.radius**2 - x.square().sum(dim=1, keepdim=True)
        return 2 * self.gamma * x / slack.clamp(min=1e-15 * self.radius**2)

    def _compute_q(self, y: Tensor) -> Tensor:
        return (self.radius**2 * y.square().sum(dim=1) + self.gamma**2).sqrt()

    def _to_primal(self, y: Tensor, eps: float, tiny: float) -> Tensor:
        x = y * (self.radius**2 / (self._compute_q(y) + self.gamma))[:, None]
        return self._interior(x, y.new_tensor(4 * eps))

    def _log_det(self, y: Tensor) -> Tensor:
        q = self._compute_q(y)
        return y.shape[1] * torch.log(self.radius**2 / (q + self.gamma)) + torch.log(self.gamma / q)

    def _interior(self, x: Tensor, margin: Tensor) -> Tensor:
        limit = self.radius * (1 - margin)
        return x * limit / x.norm(dim=1, keepdim=True).maximum(limit)

    def _fill(self, x: Tensor, y: Tensor) -> Tensor:
        # The slice is a ball with a smaller radius.
        squared_radius = (self.radius**2 * (1 - 1e-14) - x.square().nansum(dim=1, keepdim=True)).clamp(min=0)
        q = (squared_radius * (y * x.isnan()).square().sum(dim=1, keepdim=True) + self.gamma**2).sqrt()
        return x.where(~x.isnan(), y * squared_radius / (q + self.gamma))

    def _slice_log_det(self, x: Tensor, is_missing: Tensor) -> Tensor:
        slack = (self.radius**2 - x.square().sum(dim=1)).clamp(min=1e-15 * self.radius**2)
        radial_term = torch.log1p(2 * (x * is_missing).square().sum(dim=1) / slack)
        return is_missing.sum(dim=1) * torch.log(slack / (2 * self.gamma)) - radial_term
