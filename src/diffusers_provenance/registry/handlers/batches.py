"""Validates the concepts of a batch, and returns results in the batch's container type."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import ProvenanceError


def is_array(source: object) -> bool:
    """Return whether `source` is a NumPy array or a tensor."""
    return isinstance(source, Tensor | np.ndarray)


def stack_like(items: Iterable[Any], batch: Any) -> Any:
    """Return `items` as an array or a tensor if `batch` is one, and otherwise as a list."""
    if not is_array(batch):
        return list(items)
    stack: Any = torch.stack if isinstance(batch, Tensor) else np.stack
    return stack(list(items)) if len(batch) else batch


def list_names(concept: str | Sequence[str]) -> list[str]:
    """Convert a name, or several names, to a list."""
    return [concept] if isinstance(concept, str) or not isinstance(concept, Iterable) else list(concept)


def check_concept_count(concepts: object, item_count: int | None = None) -> None:
    """Raise a `ProvenanceError` unless `concepts` is a sequence of entries, with `item_count` of them if specified."""
    if isinstance(concepts, str) or not isinstance(concepts, Sequence | np.ndarray):
        raise ProvenanceError(
            "concepts must be a list with one entry (a name or a list of names) for each item, "
            f"got a {type(concepts).__name__}; mark(sources, name) puts the same concept on every item"
        )
    if item_count not in (None, len(concepts)):
        raise ProvenanceError(f"concepts must have one entry for each of the {item_count} items, got {len(concepts)}")


def describe_ambiguous_names(batch: Any) -> str:
    """Return the error message for a call of `mark` with as many names as `batch` has items."""
    channel_advice = "; pass one multichannel clip as (samples, channels)" if getattr(batch, "ndim", 0) == 2 else ""
    return (
        f"mark got {len(batch)} items and {len(batch)} concept names, which is ambiguous: use "
        f"mark_batch(sources, names) for one concept on each item, or mark_batch(sources, [names] * {len(batch)}) "
        f"for all of the concepts on each item{channel_advice}"
    )
