"""Varies the shape of a transformer's latents, so that it learns the tile at positions that the data does not have.

A transformer computes the tile's phase from its position embedding, and does not extrapolate it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..stream import create_generator

_STEP_INTERVAL, _MAX_SIDE_RATIO = 3, 1.5
# Reshaped latents are partly mirrored, so they skip the highest noise levels, at which the composition is decided.
TIMESTEP_FRACTION = 0.75


def is_reshaped(step: int) -> bool:
    """Return whether the latents of the optimizer step with this index are reshaped."""
    return step % _STEP_INTERVAL == _STEP_INTERVAL - 1


def reshape_latents(latents: Tensor, step: int, seed: int, size_multiple: int) -> Tensor:
    """Extend one side by reflection and crop the other. The area, and so the memory of a step, does not grow.

    Args:
        latents: Of shape `(batch, channels, height, width)`.
        step: The index of the optimizer step. The result's shape depends on nothing else, so all ranks agree on it.
        seed: The run's seed.
        size_multiple: The number that must divide each side.
    """
    axis, growth, *offsets = torch.rand(4, generator=create_generator(step, seed, 2)).tolist()
    x = latents if axis < 0.5 else latents.mT
    height, width = x.shape[-2:]
    new_width = round(width * (1 + growth * (_MAX_SIDE_RATIO - 1)) / size_multiple) * size_multiple
    new_height = height * width // new_width // size_multiple * size_multiple
    if not new_height:
        return latents
    top, left = round(offsets[0] * (height - new_height)), round(offsets[1] * (new_width - width))
    x = F.pad(x[..., top : top + new_height, :], (left, new_width - width - left, 0, 0), "reflect")
    return x if axis < 0.5 else x.mT
