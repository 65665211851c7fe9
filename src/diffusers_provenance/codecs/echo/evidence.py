"""What the echo codec's search needs from an image, or from a pool of images."""

from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.statistics import Alignments, Floats
from ..base import Evidence
from . import polar
from .search import Peaks, find_peaks

_ORIENTED_ROW_COUNT = 3


def _select_rows(oriented: Tensor, peaks: Peaks, pilot: Tensor) -> list[Alignments]:
    """Return the peaks and the best rows of `oriented` `(batch, rows, bits)`. The two share the rate equally."""
    scores = (F.normalize(oriented[..., : len(pilot)], dim=2) * pilot).sum(dim=2)
    best = oriented.take_along_dim(scores.topk(_ORIENTED_ROW_COUNT).indices[..., None], dim=1)
    best = torch.cat([best[..., : len(pilot)], best, torch.full_like(best[..., :1], oriented.shape[1])], dim=2)
    searched = torch.cat([peaks.model_logits, peaks.logits, peaks.test_counts[..., None]], dim=2)
    items = torch.cat([best[:, :1], searched, best[:, 1:]], dim=1).cpu().numpy()  # the best row of each comes first
    return [Alignments(x[:, : len(pilot)], x[:, len(pilot) : -1].__getitem__, 2 * x[:, -1]) for x in items]


def list_alignments(oriented_logits: Tensor, spectrum: Tensor, peaks: Peaks | None, pilot: Tensor) -> list[Alignments]:
    """Return the search results of a batch of `EchoEvidence`'s fields. An empty spectrum gets no part of the rate."""
    oriented = oriented_logits.flatten(1, 2)
    has_spectrum = spectrum.flatten(1).any(dim=1).tolist() if peaks else [False] * len(oriented)
    results = _select_rows(oriented, peaks, pilot) if peaks else []
    if all(has_spectrum):
        return results
    rows = oriented.cpu().numpy()
    return [results[index] if flag else Alignments.from_logits(rows[index]) for index, flag in enumerate(has_spectrum)]


@dataclass(frozen=True, eq=False)
class EchoEvidence(Evidence):
    """The evidence of every layout of the echo.

    Attributes:
        oriented_logits: Logits of unit length at fixed sizes, as `(sizes, 8 orientations, bits)`. Those of a size that
            does not apply are zero.
        spectrum: The polar spectrum, without a batch axis.
    """

    oriented_logits: Tensor
    spectrum: Tensor

    @override
    def add(self, other: EchoEvidence) -> EchoEvidence:
        return EchoEvidence(self.oriented_logits + other.oriented_logits, self.spectrum + other.spectrum)

    @override
    def flip(self) -> EchoEvidence:
        # The orientations alternate in the sign of the horizontal lag, and a flip maps an angle to pi minus that angle.
        oriented_logits = self.oriented_logits.unflatten(1, (-1, 2)).flip(2).flatten(1, 2)
        return EchoEvidence(oriented_logits, self.spectrum.flip(-1).roll(polar.ANGLE_COUNT // 2 + 1, -1))

    @override
    def search(self, pilot: Floats) -> Alignments:
        spectrum, signs = self.spectrum[None], self.spectrum.new_tensor(pilot)
        peaks = find_peaks(spectrum, signs) if spectrum.any() else None
        return list_alignments(self.oriented_logits[None], spectrum, peaks, signs)[0]
