"""Embeds watermarks in a batch of images, and retries only the items whose outputs fail verification."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, product
from operator import call
from typing import Any

import torch
from torch import Tensor

from ...codecs.base import select_items
from ...core import Attribution, CannotCarryMark
from ...media.image.channels import apply_edit, compute_displayed_pixels, convert_to_dtype, get_reduction_factor
from ...runtime import map_on_device
from .base import AlreadyMarked, EmbeddingSelector, find_other_concepts
from .image import ImageHandler
from .image_scans import ImageScans

type Concepts = Sequence[Sequence[str]]  # the names for each item
type Serializer[S] = Callable[[Tensor, list[int]], S]
type Verifier[S, T] = Callable[[S, Concepts], tuple[Sequence[T], Sequence[Attribution]]]

_MIN_SIDE, _NATIVE_CROP_SIDE = 16, 2048


def load_pixels(handler: ImageHandler, channels: Tensor) -> tuple[Tensor, int]:
    """Return the pixels that the codec gets, on the handler's device, and the factor by which they are reduced."""
    factor = get_reduction_factor(channels) if handler.codec.is_scale_invariant else 1
    return compute_displayed_pixels(channels.to(handler.device), factor), factor


def verify_channels(handler: ImageHandler, channels: Tensor, concepts: Concepts) -> list[Attribution]:
    """Attribute outputs. Floating-point pixels first get the quantization that saving them will apply."""
    quantized = convert_to_dtype(channels, torch.uint8) if channels.is_floating_point() else channels
    # Unless a source may have another concept, the check of the sources has excluded the rest of the codebook.
    return handler.verify_pixels(
        load_pixels(handler, quantized)[0], None if handler.allows_other_concepts else concepts
    )


class BatchEmbedder:
    """Marks the `channels` of images that have one shape, on the device of `handler`."""

    def __init__(self, handler: ImageHandler, channels: Tensor, concepts: Concepts) -> None:
        self._handler, self._channels, self._concepts = handler, channels.to(handler.device), concepts
        self._pixels, self._factor = load_pixels(handler, self._channels)
        self._payloads = torch.from_numpy(handler.detector.get_payloads(concepts)).to(handler.device)

    def embed_unverified(self, *, is_strongest: bool) -> Tensor:
        """Return the channels of the codec's last embedding, or else of its first."""
        for embedding in self._handler.codec.iter_embeddings(self._pixels, self._payloads):
            marked = embedding
            if not is_strongest:
                break
        return apply_edit(self._channels, self._pixels, marked, self._factor)

    def mark_channels(self) -> list[Tensor | CannotCarryMark]:
        """Return each item's verified channels, with a batch axis, or its error."""

        def verify(channels: Tensor, concepts: Concepts) -> tuple[Sequence[Tensor], list[Attribution]]:
            return channels.split(1), verify_channels(self._handler, channels, concepts)

        return self.mark_outputs(lambda channels, _: channels, verify)

    def mark_outputs[S, T](self, serialize: Serializer[S], verify: Verifier[S, T]) -> list[T | CannotCarryMark]:
        """Return each item's verified output, or its error.

        Args:
            serialize: Takes marked channels and their positions in the batch. The channels are released afterwards.
            verify: Takes the result of `serialize` and those items' concepts. Returns outputs and attributions.
        """
        height, width = self._channels.shape[2:]
        if min(height, width) < _MIN_SIDE:
            error = CannotCarryMark(f"it is {width} x {height} pixels; the minimum side is {_MIN_SIDE}")
            return [error] * len(self._concepts)
        tasks: list[Callable[[], Any]] = [self._check_sources, partial(self._select_outputs, serialize, verify)]
        # The two take about equally long. A reduced image is so large that both together would need too much memory.
        is_concurrent = self._factor == 1 and len(self._handler.list_source_checks()) > 0
        errors, outputs = map_on_device(call, tasks, self._handler.device) if is_concurrent else map(call, tasks)
        return [errors.get(position, output) for position, output in enumerate(outputs)]

    def _select_outputs[S, T](self, serialize: Serializer[S], verify: Verifier[S, T]) -> list[T | CannotCarryMark]:
        cause = "the image is too small or has too little detail"
        # `_check_sources` looks for other concepts, so that a result does not depend on the concepts of the batch.
        selectors = [EmbeddingSelector[T](x, cause, allows_other_concepts=True) for x in self._concepts]
        positions, attempt_count = list(range(len(selectors))), 0
        while positions:
            channels, pixels, payloads = (
                select_items(x, tuple(positions)) for x in (self._channels, self._pixels, self._payloads)
            )
            for marked in islice(self._handler.codec.iter_embeddings(pixels, payloads), attempt_count, None):
                attempt_count += 1
                serialized = serialize(apply_edit(channels, pixels, marked, self._factor), positions)
                outputs, results = verify(serialized, [self._concepts[position] for position in positions])
                for position, output, result in zip(positions, outputs, results, strict=True):
                    selectors[position].add_attempt(output, result)
                if any(selectors[position].is_done for position in positions):
                    break  # the codec starts again with the other items
            else:
                break
            positions = [position for position in positions if not selectors[position].is_done]
        return [selector.selected for selector in selectors]

    def _check_sources(self) -> dict[int, AlreadyMarked]:
        """Return an error for each source in which a full attribution under any key finds another concept."""
        errors, views = dict[int, AlreadyMarked](), [self._pixels]
        if self._factor > 1 and self._handler.latent_decoders:  # a latent watermark has a fixed size in pixels
            top, left = (max(length - _NATIVE_CROP_SIDE, 0) // 2 for length in self._channels.shape[2:])
            crop = self._channels[..., top : top + _NATIVE_CROP_SIDE, left : left + _NATIVE_CROP_SIDE]
            views.append(compute_displayed_pixels(crop))
        for (handler, fpr), scans in product(self._handler.list_source_checks(), map(ImageScans, views)):
            for position, result in enumerate(handler.attribute_scans(scans, fpr)):
                if error := find_other_concepts(result, self._concepts[position]):
                    errors.setdefault(position, error)
        return errors
