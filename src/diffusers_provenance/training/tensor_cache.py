"""Tensors on disk, in files that are named by a hash of all they depend on, so that runs can share a directory."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ..core import write_file
from .outputs import translate_write_errors

_STEM_LENGTH = 32
_MAX_RESIDENT_BYTES, _ENTRY_OVERHEAD_BYTES = 1 << 29, 1024


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return a digest of every byte of `tensors`, independent of their device and memory format."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class TensorCache:
    """Maps string keys to named tensors. Writes are atomic, so several processes can use one `directory`.

    The first entries that are read stay in memory. Training reads them in random order, so eviction would not help.

    Args:
        directory: Created by the first write.
        namespace: Identifies the computation whose results are cached.
    """

    def __init__(self, directory: Path, namespace: str) -> None:
        self.directory, self._namespace = directory, namespace
        self._resident: dict[str, dict[str, Tensor]] = {}
        self._resident_bytes = 0

    def __contains__(self, key: str) -> bool:
        return self._get_path(key).exists()

    def load(self, key: str) -> dict[str, Tensor] | None:
        """Return the tensors of `key` on the CPU, or `None` if its file is missing or corrupt. Do not modify them."""
        if tensors := self._resident.get(key):
            return tensors
        try:
            tensors = load(data := self._get_path(key).read_bytes())
        except FileNotFoundError, SafetensorError:
            return None
        if (total := self._resident_bytes + len(data) + _ENTRY_OVERHEAD_BYTES) <= _MAX_RESIDENT_BYTES:
            self._resident[key], self._resident_bytes = tensors, total
        return tensors

    def save(self, key: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Store `tensors`, and return what `load` will."""
        data, path = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}), self._get_path(key)
        with translate_write_errors(path):
            write_file(path, data)
        return load(data)

    def _get_path(self, key: str) -> Path:
        stem = hashlib.sha256(repr((self._namespace, key)).encode()).hexdigest()[:_STEM_LENGTH]
        return self.directory / f"{stem}.safetensors"


def clear_cache(directory: Path) -> None:
    """Remove the files of every `TensorCache` in `directory`, and the directory if it contains nothing else."""
    for file in directory.glob("[0-9a-f]" * _STEM_LENGTH + ".safetensors"):
        file.unlink(missing_ok=True)  # ranks that share the directory clear it concurrently
    with suppress(OSError):
        directory.rmdir()
