"""Splits a stream of sources into chunks of bounded memory, and processes them in parallel and in order."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from PIL.Image import Image

from ..core import ProvenanceError
from ..core.errors import raise_item_error
from ..media.image.reading import DecodedImage, load_image
from ..runtime import map_ordered
from .handlers.batches import is_array
from .sources import read_file_object

_MAX_THREAD_LENGTH, _MAX_THREAD_BYTES = 16, 1 << 24
_MAX_GPU_LENGTH, _MAX_GPU_BYTES = 256, 1 << 30


def call_or_return_error[T](function: Callable[..., T], *arguments: Any) -> T | ProvenanceError:
    """Return the result of `function`, or the `ProvenanceError` that it raises."""
    try:
        return function(*arguments)
    except ProvenanceError as error:
        return error


def collect_results[T](results: Iterator[T | ProvenanceError]) -> list[T]:
    """Exhaust the generator `results`, or raise its first error with the item's index."""
    with closing(results):  # type: ignore[type-var]
        return [raise_item_error(i, x) if isinstance(x, ProvenanceError) else x for i, x in enumerate(results)]


def map_partitions[T](
    items: Sequence[Any], get_function: Callable[[Any], Callable[[list[Any]], Iterable[T]]]
) -> list[T]:
    """Call each distinct `get_function(item)` once, with all of its items, and return the results in their order."""
    partitions: dict[Any, list[int]] = {}
    for index, item in enumerate(items):
        partitions.setdefault(get_function(item), []).append(index)
    results = dict[int, T]()
    for function, indices in partitions.items():
        results.update(zip(indices, function([items[index] for index in indices]), strict=True))
    return [results[index] for index in range(len(items))]


def _count_bytes(source: Any) -> int:
    if isinstance(source, DecodedImage):
        return source.channels.nbytes
    if isinstance(source, Image):
        return 4 * source.width * source.height
    return len(source) if isinstance(source, bytes) else source.nbytes if is_array(source) else 0


def _iter_windows(sources: Any, max_length: int, max_bytes: int) -> Iterator[Any]:
    """Yield slices of an array, or else lists.

    A file object or a PIL image is read before an iterator can close it, or seek to its next frame.
    """
    if is_array(sources):
        yield from (sources[start : start + max_length] for start in range(0, len(sources), max_length))
        return
    window, byte_count = [], 0
    for source in sources:
        read = load_image if isinstance(source, Image) and not isinstance(sources, Sequence) else read_file_object
        window.append(call_or_return_error(read, source))
        if (byte_count := byte_count + _count_bytes(window[-1])) >= max_bytes or len(window) == max_length:
            yield window
            window, byte_count = [], 0
    if window:
        yield window


def _iter_thread_chunks(sources: Iterable[Any], thread_count: int) -> Iterator[Any]:
    """Divide each window between the threads, so that even a few sources occupy all of them."""
    for window in _iter_windows(sources, thread_count * _MAX_THREAD_LENGTH, thread_count * _MAX_THREAD_BYTES):
        length = math.ceil(len(window) / thread_count)
        yield from (window[start : start + length] for start in range(0, len(window), length))


def map_chunks[T](
    function: Callable[[Any], Iterable[T | ProvenanceError]], sources: Iterable[Any], *, is_threaded: bool
) -> Iterator[T | ProvenanceError]:
    """Yield the results of `function` for consecutive chunks of `sources`, and the error of an unreadable file object.

    Args:
        function: Returns a result for each item of a list, or of a slice of `sources` if that is an array or tensor.
        sources: The items.
        is_threaded: Whether small chunks run on a thread pool. Otherwise, large ones run on the calling thread.
    """

    def process_chunk(chunk: Any) -> list[T | ProvenanceError]:
        if is_array(chunk):
            return list(function(chunk))
        return map_partitions(chunk, lambda item: list if isinstance(item, ProvenanceError) else function)

    if not is_threaded:
        yield from chain.from_iterable(map(process_chunk, _iter_windows(sources, _MAX_GPU_LENGTH, _MAX_GPU_BYTES)))
        return
    chunks = _iter_thread_chunks(sources, torch.get_num_threads())
    first = list(islice(chunks, 2))  # a single chunk needs no pool
    for results in map_ordered(process_chunk, first if len(first) < 2 else chain(iter(first), chunks)):
        yield from results


def map_items[T](function: Callable[[Any], T], sources: Iterable[Any]) -> list[T]:
    """Call `function` for each item, in parallel. A `ProvenanceError` gains the item's index."""
    call = partial(call_or_return_error, function)
    return collect_results(map_chunks(partial(map, call), sources, is_threaded=True))
