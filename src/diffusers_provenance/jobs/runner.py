"""Schedules a job's chunks on the ranks, and yields the results in input order."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

from .chunks import NotTransferable, iter_chunks, process_chunk, request_chunk
from .cluster import Channel
from .inputs import Input, Processor, Result

type _Chunk = list[tuple[Input, dict[str, Any] | None]]  # each input with its known record


class Outcome(NamedTuple):
    """An input with its `Result`, which `is_new` unless it was known."""

    input: Input
    record: dict[str, Any]
    data: bytes
    is_new: bool


class Runner:
    """Gives each chunk to the next idle rank, so that a slow rank only gets fewer. It is a context manager.

    Args:
        process: Computes on this rank.
        channels: Lead to ranks that answer with `handle_chunk`, and an equivalent `Processor`.
    """

    def __init__(self, process: Processor, channels: Sequence[Channel] = ()) -> None:
        self._process, self._local_lock = process, threading.Lock()
        self._slot_count, self._idle_slots = 1 + len(channels), SimpleQueue[Channel | None]()
        for slot in (None, *channels):
            self._idle_slots.put(slot)
        self._pool = ThreadPoolExecutor(self._slot_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def process_inputs(
        self, inputs: Iterable[Input], find_record: Callable[[Input], Any] | None = None
    ) -> Iterator[Outcome]:
        """Yield the outcome of each input, in order, with a bounded number of chunks in memory.

        Args:
            inputs: They are consumed on the calling thread.
            find_record: Returns the record of an input that needs no processing. It runs on the calling thread.
        """
        chunks = (
            [(item, find_record(item) if find_record and not item.error else None) for item in chunk]
            for chunk in iter_chunks(inputs)
        )
        if self._slot_count == 1:
            return chain.from_iterable(map(self._complete_chunk, chunks))
        return chain.from_iterable(self._pool.map(self._complete_chunk, chunks, buffersize=2 * self._slot_count))

    def _complete_chunk(self, chunk: _Chunk) -> list[Outcome]:
        pending = [item for item, record in chunk if record is None and not item.error]
        results, outcomes = iter(self._compute_results(pending) if pending else ()), []
        for item, record in chunk:
            if record is None:
                outcomes.append(Outcome(item, *(Result({"error": item.error}) if item.error else next(results)), True))
            else:
                outcomes.append(Outcome(item, record, b"", False))
        return outcomes

    def _compute_results(self, inputs: Sequence[Input]) -> list[Result]:
        channel = self._idle_slots.get()
        try:
            if channel:
                with suppress(NotTransferable):
                    return request_chunk(channel, inputs)
            with self._local_lock:
                return process_chunk(self._process, inputs)
        finally:
            self._idle_slots.put(channel)
