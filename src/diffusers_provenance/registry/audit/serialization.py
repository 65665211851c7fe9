"""Converts an audit's analyses and pools to safetensors, for another rank or a checkpoint."""

import json
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from ...codecs import Evidence
from ...core import Match

_DOCUMENT_TENSOR = "state.json"


def _iter_subclasses(cls: type[Any]) -> Iterator[type[Any]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _convert_lists(value: Any) -> Any:
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value


def serialize_state(state: Any) -> bytes:
    """Serialize JSON values that may contain arrays, matches, and evidence, of which the tensor fields are kept."""
    arrays: dict[str, np.ndarray] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Match):
            return {"$match": vars(value)}
        if isinstance(value, Evidence):
            attributes = {x.name: getattr(value, x.name) for x in fields(value)}  # type: ignore[arg-type]
            tensors = {name: item for name, item in attributes.items() if torch.is_tensor(item)}
            return {"$evidence": [type(value).__qualname__, {name: x.numpy(force=True) for name, x in tensors.items()}]}
        arrays[name := str(len(arrays))] = np.array(value, order="C")
        return {"$array": name}

    document = np.frombuffer(json.dumps(state, default=encode_value).encode(), np.uint8)
    return safetensors.numpy.save(arrays | {_DOCUMENT_TENSOR: document})


def deserialize_state(data: bytes) -> Any:
    """Invert `serialize_state`, with tensors on the CPU. No class is imported."""
    arrays = safetensors.numpy.load(data)

    def decode_value(value: dict[str, Any]) -> Any:
        match value:
            case {"$array": str(name)}:
                return arrays[name]
            case {"$match": dict(attributes)}:
                return Match(**{name: _convert_lists(item) for name, item in attributes.items()})
            case {"$evidence": [str(class_name), dict(tensors)]}:
                evidence_class = {x.__qualname__: x for x in _iter_subclasses(Evidence)}[class_name]
                return evidence_class(**{name: torch.tensor(x, device="cpu") for name, x in tensors.items()})
        return value

    return json.loads(arrays[_DOCUMENT_TENSOR].tobytes(), object_hook=decode_value)
