"""Counts of attribution results against the ground truth."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, Self

from ..core import Attribution, Label, compute_concept_code
from ..core.statistics import compute_binomial_interval

type GroundTruth = str | Label | None

_REPORT_KEYS = ("right", "wrong", "unlabelled", "not_found", "model_only", "several")  # of the fields, in order


@dataclass
class AttributionCounts:
    """The number of files with each attribution outcome. The first four counts sum to `total`.

    Attributes:
        correct_count: Files attributed to all their concepts and to no other.
        incorrect_count: Files attributed to a concept that is not theirs.
        unlabelled_count: Attributed files that have no ground truth.
        not_found_count: Files in which no concept, or only some of their concepts, was detected.
        model_only_count: Those of `not_found_count` whose verdict is `model-only`.
        multi_concept_count: Files attributed to more than one concept.
    """

    correct_count: int = 0
    incorrect_count: int = 0
    unlabelled_count: int = 0
    not_found_count: int = 0
    model_only_count: int = 0
    multi_concept_count: int = 0

    @classmethod
    def from_outcomes(cls, outcomes: Iterable[tuple[GroundTruth, Attribution]]) -> Self:
        """Count pairs of the expected concepts and a result."""
        counts = cls()
        for expected, result in outcomes:
            counts.add(expected, result)
        return counts

    def add(self, expected: GroundTruth, result: Attribution) -> None:
        """Count one file, whose concepts are `expected`."""
        detected_codes = set(map(compute_concept_code, result.embedded_names))
        expected_codes = set(map(compute_concept_code, [expected] if isinstance(expected, str) else expected or ()))
        self.multi_concept_count += len(detected_codes) > 1
        if not detected_codes or detected_codes < expected_codes:
            self.not_found_count += 1
            self.model_only_count += result.verdict == "model-only"
        elif not expected_codes:
            self.unlabelled_count += 1
        elif detected_codes == expected_codes:
            self.correct_count += 1
        else:
            self.incorrect_count += 1

    @property
    def total(self) -> int:
        """The number of files."""
        return self.correct_count + self.incorrect_count + self.unlabelled_count + self.not_found_count

    @property
    def attribution_rate(self) -> float:
        """The fraction of files that are attributed, excluding those attributed incorrectly."""
        return (self.correct_count + self.unlabelled_count) / max(self.total, 1)

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `attribution_rate`."""
        return compute_binomial_interval(self.correct_count + self.unlabelled_count, self.total)

    def get_summary_metrics(self, fpr: float) -> dict[str, float]:
        """Return the metrics of a model card, under their keys in card.json."""
        rates = {"share attributed": self.attribution_rate, "share wrong": self.incorrect_count / max(self.total, 1)}
        return rates | {"samples": self.total, "false-alarm rate": fpr}

    def to_dict(self) -> dict[str, Any]:
        """Return the counts under their keys in report.json."""
        counts = dict(zip(_REPORT_KEYS, astuple(self), strict=True))
        return {"total": self.total, **counts, "share": self.attribution_rate, "interval": self.confidence_interval}


def count_by_concept(outcomes: Iterable[tuple[Label, Attribution]]) -> dict[str, AttributionCounts]:
    """Count pairs of a label and a result. A file with several concepts is in the counts of each."""
    counts = defaultdict[str, AttributionCounts](AttributionCounts)
    for label, result in outcomes:
        for name in label:
            counts[name].add(label, result)
    return dict(counts)


@dataclass(frozen=True)
class ModelCounts:
    """The outcomes of files that must show the model, and need not credit any concept.

    Attributes:
        total: The number of files.
        model_count: The files in which the model was detected.
        attributed_count: Those of `model_count` that also credit a concept.
    """

    total: int
    model_count: int
    attributed_count: int

    @classmethod
    def from_results(cls, results: Iterable[Attribution]) -> Self:
        """Count the verdicts of `results`."""
        verdicts = Counter(result.verdict for result in results)
        return cls(verdicts.total(), verdicts.total() - verdicts["not-found"], verdicts["attributed"])

    @property
    def model_rate(self) -> float:
        """The fraction of files that show the model."""
        return self.model_count / max(self.total, 1)

    def to_dict(self) -> dict[str, Any]:
        """Return the counts under their keys in report.json."""
        counts = {"total": self.total, "model": self.model_count, "attributed": self.attributed_count}
        return counts | {"share": self.model_rate, "interval": compute_binomial_interval(self.model_count, self.total)}
