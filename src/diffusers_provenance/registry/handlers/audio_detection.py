"""What one decoder detects in one region of audio."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...codecs import AudioAlignments, AudioScan, Decoder, GuidedSearch
from ...codecs.audio import PERIOD
from ...core import Attribution, Detector, Match
from ...core.statistics import Alignments, Floats, Indices, normalize_logits
from .spans import has_gap, score_frames

_DOMINANT_SIMILARITY = 0.7  # the cosine similarity of logits and payload is 0.6 to 0.9 in an unedited file
_MIN_ALIGNMENT_Z = 6.0  # for each alignment of a concept after its strongest
_GUIDED_ROW_COUNT, _RESIDUAL_ROW_COUNT, _LOCATED_ROW_COUNT = 3, 2, 32


class _Row(NamedTuple):
    """The complete logits of one alignment, and a function from a payload to its presence in each frame."""

    logits: Floats
    compute_presence: Callable[[Tensor], Tensor] | None


def _select_rows(source: AudioAlignments, indices: Indices) -> list[_Row]:
    if not len(indices):
        return []
    rows = zip(indices.tolist(), source.alignments.get_rows(indices), strict=True)
    if (compute := source.compute_presence) is None:
        return [_Row(logits, None) for _, logits in rows]

    def bind_row(index: int) -> Callable[[Tensor], Tensor]:
        return lambda payload: compute(payload, index)

    return [_Row(logits, bind_row(index)) for index, logits in rows]


def _stack_logits(rows: list[_Row]) -> Floats:
    return np.stack([row.logits for row in rows])


class AudioDetection:
    """The detection state of the item at `index` of a scanned batch. `detect_regions` creates it.

    Attributes:
        result: The result of `Detector.detect_batch`, without a search until `search_best_alignments` is called.
        additional: The concepts that `search_peaks` found at other alignments.
    """

    def __init__(
        self, detector: Detector, scan: AudioScan, index: int, mel: Tensor, fpr: float, result: Attribution
    ) -> None:
        self._detector, self._scan, self._index, self._mel, self._fpr = detector, scan, index, mel, fpr
        self._compute_presence = scan.compute_presence and partial(scan.compute_presence, index)
        identity = AudioAlignments(Alignments.from_logits(scan.logits[index, None]), self._compute_presence)
        self._rows = _select_rows(identity, np.zeros(1, np.intp))  # the identity, and then the peaks
        self._searches: list[AudioAlignments] = []
        self._scores: dict[str, Floats] | None = None
        self.result, self.additional = result, list[Match]()

    def search_best_alignments(self) -> None:
        """Complete `result` with the alignment search, unless a concept passes in the untransformed item."""
        if not self.result.concepts:
            logits, alignments = self._scan.logits[self._index, None], self._search.alignments
            (self.result,) = self._detector.detect_batch(logits, fpr=self._fpr, search=lambda _: [alignments])
            self._searches, self._scores = [self._search], None

    def search_peaks(self) -> None:
        """Test the concepts at every distinct alignment of the model's watermark, as in a concatenation or a mix."""
        detector, identity = self._detector, self._rows[0].logits
        self._searches, self._scores = [self._search], None
        if (guided := self._guided_search) is None:
            peaks = _select_rows(self._search, detector.select_peaks(self._search.alignments, identity))
        else:
            self._searches.append(parts := guided.search_parts())
            peaks = self._rank_rows(self._search, _GUIDED_ROW_COUNT)
            peaks += _select_rows(parts, detector.select_peaks(parts.alignments, identity, PERIOD))
            # Cancelling the strongest concept uses only its signs, which are independent of every other concept's.
            for match in self.result.concepts[:1]:
                peaks += self._rank_rows(guided.search_residual(self._get_payload(match.name)), _RESIDUAL_ROW_COUNT)
        if peaks:
            self._rows += peaks
            self.additional = detector.find_additional_concepts(_stack_logits(peaks))

    def get_aligned_logits(self) -> Floats:
        """Return the best alignment's normalized logits, without the model's bits, which selected it."""
        logits = self._rank_rows(self._search, 1)[0].logits.copy()
        logits[: self._detector.model_bit_count] = 0
        return normalize_logits(logits)

    def is_dominant(self) -> bool:
        """Return whether the detected concepts explain so much of the logits that no other watermark is detectable."""
        if not (names := self._list_names()):
            return False
        logits = _stack_logits(self._rows)
        payloads = normalize_logits(self._detector.get_payloads([names]) * (logits != 0))
        return bool((normalize_logits(logits) * payloads).sum(axis=1).max() >= _DOMINANT_SIMILARITY)

    def locate_concepts(self) -> dict[str, Floats]:
        """Return for each detected concept the result of `score_frames`, combined over its alignments."""
        if not (names := self._list_names()):
            return {}
        if self._scores is None:
            # Two excerpts of one clip have correlated noise, so only one of them is a peak.
            ranked = [row for search in self._searches for row in self._rank_rows(search, _LOCATED_ROW_COUNT)]
            self._scores = {name: self._locate_concept(name, self._rows + ranked) for name in names}
        return self._scores

    def _list_names(self) -> list[str]:
        return sorted({match.name for match in [*self.result.concepts, *self.additional] if match.p_value <= self._fpr})

    def _locate_concept(self, name: str, rows: list[_Row]) -> Floats:
        payload, split, scores = self._get_payload(name), self._detector.model_bit_count, np.zeros(self._mel.shape[2])
        z = normalize_logits(_stack_logits(rows)[:, split:]) @ self._detector.get_payloads([[name]])[0, split:]
        payload[:, :split] = 0  # every concept has the same model bits
        for index in np.argsort(-z):
            if (compute_presence := rows[index].compute_presence) is None:
                return np.ones(len(scores))
            if (mask := scores > 0).any() and (z[index] < _MIN_ALIGNMENT_Z or not has_gap(mask)):
                break
            presence = compute_presence(payload).cpu().numpy()
            # A side lobe of an earlier alignment gets its score from the frames that are already in `mask`.
            if not mask.any() or presence[~mask].sum() > 2 * presence[mask].sum():
                scores += score_frames(presence, mask)
        return scores

    @cached_property
    def _guided_search(self) -> GuidedSearch | None:
        return self._scan.search_guided(self._index, self._detector.model_signs) if self._scan.search_guided else None

    @cached_property
    def _search(self) -> AudioAlignments:
        if self._guided_search:
            return self._guided_search.best_alignments
        return AudioAlignments(self._scan.search((self._index,))[0], self._compute_presence)

    def _get_payload(self, name: str) -> Tensor:
        return torch.from_numpy(self._detector.get_payloads([[name]])).to(self._mel.device)

    def _rank_rows(self, source: AudioAlignments, count: int) -> list[_Row]:
        return _select_rows(source, self._detector.rank_alignments(source.alignments)[:count])


def detect_regions(detector: Detector, decoder: Decoder, batch: Tensor, fpr: float) -> list[AudioDetection]:
    """Test untransformed regions of shape `(batch, 1, frames, mels)`."""
    scan = AudioScan.from_scan(decoder.scan(batch))
    results = detector.detect_batch(scan.logits, fpr=fpr)
    return [AudioDetection(detector, scan, index, batch, fpr, result) for index, result in enumerate(results)]
