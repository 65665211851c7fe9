"""Marks images in memory, in batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, islice
from typing import Any, Self, override

import torch
from torch import Tensor

from ...core import CannotCarryMark, ProvenanceError
from ...core.errors import ErrorHandler, raise_error, raise_item_error
from ...media.image.batches import ImageBatch, iter_image_batches
from ...media.image.reading import DecodedImage
from ...runtime import map_ordered
from .base import warn_caller
from .embedding import BatchEmbedder, Concepts
from .image import ImageHandler

# Takes a handler, channels and each item's concepts. Returns each item's channels with a batch axis, or its error.
type ChannelMarker = Callable[[ImageHandler, Tensor, Concepts], Sequence[Tensor | CannotCarryMark]]


def _mark_channels(handler: ImageHandler, channels: Tensor, concepts: Concepts) -> list[Tensor | CannotCarryMark]:
    return BatchEmbedder(handler, channels, concepts).mark_channels()


def create_frames_error(image: DecodedImage) -> CannotCarryMark:
    """Return the error for a multi-frame `image` whose output can have only one frame."""
    return CannotCarryMark(f"it has {image.frames} frames, which only a file in a multi-frame format can keep")


@dataclass(frozen=True)
class ImageMarkingHandler(ImageHandler):
    """Adds marking to `ImageHandler`. A single image is a batch of one."""

    @override
    def mark(self, source: Any, concepts: Sequence[str], sampling_rate: int | None) -> Any:
        return self.mark_batch([source], [concepts], sampling_rate, raise_error)[0]

    @override
    def mark_batch(
        self, sources: Any, concepts: Concepts, sampling_rate: int | None, on_error: ErrorHandler = raise_item_error
    ) -> list[Any]:
        return self.mark_images(sources, concepts, on_error, _mark_channels)

    def mark_images(self, sources: Any, concepts: Concepts, on_error: ErrorHandler, mark: ChannelMarker) -> list[Any]:
        """Apply `mark` to batches of `sources`, and return the results in the sources' types, as `mark_batch` does."""

        def mark_items(handler: Self, batch: ImageBatch) -> list[Any]:
            results: list[Any] = list(mark(handler, batch.channels, [concepts[index] for index in batch.indices]))
            for position, image in enumerate(batch.images):
                if image.frames > 1:
                    results[position] = create_frames_error(image)
            if positions := [position for position, result in enumerate(results) if isinstance(result, Tensor)]:
                channels = torch.cat([results[x] for x in positions]) if len(positions) > 1 else results[positions[0]]
                outputs = batch.select_items(positions).convert_to_source_types(channels)
                for position, output in zip(positions, outputs, strict=True):
                    results[position] = output
            return results

        outputs: list[Any] = [None] * len(concepts)
        for batch, results in self._map_batches(mark_items, iter_image_batches(sources, self.device, on_error)):
            for index, result in zip(batch.indices, results, strict=True):
                if isinstance(result, ProvenanceError):
                    on_error(index, result)
                else:
                    outputs[index] = result
            for message in chain.from_iterable(image.conversion_warnings for image in batch.images):
                warn_caller(f"the marked image was {message}")
        return outputs

    def _map_batches[T](
        self, function: Callable[[Self, ImageBatch], Sequence[T]], batches: Iterator[ImageBatch]
    ) -> Iterator[tuple[ImageBatch, Sequence[T | ProvenanceError]]]:
        """Call `function` through `run`, in parallel on a CPU. A batch that fails or runs out of memory is split."""

        def process_halves(handler: Self, batch: ImageBatch) -> Sequence[T | ProvenanceError]:
            try:
                return function(handler, batch)
            except ProvenanceError, torch.OutOfMemoryError:
                if len(batch.indices) == 1:
                    raise
            halves = batched(range(len(batch.indices)), (len(batch.indices) + 1) // 2, strict=False)
            return [result for half in halves for result in process_batch(batch.select_items(list(half)))]

        def process_batch(batch: ImageBatch) -> Sequence[T | ProvenanceError]:
            try:
                return self.run(lambda active: process_halves(active, batch))
            except ProvenanceError as error:
                return [error] * len(batch.indices)

        first_batches = list(islice(batches, 2))
        apply = map_ordered if self.device.type == "cpu" and len(first_batches) > 1 else map
        return apply(lambda batch: (batch, process_batch(batch)), chain(iter(first_batches), batches))
