"""The analysis of images, which adds to `Scan` what is needed to search for and locate watermarks in a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.statistics import Alignments, Floats
from .base import Scan, select_items

type PilotSearch = Callable[[tuple[int, ...], Floats], list[Alignments]]
type Presence = Callable[[tuple[int, ...], Floats], Tensor]


@dataclass(frozen=True, kw_only=True)
class ImageScan(Scan):
    """An image decoder's lazy analysis of a batch. Each function takes item indices, and processes them together.

    Attributes:
        search_with_pilot: Also takes the model's signs, and returns the alignments at which they are most likely
            present. Attribution uses it in place of `search`.
        compute_presence: Also takes a payload for each index. Returns the correlation with its concept at the best
            alignment and the variance of that correlation, as `(indices, 2, rows, columns)`, in cells that divide
            the image evenly. Without it, a concept's region is the entire item.
        compute_direct_presence: The same without any transformation, which needs no search.
    """

    search_with_pilot: PilotSearch
    compute_presence: Presence | None = None
    compute_direct_presence: Presence | None = None

    @classmethod
    def from_scan(cls, scan: Scan) -> ImageScan:
        """Return an `ImageScan` unchanged. A plain `Scan` searches its evidence if it has any."""

        def search_with_pilot(indices: tuple[int, ...], pilot: Floats) -> list[Alignments]:
            if scan.get_evidence is None:
                return scan.search(indices)
            return [scan.get_evidence(index).search(pilot) for index in indices]

        if isinstance(scan, cls):
            return scan
        return cls(scan.logits, scan.search, scan.get_evidence, search_with_pilot=search_with_pilot)


class ItemCache:
    """Tensors with a batch axis, which are computed only for the items that are requested, and only once."""

    def __init__(self) -> None:
        self._positions, self._tensors = dict[int, int](), list[Tensor]()

    def get_tensors(
        self, indices: Sequence[int], compute: Callable[[tuple[int, ...]], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Return the tensors of the items at `indices`. `compute` gets all of the missing indices in one call."""
        if missing := tuple(sorted(set(indices) - self._positions.keys())):
            tensors = compute(missing)
            self._tensors = list(map(torch.cat, zip(self._tensors, tensors, strict=True)) if self._tensors else tensors)
            self._positions |= {index: position for position, index in enumerate(missing, len(self._positions))}
        positions = tuple(map(self._positions.__getitem__, indices))
        return [select_items(tensor, positions) for tensor in self._tensors]
