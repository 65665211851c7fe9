"""The accumulated evidence of an audit under one key, and its tests."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...codecs import Evidence
from ...core import Attribution, Detector, Key, Match, merge_attributions
from ...core.statistics import Alignments, Floats, normalize_logits
from ..handlers import OutputAnalysis

NULL_KEY_COUNT = 20
_MAX_NULL_KEY_CONCEPTS = 1000
# The fractions of the false-positive rate. Where only the first test applies, it gets all of the rate.
_POOLED_FRACTION, _MIRRORED_FRACTION, _ALIGNED_FRACTION, _SINGLE_FRACTION = 0.6, 0.2, 0.1, 0.1
_STATE_FIELDS = ("output_count", "logits", "aligned_logits", "evidence", "matches")


def _compress_logits(logits: Floats) -> Floats:
    """Limit each bit's weight: a model learns some bits far better than others, and has biases."""
    magnitudes = np.abs(logits[logits != 0])
    return np.tanh(logits / np.median(magnitudes)) if len(magnitudes) else logits


def _test_row(detector: Detector, logits: Floats, alignments: Alignments | None, fpr: float) -> Attribution:
    (result,) = detector.detect_batch(logits[None], fpr=fpr, search=(lambda _: [alignments]) if alignments else None)
    if result.verdict == "not-found":
        return result
    rows = [
        logits[None],
        *([detector.get_best_rows(alignments)] if alignments else []),
    ]
    return merge_attributions([result], fpr, detector.find_mixed_concepts(np.concatenate(rows)))


class Pool:
    """Accumulates the analyses of outputs in constant memory.

    The bound holds however similar the outputs are: their sum is independent of any codeword that was absent from the
    model's training data.
    """

    def __init__(self, detector: Detector, key: Key) -> None:
        codebook = detector.codebook.replace(concepts=detector.codebook.concepts[:_MAX_NULL_KEY_CONCEPTS])
        bit_counts = detector.model_bit_count, detector.concept_bit_count
        self._null_detectors = [Detector(codebook, key.derive_null_key(i), *bit_counts) for i in range(NULL_KEY_COUNT)]
        self._detector, self._output_count = detector, 0
        self._logits: Floats = np.zeros(())
        self._aligned_logits: Floats = np.zeros(())
        self._evidence: Evidence | None = None
        self._matches: dict[str, Match] = {}

    def add_output(self, analysis: OutputAnalysis) -> None:
        """Add one distinct output."""
        parts = np.split(analysis.logits, [self._detector.model_bit_count], axis=1)
        self._logits = self._logits + np.hstack([normalize_logits(part) for part in parts])
        self._output_count += 1
        if analysis.aligned_logits is not None:
            self._aligned_logits = self._aligned_logits + analysis.aligned_logits
        if analysis.evidence is not None:
            self._evidence = self._evidence.add(analysis.evidence) if self._evidence else analysis.evidence
        for match in analysis.matches:
            if match.p_value < self._matches.setdefault(match.name, replace(match, regions=())).p_value:
                self._matches[match.name] = replace(match, regions=())

    def get_state(self) -> dict[str, Any]:
        """Return what the outputs have contributed. It contains no key."""
        return {name: getattr(self, f"_{name}") for name in _STATE_FIELDS}

    def set_state(self, state: dict[str, Any]) -> None:
        """Continue from the result of `get_state`."""
        for name in _STATE_FIELDS:
            setattr(self, f"_{name}", state[name])

    def test_outputs(self, fpr: float) -> tuple[Attribution, list[float]]:
        """Return the result for the outputs so far, and the p-value of the pooled tests under each null key."""
        tests = self._list_tests()

        def run_tests(detector: Detector) -> list[Attribution]:
            return [
                _test_row(detector, logits, alignments, fpr / count).apply_bonferroni(count)
                for logits, alignments, count in tests
            ]

        results, test_count = run_tests(self._detector), self._output_count / _SINGLE_FRACTION
        for match in self._matches.values():
            single = Attribution("attributed", self._detector.codebook.model_id, match.p_value, [match])
            results.append(single.apply_bonferroni(test_count))
        null_p_values = [min(result.p_value for result in run_tests(detector)) for detector in self._null_detectors]
        return merge_attributions(results, fpr), null_p_values

    def _list_tests(self) -> list[tuple[Floats, Alignments | None, float]]:
        """Return each pooled test's logits, alignments and Bonferroni factor. The detector counts the decoders."""
        split, pilot = self._detector.model_bit_count, self._detector.model_signs
        rows = np.hstack([np.apply_along_axis(_compress_logits, 1, x) for x in np.split(self._logits, [split], axis=1)])
        test_count = len(rows) / (1 + len(self._detector.codebook.readers))  # audio has a further row
        if not self._aligned_logits.ndim:
            return [(row, None, test_count) for row in rows]
        alignments = self._evidence.search(pilot) if self._evidence else None
        tests = [(row, None if index else alignments, test_count / _POOLED_FRACTION) for index, row in enumerate(rows)]
        tests += [(row, None, 1 / _ALIGNED_FRACTION) for row in self._aligned_logits]
        if self._evidence:  # a model that was trained with random flips has both orientations in every output
            mirrored = self._evidence.add(self._evidence.flip()).search(pilot)
            tests.append((np.zeros_like(rows[0]), mirrored, 1 / _MIRRORED_FRACTION))
        return tests
