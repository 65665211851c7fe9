"""The hypothesis test that turns logits into a verdict with a bounded false-positive rate."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import statistics
from .attribution import Attribution, Match
from .codebook import Codebook
from .errors import ProvenanceError
from .keys import Key, unpack_signs
from .statistics import Alignments, Floats, Indices, Ranking, Search, normalize_logits

DEFAULT_FPR = 1e-6
MAX_CONCEPTS_PER_FILE = 8

# The fraction of the false-positive rate that each test gets. The five fractions sum to 1.
_CONCEPT_DIRECT, _CONCEPT_SEARCHED, _MODEL_DIRECT, _MODEL_SEARCHED, _FULL_PAYLOAD = 0.6, 0.1, 0.1, 0.1, 0.1
# In a file that carries the model's watermark, reporting the model is not an error, so its fractions are unused.
_CONCEPT_ADDITIONAL = _MODEL_DIRECT + _MODEL_SEARCHED + _FULL_PAYLOAD
_TESTED_ALIGNMENT_COUNT, _MIXED_CANDIDATE_COUNT = 4, 25
_MAX_PEAK_COUNT, _MAX_PEAK_SIMILARITY = 8, 0.35
_MIN_PEAK_Z, _MIN_LIKELY_PEAK_Z = 3.5, 2.5  # noise reaches them about once in thousands of rows, and in a hundred


def merge_attributions(results: Sequence[Attribution], fpr: float, additional: Iterable[Match] = ()) -> Attribution:
    """Combine the results for the parts of a file, whose p-values must already be corrected for the number of parts.

    `additional` comes from `Detector.find_additional_concepts`. Those tests reuse the model's fraction of `fpr`, so
    they count only at rates at which `results` reject the hypothesis that the file is unmarked.
    """
    p_value = min(result.p_value for result in results)
    matches = [match for result in results for match in (*result.concepts, *result.candidates)]
    matches += [replace(match, p_value=max(match.p_value, p_value)) for match in additional]
    strongest: dict[str, Match] = {}
    for match in sorted(matches, key=lambda match: match.p_value):
        strongest.setdefault(match.name, match)
    model_id = next((result.model for result in results if result.model), None)
    return Attribution("attributed", model_id, p_value, list(strongest.values())).apply_threshold(fpr)


def check_fpr(fpr: float) -> None:
    """Raise a `ProvenanceError` unless `0 < fpr < 1`."""
    if not 0 < fpr < 1:
        raise ProvenanceError(f"fpr must lie between 0 and 1, got {fpr}")


class _PValues(dict[int, float]):
    """The lowest p-value of each concept that was tested in one item, by codebook index."""

    def add(self, indices: Iterable[int], p_values: Iterable[float]) -> None:
        for index, p_value in zip(indices, p_values, strict=True):
            self[index] = min(p_value, self.get(index, 1))

    def get_lowest(self) -> float:
        return min(self.values(), default=1)


@dataclass(frozen=True, eq=False)
class Detector:
    """Tests logits with the layout `[model || concept]` against the keyed codewords of one codebook.

    A concept is tested on the concept bits alone. Its signs are independent of the model's and of every other
    concept's, so the bound also covers attributing a marked file to the wrong concept. The codec and each latent
    decoder of the codebook get an equal fraction of the false-positive rate.
    """

    codebook: Codebook = field(repr=False)
    _key: Key
    model_bit_count: int
    concept_bit_count: int
    _rank_codewords: Ranking = field(default=statistics.rank_codewords, repr=False)

    @property
    def bit_count(self) -> int:
        """The length of a payload."""
        return self.model_bit_count + self.concept_bit_count

    @cached_property
    def model_signs(self) -> Floats:
        """The model's part of every payload."""
        packed = self._key.derive_bits(self.codebook.model_id, ["model"], self.model_bit_count)
        return unpack_signs(packed[0], self.model_bit_count)

    @cached_property
    def _packed_codewords(self) -> NDArray[np.uint8]:
        codes = (concept.code for concept in self.codebook.concepts)
        return self._key.derive_bits(self.codebook.model_id, codes, self.concept_bit_count)

    @cached_property
    def _codeword_columns(self) -> NDArray[np.uint64]:
        return np.ascontiguousarray(self._packed_codewords.view(np.uint64).T)

    def with_ranking(self, rank_codewords: Ranking) -> Self:
        """Return a detector that shares this one's codewords, and ranks them with `rank_codewords`, as on a GPU."""
        shared = {"model_signs": self.model_signs, "_codeword_columns": self._codeword_columns}
        vars(detector := copy.copy(self)).update(shared, _rank_codewords=rank_codewords)
        return detector

    def with_candidates(self, names: Iterable[str]) -> Self:
        """Return a detector that tests only the concepts `names`, with the corrections for the entire codebook."""
        candidates = np.array(sorted(set(map(self.codebook.index, names))), np.intp)

        def rank_candidates(directions: Floats, words: NDArray[np.uint64], count: int) -> Indices:
            return candidates[self._rank_codewords(directions, words.take(candidates, 1), min(count, len(candidates)))]

        return self.with_ranking(rank_candidates)

    def get_payloads(self, concepts: Sequence[Iterable[str]]) -> Floats:
        """Return the values to embed, as `(batch, bits)`. The concepts of one item get equal amplitudes.

        Args:
            concepts: For each item, the names of its concepts. Without any, its concept part is zero.
        """
        indices = [sorted({self.codebook.index(name) for name in names}) for names in concepts]
        counts, payloads = np.array(list(map(len, indices)), np.intp), np.zeros((len(indices), self.bit_count), "f4")
        signs = self._get_signs([index for item in indices for index in item])
        payloads[:, : self.model_bit_count] = self.model_signs
        starts, lengths = (counts.cumsum() - counts)[counts > 0], counts[counts > 0, None]
        payloads[counts > 0, self.model_bit_count :] = np.add.reduceat(signs, starts) / np.sqrt(lengths)
        return payloads

    def detect_batch(self, logits: Floats, *, fpr: float, search: Search | None = None) -> list[Attribution]:
        """Test each item's logits and, if no concept passes, its other alignments.

        Args:
            logits: The logits of the untransformed items, as `(batch, bits)`.
            fpr: The false-positive rate for each item.
            search: Called at most once, with the indices of the items in which no concept passes.

        Returns:
            A result for each item, which does not depend on the other items.
        """
        check_fpr(fpr)
        if logits.shape[1:] != (self.bit_count,):
            raise ProvenanceError(f"logits must have the shape (batch, {self.bit_count}), got {logits.shape}")
        p_values = self._test_concepts(list(logits[:, None]), _CONCEPT_DIRECT)
        model_p_values = self._test_model(logits, 1, _MODEL_DIRECT)
        indices = tuple(index for index, item in enumerate(p_values) if item.get_lowest() > fpr)
        if search and indices:
            direct, searched = [p_values[index] for index in indices], search(indices)
            rows, counts = zip(*map(self._select_model_row, searched), strict=True)
            searched_p_values = self._test_model(np.stack(rows), np.array(counts), _MODEL_SEARCHED)
            payload_p_values = self._test_payloads(logits[indices, :], direct)
            np.minimum.at(model_p_values, list(indices), np.minimum(searched_p_values, payload_p_values))
            # The model's signs select the rows. They are independent of every concept's signs, so a concept's
            # p-value is corrected for the selected rows only.
            best_rows = list(map(self.get_best_rows, searched))
            for item, further in zip(direct, self._test_concepts(best_rows, _CONCEPT_SEARCHED), strict=True):
                item.add(further.keys(), further.values())
        return [self._create_result(*item, fpr) for item in zip(p_values, model_p_values.tolist(), strict=True)]

    def score_model(self, rows: Floats) -> Floats:
        """Return the z-score of the model's signs in each row."""
        rows = rows[:, : self.model_bit_count]
        norms = np.sqrt(np.einsum("rb,rb->r", rows, rows))
        return np.einsum("rb,b->r", rows, self.model_signs) / np.where(norms > 0, norms, 1)

    def rank_alignments(self, alignments: Alignments) -> Indices:
        """Return the indices of all rows, by decreasing score of the model's signs unless they have a priority."""
        if alignments.test_counts is not None:
            return np.arange(len(alignments.test_counts))
        return np.argsort(-self.score_model(alignments.leading_logits))

    def get_best_rows(self, alignments: Alignments) -> Floats:
        """Return the complete rows in which `detect_batch` tests the concepts."""
        return alignments.get_rows(self.rank_alignments(alignments)[:_TESTED_ALIGNMENT_COUNT])

    def select_peaks(self, alignments: Alignments, logits: Floats, likely_row_count: int = 0) -> Indices:
        """Return the indices of the distinct alignments, other than that of `logits`, with a high model score.

        Each part of a concatenation or a mix has such an alignment. The selection uses no concept's signs.

        Args:
            alignments: The search results of one item.
            logits: The logits of that item, untransformed.
            likely_row_count: How many of the first rows are accepted at a lower threshold.
        """
        z = self.score_model(alignments.leading_logits)
        indices = np.flatnonzero(z > np.where(np.arange(len(z)) < likely_row_count, _MIN_LIKELY_PEAK_Z, _MIN_PEAK_Z))
        indices = indices[np.argsort(-z[indices])]
        # The rows around one peak have correlated noise. The rows of different peaks have only the signs in common.
        columns = slice(self.model_bit_count)
        noise = np.concatenate([logits[None, columns], alignments.leading_logits[indices, columns]])
        signs = self.model_signs * (noise != 0)
        amplitudes = (noise * signs).sum(axis=1) / np.count_nonzero(signs, axis=1).clip(1)
        noise = normalize_logits(noise - amplitudes[:, None] * signs)
        # `logits` may be slightly misaligned, so it does not replace a row with a clearly higher score.
        is_higher = z[indices] > self.score_model(logits[None])[0] + 0.5
        is_distinct = is_higher | (noise[1:] @ noise[0] < _MAX_PEAK_SIMILARITY)
        peaks: list[int] = []
        while is_distinct.any() and len(peaks) < _MAX_PEAK_COUNT:
            peaks.append(int(is_distinct.argmax()))
            is_distinct &= noise[1:] @ noise[1 + peaks[-1]] < _MAX_PEAK_SIMILARITY
            is_distinct[peaks[-1]] = False
        return indices[peaks]

    def find_additional_concepts(self, peak_logits: Floats) -> list[Match]:
        """Test the complete rows of `select_peaks`. The p-values are valid only after `merge_attributions`."""
        return self.find_additional_concepts_in_batch([peak_logits])[0]

    def find_additional_concepts_in_batch(self, peak_logits: Sequence[Floats]) -> list[list[Match]]:
        """Return the result of `find_additional_concepts` for each item."""
        return list(map(self._list_matches, self._test_concepts(peak_logits, _CONCEPT_ADDITIONAL)))

    def find_mixed_concepts(self, rows: Floats) -> list[Match]:
        """Test rows that sum many concepts' watermarks. It is an alternative to `find_additional_concepts`.

        Each of the best-scoring concepts is tested without the others, whose selection does not depend on its signs.
        """
        p_values, concept_count = _PValues(), len(self.codebook.concepts)
        test_count = self._count_tests(concept_count * len(rows), _CONCEPT_ADDITIONAL)
        for direction in normalize_logits(rows[:, self.model_bit_count :]) if concept_count else ():
            count = min(_MIXED_CANDIDATE_COUNT, int(np.count_nonzero(direction)) // 8 + 1)
            signs = self._get_signs(indices := self._rank_concepts(direction[None], count)[0])
            directions, others = np.broadcast_to(direction, signs.shape), signs * (1 - np.eye(len(signs)))[..., None]
            residual_p_values = statistics.compute_residual_p_values(directions, signs, others, test_count)
            p_values.add(indices.tolist(), residual_p_values.tolist())
        return self._list_matches(p_values)

    def _create_result(self, p_values: _PValues, model_p_value: float, fpr: float) -> Attribution:
        p_value, matches = min(model_p_value, p_values.get_lowest()), self._list_matches(p_values)
        return Attribution("attributed", self.codebook.model_id, p_value, matches).apply_threshold(fpr)

    def _get_signs(self, indices: Indices | list[int]) -> Floats:
        return unpack_signs(self._packed_codewords[indices], self.concept_bit_count)

    def _count_tests(self, hypothesis_count: ArrayLike, fpr_fraction: float) -> Floats:
        """Return the Bonferroni factor of a test that every decoder runs on `fpr_fraction` of the rate."""
        return np.asarray(hypothesis_count, np.float64) * ((1 + len(self.codebook.readers)) / fpr_fraction)

    def _list_matches(self, p_values: _PValues) -> list[Match]:
        ranked = sorted((p_value, index) for index, p_value in p_values.items() if p_value < 1)
        pairs = [(self.codebook.concepts[index], p_value) for p_value, index in ranked]
        return [Match(concept.name, p_value, concept.owner, concept.licence, concept.url) for concept, p_value in pairs]

    def _select_model_row(self, alignments: Alignments) -> tuple[Floats, float]:
        """Return the model's logits in the row that is likely to have the lowest p-value, and its hypothesis count."""
        rows, test_counts = alignments.leading_logits[:, : self.model_bit_count], alignments.test_counts
        if test_counts is None:
            return rows[self.score_model(rows).argmax()], len(rows)
        index = np.argmax(self.score_model(rows).clip(0) ** 2 / 2 - np.log(test_counts))
        return rows[index], test_counts[index]

    def _test_model(self, rows: Floats, hypothesis_counts: ArrayLike, fpr_fraction: float) -> Floats:
        directions = normalize_logits(rows[:, : self.model_bit_count])
        z = np.vecdot(directions, self.model_signs)
        return statistics.compute_p_value(directions, z, self._count_tests(hypothesis_counts, fpr_fraction))

    def _test_payloads(self, logits: Floats, candidates: Sequence[_PValues]) -> Floats:
        """Test both parts together, which may detect the model in a watermark too weak to identify its concept."""
        if not self.codebook.concepts:
            return np.ones(len(logits))
        directions, split = normalize_logits(logits), self.model_bit_count
        signs = self._get_signs(np.array(list(map(list, candidates))))
        z = np.einsum("rcb,rb->rc", signs, directions[:, split:]).max(axis=1)
        z += np.vecdot(directions[:, :split], self.model_signs)
        return statistics.compute_p_value(directions, z, self._count_tests(len(self.codebook.concepts), _FULL_PAYLOAD))

    def _rank_concepts(self, directions: Floats, count: int) -> Indices:
        """Return for each direction the codebook indices of up to `count` best-scoring concepts."""
        return self._rank_codewords(directions, self._codeword_columns, min(count, len(self.codebook.concepts)))

    def _test_concepts(self, items: Sequence[Floats], fpr_fraction: float) -> list[_PValues]:
        """Test the best-scoring concepts in every row of each item."""
        results, row_counts = [_PValues() for _ in items], list(map(len, items))
        if not (self.codebook.concepts and any(row_counts)):
            return results
        directions = normalize_logits(np.concatenate(items)[:, self.model_bit_count :])
        test_counts = self._count_tests(np.repeat(row_counts, row_counts) * len(self.codebook.concepts), fpr_fraction)
        indices = self._rank_concepts(directions, MAX_CONCEPTS_PER_FILE)
        p_values = statistics.compute_joint_p_values(directions, self._get_signs(indices), test_counts)
        owners = np.repeat(np.arange(len(items)), row_counts).tolist()
        for owner, row_indices, row_p_values in zip(owners, indices.tolist(), p_values.tolist(), strict=True):
            results[owner].add(row_indices, row_p_values)
        return results
