"""Aspect-ratio buckets: a few sizes of about equal area, and an order in which each batch has one of them."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..media.dataset.concept_dataset import Size

_PREFERRED_MULTIPLE = 64  # in pixels, the period of the latent watermark
_MAX_SIDE_FACTOR = 2  # so the most extreme aspect ratio is about 4
_MIN_MULTIPLES_PER_SIDE = 4


def list_bucket_sizes(size: Size, size_multiple: int) -> list[Size]:
    """Return `size`, followed by sizes of other aspect ratios and at most its area.

    Args:
        size: The model's height and width in pixels.
        size_multiple: The number of pixels that must divide each side. Sides are also multiples of 64, or of a
            smaller power of two if `size` is below 256 x 256.
    """
    area, multiple = math.prod(size), _PREFERRED_MULTIPLE
    side = math.isqrt(area)
    while multiple > 1 and multiple * _MIN_MULTIPLES_PER_SIDE > side:
        multiple //= 2
    multiple, sizes = math.lcm(multiple, size_multiple), [size]
    for long_side in range(math.ceil(side / multiple) * multiple, _MAX_SIDE_FACTOR * side + 1, multiple):
        if short_side := area // long_side // multiple * multiple:
            sizes += [(short_side, long_side), (long_side, short_side)]
    return list(dict.fromkeys(sizes))


class AspectRatioBuckets:
    """Assigns each sample the size with the nearest aspect ratio, and reorders a stream into batches of one size.

    The examples of the source stream wait in one queue for each bucket, and a full queue becomes the next batch.
    No example is repeated or cropped to another bucket, and fewer than `batch_size` are waiting in each queue.

    Args:
        sizes: The height and width of each bucket.
        source_sizes: The height and width of each sample, of shape `(samples, 2)`.
        batch_size: The number of examples in an optimizer step, over all passes and ranks.
    """

    def __init__(self, sizes: Sequence[Size], source_sizes: NDArray[np.int64], batch_size: int) -> None:
        self._sizes, self.batch_size = sizes, batch_size
        bucket_ratios, sample_ratios = np.diff(np.log(sizes)).T, np.diff(np.log(source_sizes))
        self._assignments = np.abs(sample_ratios - bucket_ratios).argmin(axis=1)
        self._queues, self._source_positions, self._source_length = defaultdict[int, list[int]](list), array("q"), 0

    def get_size(self, sample_index: int) -> Size:
        """Return the size of a sample's bucket."""
        return self._sizes[self._assignments[sample_index]]

    def count_by_size(self) -> dict[Size, int]:
        """Return the number of samples in each bucket that has any."""
        return {self._sizes[index]: int(count) for index, count in enumerate(np.bincount(self._assignments)) if count}

    def get_source_position(self, position: int, get_sample_index: Callable[[int], int]) -> int:
        """Return the position in the source stream of the example at `position`, whatever the order of the calls.

        Args:
            position: In the reordered stream.
            get_sample_index: The source stream, which must be the same in every call.
        """
        while len(self._source_positions) <= position:
            queue = self._queues[self._assignments[get_sample_index(self._source_length)]]
            queue.append(self._source_length)
            self._source_length += 1
            if len(queue) == self.batch_size:
                self._source_positions.extend(queue)
                queue.clear()
        return self._source_positions[position]
