"""Groups images of one shape into batches of bounded memory."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.errors import ErrorHandler, ProvenanceError, raise_item_error
from ...runtime import map_on_device, map_ordered
from .arrays import Array, find_range_errors, load_channels, restore_layout
from .reading import DecodedImage, load_image

# A CPU is fastest with a batch that fits in its cache. A GPU needs about 100 bytes for each pixel.
_MAX_CPU_PIXELS, _MAX_GPU_PIXELS, _MAX_ITEM_COUNT = 1 << 19, 1 << 26, 256
_MAX_PENDING_BATCH_COUNT, _LOCK_COUNT = 4, 61


class _Item(NamedTuple):
    source_index: int
    array: Array | None  # the caller's array or tensor, with a batch axis
    image: DecodedImage


@dataclass(frozen=True)
class ImageBatch:
    """Images with the same shape, dtype and device.

    Attributes:
        indices: Each image's index among the sources.
        channels: The samples, on the device of the sources.
        images: Each image with its metadata, or nothing for a slice of one array or tensor.
        arrays: That slice, or else each source that is an array or a tensor, with a batch axis.
    """

    indices: Sequence[int]
    channels: Tensor
    images: Sequence[DecodedImage]
    arrays: Sequence[Any]

    def select_items(self, positions: list[int]) -> ImageBatch:
        """Return the batch of the items at the increasing `positions`."""
        if len(positions) == len(self.indices):
            return self
        indices, channels = [self.indices[x] for x in positions], self.channels[positions]
        if not self.images:
            return ImageBatch(indices, channels, [], [self.arrays[0][positions]])
        return ImageBatch(indices, channels, [self.images[x] for x in positions], [self.arrays[x] for x in positions])

    def convert_to_source_types(self, channels: Tensor) -> list[Any]:
        """Convert edited `channels` to an array or tensor like each source, or else to a PIL image."""
        channels = channels.to(self.channels.device)
        if not self.images:
            return list(restore_layout(channels, self.arrays[0]))
        items = channels.split(1)

        def convert_item(position: int) -> Any:
            if (array := self.arrays[position]) is None:
                return replace(self.images[position], channels=items[position]).to_pil()
            return restore_layout(items[position], array)[0]

        return map_on_device(convert_item, range(len(items)), channels.device)


def _get_max_item_count(channels: Tensor, device: torch.device) -> int:
    max_pixels = _MAX_CPU_PIXELS if device.type == "cpu" else _MAX_GPU_PIXELS
    return min(max(max_pixels // (channels.shape[2] * channels.shape[3]), 1), _MAX_ITEM_COUNT)


def _slice_array(array: Array, device: torch.device, on_error: ErrorHandler) -> Iterator[ImageBatch]:
    try:
        step = _get_max_item_count(load_channels(array[:1]), device)
    except ProvenanceError as error:
        for index in range(len(array)):
            on_error(index, error)
        return
    for start in range(0, len(array), step):
        part = array[start : start + step]
        yield ImageBatch(range(start, start + len(part)), load_channels(part), [], [part])


def _load_items(sources: Iterable[Any], on_error: ErrorHandler) -> Iterator[_Item]:
    locks = [threading.Lock() for _ in range(_LOCK_COUNT)]  # a PIL image may occur twice, and loads on first use

    def load_item(entry: tuple[int, Any]) -> _Item | None:
        index, source = entry
        try:
            if isinstance(source, Tensor | np.ndarray):
                return _Item(index, array := source[None], DecodedImage(load_channels(array)))
            with locks[id(source) % _LOCK_COUNT]:
                return _Item(index, None, load_image(source))
        except ProvenanceError as error:
            on_error(index, error)
            return None

    entries = list(enumerate(sources)) if isinstance(sources, Sequence) else enumerate(sources)
    return filter(None, map_ordered(load_item, entries))


def _stack_items(items: list[_Item]) -> ImageBatch:
    indices, arrays, images = zip(*items, strict=True)
    channels = torch.cat([image.channels for image in images]) if len(images) > 1 else images[0].channels
    return ImageBatch(indices, channels, images, arrays)


def _bucket_items(items: Iterable[_Item], device: torch.device) -> Iterator[ImageBatch]:
    """Yield each bucket once it is full, or the fullest one when the incomplete buckets hold too many pixels."""
    buckets, fractions = dict[object, list[_Item]](), dict[object, float]()
    for item in items:
        channels = item.image.channels
        bucket = buckets.setdefault(key := (channels.shape, channels.dtype, channels.device), [])
        bucket.append(item)
        fractions[key] = len(bucket) / _get_max_item_count(channels, device)
        if fractions[key] >= 1 or sum(fractions.values()) >= _MAX_PENDING_BATCH_COUNT:
            del fractions[fullest := max(fractions, key=fractions.__getitem__)]
            yield _stack_items(buckets.pop(fullest))
    yield from map(_stack_items, buckets.values())


def iter_image_batches(
    sources: Iterable[Any] | Array, device: torch.device, on_error: ErrorHandler = raise_item_error
) -> Iterator[ImageBatch]:
    """Decode `sources` in parallel, and yield each valid one in one batch. A tensor is not moved to another device.

    Args:
        sources: Items that `load_image` accepts, or an array or tensor with a batch axis.
        device: The device that will process the batches, which determines their size.
        on_error: Called for each item that is unreadable or invalid, possibly on another thread.
    """
    if isinstance(sources, Tensor | np.ndarray):
        batches = _slice_array(sources, device, on_error)
    else:
        batches = _bucket_items(_load_items(sources, on_error), device)
    for batch in batches:
        errors = find_range_errors(batch.channels)
        for position, error in errors.items():
            on_error(batch.indices[position], error)
        if positions := [position for position in range(len(batch.indices)) if position not in errors]:
            yield batch.select_items(positions)
