"""The agreement between the concepts that the watermarks credit and those that a classifier finds in the content."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import Attribution, ProvenanceError
from .classifier import ContentClassifier
from .quality import compute_standard_error

_MIN_RECALL = 0.5


@dataclass(frozen=True)
class Agreement:
    """Whether the credited concepts match the content of generated samples.

    Attributes:
        kappa: Cohen's kappa between the credited concepts and the classifier's: 0 by chance, and 1 if they are equal.
        kappa_error: Its jackknife standard error.
        sample_count: The number of samples that are attributed to a concept that the classifier knows.
        classifier_accuracy: The classifier's leave-one-out accuracy on unmarked training data.
        classifier_kappa: The same as a kappa, which is about the highest `kappa` that can be measured.
        classifier_example_count: The number of those training examples.
        indistinct_concepts: The concepts that the classifier finds in under half of their own training examples.
    """

    kappa: float
    kappa_error: float
    sample_count: int
    classifier_accuracy: float
    classifier_kappa: float
    classifier_example_count: int
    indistinct_concepts: list[str]

    def get_summary_metrics(self) -> dict[str, float]:
        """Return the metrics of a model card, under their keys in card.json."""
        metrics = {"content agreement kappa": self.kappa, "content agreement samples": self.sample_count}
        return metrics | {"content classifier accuracy": self.classifier_accuracy}

    def to_dict(self) -> dict[str, Any]:
        """Return the `agreement` entry of report.json."""
        return asdict(self)


def compute_kappa(first: Tensor, second: Tensor) -> tuple[float, Tensor]:
    """Compute the kappa of two indicator matrices `(samples, concepts)`, pooled over the concepts.

    With one concept in each row, this is Cohen's kappa. It is 0 if both matrices repeat one and the same row.

    Returns:
        The kappa, and its leave-one-out value for each sample.
    """

    def compute_from_sums(mismatches: Tensor, first_sums: Tensor, second_sums: Tensor, count: int) -> Tensor:
        expected = (first_sums + second_sums - 2 * first_sums * second_sums / count).sum(dim=-1)
        return torch.where(expected > 0, 1 - mismatches / expected, 0)

    mismatches, first_sums, second_sums = (first != second).sum(dim=1), first.sum(dim=0), second.sum(dim=0)
    kappa = compute_from_sums(mismatches.sum(), first_sums, second_sums, len(first))
    remainders = mismatches.sum() - mismatches, first_sums - first, second_sums - second
    return float(kappa), compute_from_sums(*remainders, len(first) - 1)


def measure_agreement(classifier: ContentClassifier, features: Tensor, results: Sequence[Attribution]) -> Agreement:
    """Compare the attribution `results` of samples with the `classifier`'s predictions for their `features`.

    A sample counts with its strongest concepts, up to as many as one training example has.

    Raises:
        ProvenanceError: Fewer than two samples are attributed to a concept that `classifier` knows.
    """
    targets, held_out = classifier.targets, classifier.held_out_predictions
    limit = int(targets.sum(dim=1).max())
    credited = classifier.encode_labels([tuple(result.embedded_names[:limit]) for result in results])
    is_attributed = credited.any(dim=1)
    if (sample_count := int(is_attributed.sum())) < 2:
        raise ProvenanceError(f"it needs 2 samples that are attributed to a concept of the data, got {sample_count}")
    kappa, leave_one_out = compute_kappa(
        credited[is_attributed], classifier.predict_indicators(features[is_attributed])
    )
    recalls = ((targets * held_out).sum(dim=0) / targets.sum(dim=0)).tolist()
    return Agreement(
        kappa=kappa,
        kappa_error=compute_standard_error(leave_one_out),
        sample_count=sample_count,
        classifier_accuracy=float((targets == held_out).all(dim=1).double().mean()),
        classifier_kappa=compute_kappa(targets, held_out)[0],
        classifier_example_count=len(targets),
        indistinct_concepts=[name for name, x in zip(classifier.concepts, recalls, strict=True) if x < _MIN_RECALL],
    )
