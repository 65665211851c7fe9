"""The 15 datasets of the Mirror Diffusion paper, each as its constraint and a function that samples `count` points."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from diffusers_provenance.mirror import Ball, Constraint, Cube, Simplex


def _sample_inside_ball(sample_points: Callable[[int], Tensor], count: int) -> Tensor:
    points = sample_points(4 * count + 100)
    return points[points.norm(dim=1) < 1][:count]


def _sample_ring(count: int) -> Tensor:
    angle = torch.randint(8, (count,)) * math.pi / 4
    return 0.8 * torch.stack([angle.cos(), angle.sin()], dim=1) + 0.05 * torch.randn(count, 2).double()


def _sample_spiral(count: int) -> Tensor:
    u = torch.rand(count).double()
    angle = torch.deg2rad(1000 * u)
    return 0.95 * u[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1) + 0.025 * torch.randn(count, 2)


def _sample_corners(dimension: int, std: float, count: int) -> Tensor:
    return torch.eye(dimension).double()[torch.randint(dimension, (count,))] + std * torch.randn(count, dimension)


def _sample_reflected_corners(dimension: int, count: int) -> Tensor:
    return 1 - (1 - _sample_corners(dimension, 0.2, count) % 2).abs()


def _sample_dirichlet(concentrations: list[float], count: int) -> Tensor:
    return torch.distributions.Dirichlet(torch.tensor(concentrations).double()).sample((count,))[:, :-1]


_DIRICHLET_CONCENTRATIONS: list[list[float]] = [
    [2, 4, 8],
    [1, 0.1, 5],
    [1, 2, 2, 4, 4, 8, 8],
    [1, 0.5, 2, 0.3, 0.6, 4, 8, 8, 2],
    [0.2 * n for n in range(1, 21)],
]
SETS: dict[str, tuple[Constraint, Callable[[int], Tensor]]] = {
    "ball-ring": (Ball(), partial(_sample_inside_ball, _sample_ring)),
    "ball-spiral": (Ball(), partial(_sample_inside_ball, _sample_spiral)),
    **{f"ball-{d}": (Ball(), partial(_sample_inside_ball, partial(_sample_corners, d, 0.05))) for d in (6, 8, 20)},
    **{
        f"simplex-{name}": (Simplex(), partial(_sample_dirichlet, concentrations))
        for name, concentrations in zip(("3a", "3b", "7", "9", "20"), _DIRICHLET_CONCENTRATIONS, strict=True)
    },
    **{f"cube-{d}": (Cube(), partial(_sample_reflected_corners, d)) for d in (2, 3, 6, 8, 20)},
}
