"""Marks generated images and video frames, whose refusal would fail a request that has already been computed."""

from collections.abc import Sequence
from itertools import compress
from math import ceil
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...codecs.base import select_items
from ...core import DEFAULT_FPR, CannotCarryMark, ProvenanceError
from ...core.errors import ErrorHandler, raise_error
from ...media.image.channels import compute_displayed_pixels
from ...media.image.reading import load_image
from .base import select_verified_embedding
from .embedding import BatchEmbedder, Concepts
from .image import ImageHandler
from .image_marking import ImageMarkingHandler
from .video import MAX_POOLED_FRAME_COUNT, attribute_pooled_frames, limit_frame_count

_MAX_RETRY_COUNT = 2
_MIN_MASKING_DETAIL = 8 / 255  # the RMS of a frame minus its 3 x 3 mean


def mark_generated_images(
    handler: ImageMarkingHandler, images: Any, concepts: Concepts, on_error: ErrorHandler
) -> list[Any]:
    """Mark images like `handler.mark_batch`. For one that fails, such as noise, mark its strongest embedding again.

    Each retry adds the codec's distortion budget once more.
    """
    return handler.mark_images(images, concepts, on_error, _mark_with_retries)


def mark_generated_videos(
    handler: ImageMarkingHandler, videos: Any, concepts: Concepts, on_error: ErrorHandler
) -> list[Any]:
    """Return each video as a list of marked frames, which keep their type.

    A smooth frame, as in a fade to black, gets no retry, which would be visible as flicker. If it cannot be verified,
    it gets the nominal embedding, and the pooled frames must pass.
    """
    outputs: list[Any] = [None] * len(concepts)
    for index, frames in enumerate(videos):
        try:
            outputs[index] = _mark_video(handler, frames, concepts[index])
        except ProvenanceError as error:
            on_error(index, error)
    return outputs


def _list_failures(results: Sequence[Tensor | CannotCarryMark]) -> tuple[int, ...]:
    return tuple(position for position, result in enumerate(results) if isinstance(result, CannotCarryMark))


def _find_detailed_items(channels: Tensor) -> list[bool]:
    pixels = compute_displayed_pixels(channels)
    detail = pixels - F.avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)
    return (detail.std(dim=(1, 2, 3)) >= _MIN_MASKING_DETAIL).tolist()


def _mark_with_retries(
    handler: ImageHandler,
    channels: Tensor,
    concepts: Concepts,
    retry_count: int = _MAX_RETRY_COUNT,
    *,
    retries_smooth_items: bool = True,
) -> list[Tensor | CannotCarryMark]:
    results = BatchEmbedder(handler, channels, concepts).mark_channels()
    failures = _list_failures(results) if retry_count else ()
    if failures and not retries_smooth_items:
        failures = tuple(compress(failures, _find_detailed_items(select_items(channels, failures))))
    if failures:
        concepts = [concepts[position] for position in failures]
        strongest = BatchEmbedder(handler, select_items(channels, failures), concepts).embed_unverified(
            is_strongest=True
        )
        for position, result in zip(
            failures, _mark_with_retries(handler, strongest, concepts, retry_count - 1), strict=True
        ):
            results[position] = result
    return results


def _mark_video(handler: ImageMarkingHandler, frames: Any, concepts: Sequence[str]) -> list[Any]:
    is_verified = True

    def mark_frames(active: ImageHandler, channels: Tensor, entries: Concepts) -> list[Tensor | CannotCarryMark]:
        nonlocal is_verified
        results = _mark_with_retries(active, channels, entries, retries_smooth_items=False)
        if failures := _list_failures(results):
            is_verified, embedder = (
                False,
                BatchEmbedder(active, select_items(channels, failures), entries[: len(failures)]),
            )
            for position, item in zip(failures, embedder.embed_unverified(is_strongest=False).split(1), strict=True):
                results[position] = item
        return results

    outputs = handler.mark_images(frames, [concepts] * len(frames), raise_error, mark_frames)
    if is_verified:
        return outputs
    pixel_count = load_image(outputs[0]).channels[0, 0].numel()
    stride = ceil(len(outputs) / limit_frame_count(MAX_POOLED_FRAME_COUNT, pixel_count))
    quantized = [load_image(load_image(output).to_pil()).composited_pixels for output in outputs[::stride]]
    result = handler.run(lambda active: attribute_pooled_frames(active, quantized, DEFAULT_FPR, 2))
    cause = "the frames are too small or have too little detail"
    return select_verified_embedding([(outputs, result)], concepts, cause, handler.allows_other_concepts)
