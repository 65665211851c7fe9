"""Reduces an image to the 256 colours of a GIF, with less error and in less time than Pillow's median cut."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_COLOUR_COUNT, _CHUNK_LENGTH = 256, 256  # the scores of a chunk fit in a CPU's cache


def _find_nearest(colours: NDArray[np.uint8], centroids: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return the index of each colour's nearest centroid, from a product in homogeneous coordinates."""
    points = np.column_stack([colours, np.ones(len(colours), np.float32)])
    planes = np.vstack([2 * centroids.T, -np.vecdot(centroids, centroids)])
    starts = range(0, len(points), _CHUNK_LENGTH)
    return np.concatenate([(points[start : start + _CHUNK_LENGTH] @ planes).argmax(axis=1) for start in starts])


def quantize_colours(image: Image.Image) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return a palette `(colours, 3)` for an RGB image, and each pixel's index. Up to 256 colours are all kept.

    More are reduced by one step of k-means.
    """
    packed = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(image.height, image.width)
    unique, indices, counts = np.unique(packed, return_inverse=True, return_counts=True)
    colours = unique.view(np.uint8).reshape(-1, 4)[:, :3]
    if len(colours) <= _COLOUR_COUNT:
        return colours, indices.astype(np.uint8)
    # The octree's centroids cover rare colours, and the sampled ones resolve gradients.
    octree = image.quantize(_COLOUR_COUNT // 2, Image.Quantize.FASTOCTREE)
    centroids = np.array(octree.getpalette(), np.float32).reshape(-1, 3)[np.flatnonzero(octree.histogram())]
    sampled = colours[np.linspace(0, len(colours) - 1, _COLOUR_COUNT - len(centroids), dtype=int)]
    labels = _find_nearest(colours, np.concatenate([centroids, sampled]))
    sums = np.stack([np.bincount(labels, counts * channel) for channel in colours.T], axis=1)
    palette = sums / np.bincount(labels, counts).clip(1)[:, None]
    return palette.round().astype(np.uint8), labels.astype(np.uint8)[indices]
