"""The analysis of audio, which adds to `Scan` what is needed to separate and locate several watermarks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..core.statistics import Alignments, Floats
from .base import Scan


class AudioAlignments(NamedTuple):
    """Alignments of one item, and the means to locate a payload in time.

    Attributes:
        alignments: The logits.
        compute_presence: `AudioScan.compute_presence` for this item and these rows.
    """

    alignments: Alignments
    compute_presence: Callable[[Tensor, int], Tensor] | None


class GuidedSearch(ABC):
    """A search of one item that depends on the model's signs, which are independent of every concept's.

    Attributes:
        best_alignments: The most probable alignments, with their `test_counts`.
    """

    best_alignments: AudioAlignments

    @abstractmethod
    def search_parts(self) -> AudioAlignments:
        """Return every time shift of the entire item, and then those of short windows, as for a concatenation."""

    @abstractmethod
    def search_residual(self, payload: Tensor) -> AudioAlignments:
        """Subtract the watermark of a `payload` of shape `(1, bits)`, and return every time shift of the remainder."""


@dataclass(frozen=True)
class AudioScan(Scan):
    """An audio decoder's lazy analysis of a batch. With a plain `Scan`, a concept's span is the entire region.

    Attributes:
        compute_presence: Takes an item's index, a payload `(1, bits)` and a row of `search`, where 0 is the
            untransformed item. Returns each frame's correlation with that payload, which has a mean of zero where the
            watermark is absent.
        search_guided: Takes an item's index and the model's signs. It replaces `search`, and covers more edits.
    """

    compute_presence: Callable[[int, Tensor, int], Tensor] | None = None
    search_guided: Callable[[int, Floats], GuidedSearch] | None = None

    @classmethod
    def from_scan(cls, scan: Scan, compute_presence: Callable[[int, Tensor, int], Tensor] | None = None) -> AudioScan:
        """Return an `AudioScan` unchanged, and extend a plain `Scan` with `compute_presence`."""
        return scan if isinstance(scan, cls) else cls(scan.logits, scan.search, compute_presence=compute_presence)
