"""DualMark's Dual Attribution Benchmark: model and concept detection in generated audio, under attacks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import mean
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from ..core import Attribution, Label, get_concept_names, track_progress
from ..media.audio.reading import load_audio
from ..registry import Registry
from ..runtime import map_ordered
from .attacks.audio import AUDIO_ATTACKS, AudioAttack
from .files import NO_ATTACK
from .sampling import Sample

type _Samples = Sequence[Sample]
type _Condition = Callable[[Registry, Sample], Attribution]


class BenchmarkScores(TypedDict):
    """The scores of one condition, in [0, 1]. "Origin" is the paper's term for a concept.

    Attributes:
        model: The accuracy, F1 and recall of detecting the model.
        origin: The AUC, F1 and recall of detecting a concept, averaged over the concepts.
        origins: The same scores for each concept.
    """

    model: dict[str, float]
    origin: dict[str, float]
    origins: dict[str, dict[str, float]]


def compute_decision_scores(targets: ArrayLike, predictions: ArrayLike) -> dict[str, float]:
    """Return the accuracy, F1 and recall of boolean predictions. A ratio with a zero denominator is 0."""
    targets, predictions = np.asarray(targets, bool), np.asarray(predictions, bool)
    true_positive_count = int((targets & predictions).sum())
    return {
        "accuracy": float((targets == predictions).mean()),
        "F1": 2 * true_positive_count / max(int(targets.sum() + predictions.sum()), 1),
        "recall": true_positive_count / max(int(targets.sum()), 1),
    }


def compute_auc(targets: ArrayLike, scores: ArrayLike) -> float:
    """Return the area under the ROC curve, in which a tie counts as half; 0.5 if either class is empty."""
    targets, scores = np.asarray(targets, bool), np.asarray(scores, float)
    pair_count = int(targets.sum() * (~targets).sum())
    return float(stats.mannwhitneyu(scores[targets], scores[~targets]).statistic) / pair_count if pair_count else 0.5


def _compute_scores(labels: Sequence[Label | None], results: Sequence[Attribution]) -> BenchmarkScores:
    """A label of `None` is a negative. The AUC ranks by p-value, so all undetected concepts tie."""
    origins = {}
    for name in get_concept_names(filter(None, labels)):
        targets = [name in (label or ()) for label in labels]
        p_values = np.array([next((m.p_value for m in x.concepts if name in m.embedded_names), 1) for x in results])
        scores = compute_decision_scores(targets, p_values < 1)
        origins[name] = {"AUC": compute_auc(targets, -p_values), "F1": scores["F1"], "recall": scores["recall"]}
    predictions = [result.verdict != "not-found" for result in results]
    model = compute_decision_scores([label is not None for label in labels], predictions)
    means = {key: mean(scores[key] for scores in origins.values()) for key in ("AUC", "F1", "recall") if origins}
    return BenchmarkScores(model=model, origin=means, origins=origins)


def run_dual_benchmark(
    registry: Registry, positives: _Samples, negatives: _Samples | None, variants: Mapping[str, _Samples], fpr: float
) -> dict[str, BenchmarkScores]:
    """Score detection before any vocoder, in the saved files, after each attack, and for each variant.

    Args:
        registry: The audio registry of the model.
        positives: The model's samples, with their spectrograms if it has a vocoder.
        negatives: Likewise, of a model without the watermark. If `None`, `positives` are read with a wrong key.
        variants: For each further condition, samples that replace `positives`, and have the same labels.
        fpr: The false-positive rate for each sample.

    Returns:
        The scores of each condition, by name.
    """
    sources = [(registry, positives), (registry, negatives) if negatives else (registry.with_random_key(), positives)]

    def attribute_spectrogram(registry: Registry, sample: Sample) -> Attribution:
        return registry.run_attribution(lambda handler, rate: handler.attribute_mel(sample.spectrogram, rate), fpr)

    def attribute_file(registry: Registry, sample: Sample, attack: AudioAttack = lambda audio: audio) -> Attribution:
        return registry.attribute(attack(load_audio(sample.path).load_into_memory()), fpr)

    has_spectrograms = all(sample.spectrogram.numel() for _, samples in sources for sample in samples)
    conditions: dict[str, _Condition] = {"before the vocoder": attribute_spectrogram} if has_spectrograms else {}
    conditions[NO_ATTACK] = attribute_file
    conditions |= {name: partial(attribute_file, attack=attack) for name, attack in AUDIO_ATTACKS.items()}
    results = {
        name: [list(map_ordered(partial(attribute, source), samples)) for source, samples in sources]
        for name, attribute in track_progress(conditions.items(), "Attacking")
    }
    for name, samples in variants.items():
        results[name] = [list(map_ordered(partial(attribute_file, registry), samples)), results[NO_ATTACK][1]]
    labels = [*(sample.label for sample in positives), *[None] * len(negatives or positives)]
    return {name: _compute_scores(labels, positive + negative) for name, (positive, negative) in results.items()}
