"""Keeps the ranks of a run consistent without a shared disk. Only bytes, JSON and safetensors are sent.

Every rank must call each function, in the same order. With one process they send nothing.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from safetensors.torch import load, save
from torch import Tensor

from ..core import ProvenanceError
from ..media.dataset import ConceptDataset


class RankFailed(RuntimeError):
    """Another rank raised an error that was not caused by bad input."""


def broadcast_bytes(accelerator: Accelerator, data: bytes, source_rank: int = 0) -> bytes:
    """Return the `data` of `source_rank`. That of the other ranks is ignored."""
    if accelerator.num_processes == 1:
        return data
    byte_count = int(broadcast(torch.tensor([len(data)], device=accelerator.device), source_rank))
    buffer = bytearray(data if accelerator.process_index == source_rank else byte_count)
    if not buffer:
        return b""
    tensor = torch.frombuffer(buffer, dtype=torch.uint8).to(accelerator.device)
    return bytes(broadcast(tensor, source_rank).cpu().numpy())


def broadcast_json(accelerator: Accelerator, value: Any, source_rank: int = 0) -> Any:
    """Return the JSON-serialisable `value` of `source_rank`."""
    return json.loads(broadcast_bytes(accelerator, json.dumps(value).encode(), source_rank))


def broadcast_tensors(accelerator: Accelerator, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the main process's `tensors`, sent one at a time to bound device memory."""
    if accelerator.num_processes == 1:
        return tensors
    received: dict[str, Tensor] = {}
    for name in broadcast_json(accelerator, list(tensors)):
        data = broadcast_bytes(accelerator, save({name: tensors[name]}) if accelerator.is_main_process else b"")
        received |= {} if accelerator.is_main_process else load(data)
    return tensors if accelerator.is_main_process else received


def gather_json(accelerator: Accelerator, value: Any) -> list[Any]:
    """Return each rank's `value`, in rank order."""
    return [broadcast_json(accelerator, value, rank) for rank in range(accelerator.num_processes)]


def check_ranks_agree(accelerator: Accelerator, values: Mapping[str, Any]) -> None:
    """Raise on every rank if any rank's `values` differ from the main process's."""
    expected, *others = gather_json(accelerator, values)
    for rank, actual in enumerate(others, start=1):
        for name in expected | actual:
            if actual.get(name) != expected.get(name):
                raise ProvenanceError(
                    f"the ranks differ in their {name}: {expected.get(name)!r} on rank 0 and {actual.get(name)!r} on "
                    f"rank {rank}. Every rank needs the same options, the same base model and a full copy of the data"
                )


def check_data_agrees(accelerator: Accelerator, dataset: ConceptDataset) -> None:
    """Raise on every rank unless all have the same files, labels and captions, in the same order."""
    if accelerator.num_processes > 1:
        check_ranks_agree(accelerator, {"file count": len(dataset), "data labels and captions": dataset.hash_labels()})
        check_ranks_agree(accelerator, {"data contents": dataset.hash_contents()})


@contextmanager
def propagate_errors(accelerator: Accelerator) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. The block itself must not communicate."""
    try:
        yield
    except Exception as error:
        # The message of an unexpected error may quote its arguments, such as the key.
        message = str(error) if isinstance(error, ProvenanceError | OSError) else type(error).__name__
        gather_json(accelerator, {"message": message, "is_bad_input": isinstance(error, ProvenanceError)})
        raise
    for rank, failure in enumerate(gather_json(accelerator, None)):
        if failure:
            error_type = ProvenanceError if failure["is_bad_input"] else RankFailed
            raise error_type(f"rank {rank} failed: {failure['message']}")
