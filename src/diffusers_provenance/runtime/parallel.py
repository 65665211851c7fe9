"""An ordered parallel map with bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import length_hint

import torch

_MAX_WORKER_COUNT = 16


def map_ordered[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Apply `function` to `items` on a thread pool, and yield the results in order.

    Each worker runs torch on one thread, since the tensors of one file are too small for intra-op parallelism.
    """
    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, length_hint(items, _MAX_WORKER_COUNT), _MAX_WORKER_COUNT)
    if worker_count < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield from pool.map(function, items, buffersize=2 * worker_count)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


def map_on_device[T, U](function: Callable[[T], U], items: Sequence[T], device: torch.device) -> list[U]:
    """Apply a `function` that computes on `device`: with `map_ordered` on a CPU, and otherwise on the calling thread.

    The workers have the caller's gradient mode.
    """
    is_grad_enabled = torch.is_grad_enabled()

    def call_function(item: T) -> U:
        with torch.set_grad_enabled(is_grad_enabled):
            return function(item)

    return list(map_ordered(call_function, items) if device.type == "cpu" else map(function, items))
