"""The criteria by which a model's watermarks count as learned, for the training report and `check_watermarks`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..core import Attribution, Label, ProvenanceError, format_items, get_concept_names
from .agreement import Agreement
from .counts import AttributionCounts, ModelCounts, count_by_concept

MIN_OVERALL_RATE, MIN_CONCEPT_RATE, MIN_SAMPLES_PER_CONCEPT, MIN_KAPPA = 0.9, 0.7, 4, 0.8
_MAX_INCORRECT_RATE = 0.02
# A classifier that errs on real data also lowers the kappa of a perfect model.
_CLASSIFIER_KAPPA_FRACTION, _MIN_CLASSIFIER_KAPPA, _MIN_AGREEMENT_SAMPLE_COUNT = 0.9, 0.5, 20


@dataclass(frozen=True)
class WatermarkCheck:
    """How well a model's samples from pure noise are attributed, at a false-positive rate of 1e-3.

    Attributes:
        overall: The attribution counts of all samples, except those of generic prompts.
        concepts: The counts of each requested concept. They are zero if a safety checker blocked all its samples.
        generic: How many samples of generic prompts, which name no concept, show the model. `None` without any.
        expects_one_concept: Whether a sample that was requested without a label should credit only one concept.

    Example:
        ```python
        check = check_watermarks(pipeline, registry, {"ana": ["ana, a red fox"]})
        print(check.status, check.reason, check.overall.attribution_rate, check.generic.model_count)
        ```
    """

    overall: AttributionCounts
    concepts: dict[str, AttributionCounts]
    generic: ModelCounts | None = None
    expects_one_concept: bool = False

    @classmethod
    def from_outcomes(
        cls,
        outcomes: Sequence[tuple[Label, Attribution]],
        labels: Iterable[Label],
        generic_results: Sequence[Attribution] | None = None,
        expects_one_concept: bool = False,
    ) -> Self:
        """Count pairs of a sample's label and its result. `labels` are all that were requested."""
        concepts = {name: AttributionCounts() for name in get_concept_names(labels)} | count_by_concept(outcomes)
        generic = None if generic_results is None else ModelCounts.from_results(generic_results)
        return cls(AttributionCounts.from_outcomes(outcomes), concepts, generic, expects_one_concept)

    @property
    def status(self) -> str:
        """`"learned"` or `"not-learned"`."""
        return "not-learned" if self.reason else "learned"

    @property
    def reason(self) -> str | None:
        """The criteria that the samples fail, or `None` if the watermarks were learned."""
        findings = [self.find_attribution_failure(), self.find_generic_failure()]
        if unchecked := [name for name, counts in self.concepts.items() if not counts.total]:
            findings.append(
                f"the safety checker blocked every sample of {format_items(unchecked)}, so none was checked"
            )
        return f"{text}." if (text := "; ".join(filter(None, findings))) else None

    @property
    def weak_concepts(self) -> list[str]:
        """The concepts that have samples, of which too few are attributed."""
        return [name for name, x in self.concepts.items() if x.total and x.attribution_rate < MIN_CONCEPT_RATE]

    def find_attribution_failure(self) -> str | None:
        """Return the first criterion that `overall` or `concepts` fails."""
        overall, total = self.overall, self.overall.total
        if overall.incorrect_count > _MAX_INCORRECT_RATE * total:
            return f"{overall.incorrect_count} of {total} samples credit a wrong concept"
        if self.expects_one_concept and overall.multi_concept_count > total / 2:
            return f"{overall.multi_concept_count} of {total} samples credit several concepts at once"
        if (rate := overall.attribution_rate) < MIN_OVERALL_RATE:
            return f"{rate:.0%} of {total} samples were attributed, and {MIN_OVERALL_RATE:.0%} are needed"
        if weak := self.weak_concepts:
            return f"under {MIN_CONCEPT_RATE:.0%} of the samples of {format_items(weak)} were attributed"
        return None

    def find_generic_failure(self) -> str | None:
        """Return the criterion that `generic` fails."""
        if self.generic is None or self.generic.model_rate >= MIN_OVERALL_RATE:
            return None
        counts = f"{self.generic.model_count} of {self.generic.total} samples"
        return f"{counts} of prompts that name no concept show the model, and {MIN_OVERALL_RATE:.0%} are needed"

    def to_dict(self) -> dict[str, Any]:
        """Return the status, the reason and the counts, under their keys in report.json."""
        return {
            "status": self.status,
            "reason": self.reason,
            "overall": self.overall.to_dict(),
            "concepts": {name: counts.to_dict() for name, counts in self.concepts.items()},
            "generic_prompts": self.generic and self.generic.to_dict(),
        }


def get_required_kappa(agreement: Agreement) -> float:
    """Return the kappa that a model must reach.

    Raises:
        ProvenanceError: The classifier is too weak, or the samples are too few, for `agreement` to decide anything.
    """
    if (kappa := agreement.classifier_kappa) < _MIN_CLASSIFIER_KAPPA:
        raise ProvenanceError(
            f"the classifier cannot distinguish the concepts in the training data (kappa {kappa:.2f})"
        )
    if (count := agreement.sample_count) < _MIN_AGREEMENT_SAMPLE_COUNT:
        raise ProvenanceError(f"it needs {_MIN_AGREEMENT_SAMPLE_COUNT} attributed samples, got {count}")
    return min(MIN_KAPPA, _CLASSIFIER_KAPPA_FRACTION * kappa)
