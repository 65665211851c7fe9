"""Tensors that a registry stores next to its key, in a safetensors file that is named after its hash."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import JsonValue
from safetensors.torch import load, save
from torch import Tensor

from ..core import ProvenanceError, Record, parse_record, write_file

_SETTINGS_TENSOR = "settings.json"


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def compute_weight_fingerprint(tensors: Iterable[Tensor]) -> str:
    """Return a fast fingerprint of a model, from the first 16 values of each tensor."""
    return hashlib.sha256(repr([tensor.flatten()[:16].tolist() for tensor in tensors]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class WeightFile:
    """A file that is read on demand and verified then, since corrupt weights would silently cause false negatives."""

    digest: str
    _read_bytes: Callable[[], bytes]

    @classmethod
    def from_tensors(cls, settings: Record, tensors: Mapping[str, Tensor]) -> WeightFile:
        """Serialize `tensors` in memory, with `settings` as a tensor of JSON bytes."""
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        settings_json = torch.tensor(list(settings.model_dump_json().encode()), dtype=torch.uint8)
        data = save(tensors | {_SETTINGS_TENSOR: settings_json})
        return cls(_compute_digest(data), lambda: data)

    @classmethod
    def from_directory(cls, directory: Path, digest: str) -> WeightFile:
        """Refer to the file in `directory` that has `digest`, which must exist."""
        path = directory.resolve() / f"{digest}.safetensors"
        if not path.is_file():
            raise ProvenanceError(f"{path} is missing: copy the entire directory")
        return cls(digest, path.read_bytes)

    @property
    def name(self) -> str:
        """The file name."""
        return f"{self.digest}.safetensors"

    def to_bytes(self) -> bytes:
        """Read the file, and verify its digest."""
        if _compute_digest(data := self._read_bytes()) != self.digest:
            raise ProvenanceError(f"{self.name} is corrupt: its hash does not match its name")
        return data

    def load[R: Record](self, settings_class: type[R]) -> tuple[R, dict[str, Tensor]]:
        """Return the settings and the tensors."""
        tensors = load(self.to_bytes())
        return parse_record(settings_class, tensors.pop(_SETTINGS_TENSOR).numpy().tobytes(), self.name), tensors

    def read_settings(self) -> dict[str, JsonValue]:
        """Return the settings without validating them."""
        return json.loads(load(self.to_bytes())[_SETTINGS_TENSOR].numpy().tobytes())

    def save(self, directory: Path) -> None:
        """Write the file into `directory`, unless it exists there."""
        if not (directory / self.name).exists():
            write_file(directory / self.name, self.to_bytes())
