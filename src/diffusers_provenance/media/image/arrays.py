"""Converts a batch of images between the caller's array or tensor, and the channels of `channels.py`."""

import numpy as np
import torch
from torch import Tensor

from ...core import ProvenanceError

type Array = np.ndarray | Tensor

MAX_PIXELS = 80_000_000
_RANGE_TOLERANCE = 1e-3


def check_size(height: int, width: int) -> None:
    """Raise a `ProvenanceError` if an image is empty or has more than `MAX_PIXELS`."""
    if not 0 < height * width <= MAX_PIXELS:
        raise ProvenanceError(f"an image must have 1 to {MAX_PIXELS:,} pixels, got {width} x {height}")


def _is_channels_first(batch: Array) -> bool:
    """Return the layout: a tensor has its channels first and an array has them last, where the shape allows."""
    return batch.ndim == 4 and batch.shape[1] <= 4 and (isinstance(batch, Tensor) or batch.shape[3] > 4)


def load_channels(batch: Array) -> Tensor:
    """Return the channels of the images along the first axis of `batch`. A tensor stays on its device, uncopied.

    Raises:
        ProvenanceError: If the shape or the dtype is unsupported. `find_range_errors` checks the values.
    """
    x = batch.detach() if isinstance(batch, Tensor) else torch.from_numpy(np.array(batch, order="C"))
    x = x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2) if x.ndim == 4 and not _is_channels_first(batch) else x
    if x.ndim != 4 or not 1 <= x.shape[1] <= 4:
        raise ProvenanceError(f"an image must have a height, a width and 1 to 4 channels, got {tuple(batch.shape[1:])}")
    check_size(*x.shape[2:])
    if not (x.is_floating_point() or x.dtype in (torch.uint8, torch.uint16)):
        raise ProvenanceError(f"an image must contain uint8, uint16 or floating-point values, got {batch.dtype}")
    return x


def find_range_errors(channels: Tensor) -> dict[int, ProvenanceError]:
    """Return an error for each image that has a floating-point value outside [0, 1], by its index."""
    if not channels.is_floating_point():
        return {}
    ranges = torch.stack([channels.amin(dim=(1, 2, 3)), channels.amax(dim=(1, 2, 3))], dim=1)
    return {
        index: ProvenanceError(f"floating-point pixels must lie in [0, 1], got {low:.3g} to {high:.3g}")
        for index, (low, high) in enumerate(ranges.tolist())
        if not (low >= -_RANGE_TOLERANCE and high <= 1 + _RANGE_TOLERANCE)
    }


def restore_layout(channels: Tensor, batch: Array) -> Array:
    """Invert `load_channels(batch)`, for `channels` with the shape, the dtype and the device of its result."""
    x = (channels if _is_channels_first(batch) else channels.permute(0, 2, 3, 1)).reshape(batch.shape).contiguous()
    return x if isinstance(batch, Tensor) else x.numpy()
