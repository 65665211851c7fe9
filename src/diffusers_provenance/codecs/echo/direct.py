"""Selects the layout that is decoded without a search, and resamples images to its grid."""

import math
from types import ModuleType

from torch import Tensor

from ..dsp.image import Size, get_area, resize, scale_to_area
from . import coarse, fine

MAX_THUMBNAIL_SIDE = 128  # colour images with no longer side use the fine layout


def is_thumbnail(batch: Tensor) -> bool:
    """Return whether `batch` uses the fine layout."""
    return batch.shape[1] == 3 and max(batch.shape[-2:]) <= MAX_THUMBNAIL_SIDE


def get_layout(batch: Tensor) -> ModuleType:
    """Return the layout that is decoded without a search."""
    return fine if is_thumbnail(batch) else coarse


def get_grid_size(batch: Tensor, cells: int) -> Size:
    """Return the size of the coarse layout's grid, which has an area of at most about `cells ** 2`."""
    return scale_to_area(batch, min(cells, math.sqrt(get_area(batch))))


def downsample(batch: Tensor, cells: int) -> Tensor:
    """Resample `batch` to the grid of `get_layout(batch)`."""
    return batch if is_thumbnail(batch) else resize(batch, get_grid_size(batch, cells))
