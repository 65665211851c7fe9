"""Divides a job's inputs into chunks, and processes one chunk on this rank or on another."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..core import write_file
from ..media.inputs import open_input
from .cluster import Channel, Message
from .inputs import MAX_CONTENT_BYTES, Input, Processor, Result, create_temporary_directory, write_contents

logger = logging.getLogger(__name__)

# A chunk's weight is its number of inputs, where a large input counts once for each `_BYTES_PER_WEIGHT`.
_MIN_WEIGHT, _MAX_WEIGHT, _BYTES_PER_WEIGHT = 16, 128, 256 << 10
_GROWTH_RATE = 1 / 16  # of the weight so far, so that a small job also has a chunk for every rank


class NotTransferable(Exception):
    """An input can only be processed on rank 0."""


def iter_chunks(inputs: Iterable[Input]) -> Iterator[list[Input]]:
    """Yield consecutive chunks of bounded size, which do not depend on the number of ranks."""
    min_length = 2 * torch.get_num_threads() - 1  # keeps the threads busy, however large the files are
    chunk, weight, total_weight = list[Input](), 0.0, 0.0
    for item in inputs:
        chunk.append(item)
        weight += max((item.size or 0) / _BYTES_PER_WEIGHT, 1)
        if len(chunk) >= min_length and weight >= min(max(total_weight * _GROWTH_RATE, _MIN_WEIGHT), _MAX_WEIGHT):
            yield chunk
            chunk, weight, total_weight = [], 0.0, total_weight + weight
    if chunk:
        yield chunk


def _isolate_failures(process: Processor, inputs: Sequence[Input]) -> list[Result]:
    """An exception that a decoder raises for one input must not end the job at that input in every rerun."""
    try:
        return process(inputs)
    except Exception as error:
        if len(inputs) == 1:
            logger.debug(f"{inputs[0].name} raised an exception", exc_info=True)
            return [Result({"error": f"unexpected {type(error).__name__}: {inputs[0].describe_error(error)}"})]
    return [result for item in inputs for result in _isolate_failures(process, [item])]


def process_chunk(process: Processor, inputs: Sequence[Input]) -> list[Result]:
    """Return the result of each input, computed on this rank."""
    with write_contents(inputs) as local_inputs:
        return _isolate_failures(process, local_inputs)


def _identify_file(path: Path) -> list[int] | None:
    """Return values that are equal on the machines that share the file's disk. The device number is not."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _describe_input(item: Input) -> dict[str, Any]:
    output_suffix = item.output_path.suffix if item.output_path else None
    fields: dict[str, Any] = {"name": item.name, "suffix": item.suffix, "options": item.options}
    if isinstance(item.content, Path):
        fields |= {"path": str(item.content), "status": _identify_file(item.content)}
    return fields | {"output_suffix": output_suffix}


def _read_content(item: Input) -> bytes:
    if isinstance(item.content, bytes):
        return item.content
    if (item.size or 0) > MAX_CONTENT_BYTES:
        raise NotTransferable
    try:
        with open_input(item.content) as file:
            return file.read()
    except OSError:
        raise NotTransferable from None


def request_chunk(channel: Channel, inputs: Sequence[Input]) -> list[Result]:
    """Return the result of each input, computed on another rank. It is sent the files that are not on its disk.

    Raises:
        NotTransferable: If such a file is unreadable or too large.
    """
    descriptions = list(map(_describe_input, inputs))

    def send_inputs(indices: list[int]) -> Message:
        contents = [_read_content(inputs[index]) for index in indices]
        return channel.send_request(Message({"inputs": descriptions, "content_indices": indices}, contents))

    reply = send_inputs([index for index, item in enumerate(inputs) if isinstance(item.content, bytes)])
    if "records" not in reply.header:
        reply = send_inputs(list(range(len(inputs))))
    results = list(map(Result, reply.header["records"], reply.blobs, strict=True))
    for item, result in zip(inputs, results, strict=True):
        if item.output_path and result.data:
            write_file(item.output_path, result.data)
    return results


def handle_chunk(process: Processor, request: Message) -> Message:
    """Answer `request_chunk`. The reply has no `records` if this rank lacks a file."""
    contents: dict[int, Path | bytes] = dict(zip(request.header["content_indices"], request.blobs, strict=True))
    for index, fields in enumerate(descriptions := request.header["inputs"]):
        if index not in contents:
            if not fields["status"] or _identify_file(Path(fields["path"])) != fields["status"]:
                return Message({})
            contents[index] = Path(fields["path"])
    with create_temporary_directory() as directory:
        inputs = [Input(x["name"], contents[i], x["suffix"], options=x["options"]) for i, x in enumerate(descriptions)]
        for index, fields in enumerate(descriptions):
            if fields["output_suffix"] is not None:
                inputs[index] = replace(inputs[index], output_path=directory / f"{index}{fields['output_suffix']}")
        results = process_chunk(process, inputs)
        blobs = [
            item.output_path.read_bytes() if item.output_path and item.output_path.exists() else result.data
            for item, result in zip(inputs, results, strict=True)
        ]
    return Message({"records": [result.record for result in results]}, blobs)
