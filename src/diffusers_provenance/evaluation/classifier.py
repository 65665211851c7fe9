"""A classifier of content that is independent of the watermarks: it is fitted on features of the unmarked data."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor

from ..core import Label, ProvenanceError, compute_concept_code, get_concept_names, track_progress
from ..media.dataset import ConceptDataset
from .quality import FeatureFunction

MIN_EXAMPLES_PER_CONCEPT = 4
_EXAMPLES_PER_CONCEPT, _MIN_EXAMPLE_COUNT, _MAX_EXAMPLE_COUNT, _BATCH_SIZE = 24, 256, 8192, 16
_RIDGE_PENALTIES = (1e-4, 1e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)  # relative to the largest eigenvalue


def extract_reference_features(
    dataset: ConceptDataset, extract_features: FeatureFunction, shape: Sequence[int], min_count: int = 0
) -> tuple[Tensor, list[Label]]:
    """Return the features and the labels of a stratified sample of `dataset`, which grows with its concepts.

    Args:
        dataset: Data without a watermark.
        extract_features: The feature model.
        shape: The number of channels of the generated samples, followed by their size in the units of `dataset`.
        min_count: The minimum size of the sample, if `dataset` has that many rows.
    """
    count = min(max(_EXAMPLES_PER_CONCEPT * len(dataset.concepts), _MIN_EXAMPLE_COUNT, min_count), _MAX_EXAMPLE_COUNT)
    indices, (channel_count, *size) = dataset.sample_stratified(count), shape
    batches = track_progress(list(batched(indices, _BATCH_SIZE, strict=False)), "Measuring the training data")
    features = [extract_features(list(dataset.load_references(x, tuple(size), channel_count))) for x in batches]
    return torch.cat(features), [dataset.get_label(index) for index in indices]


class ContentClassifier:
    """Ridge regression from features to concept indicators. It predicts the nearest label that the data contains.

    Its leave-one-out predictions have a closed form, so every example is used both to fit it and to validate it.
    Concepts with fewer than `MIN_EXAMPLES_PER_CONCEPT` examples are omitted.

    Args:
        features: Of shape `(examples, dimensions)`.
        labels: The concepts of each example.

    Attributes:
        concepts: The names of the columns of every indicator matrix.
        targets: The indicators of the examples that have one of `concepts`.
        held_out_predictions: For each row of `targets`, the prediction of the classifier that is fitted without it.

    Raises:
        ProvenanceError: Fewer than two distinct labels have enough examples.
    """

    def __init__(self, features: Tensor, labels: Sequence[Label]) -> None:
        names = get_concept_names(labels)
        counts = _encode_labels(labels, names).sum(dim=0).tolist()
        self.concepts = [name for name, count in zip(names, counts, strict=True) if count >= MIN_EXAMPLES_PER_CONCEPT]
        targets = self.encode_labels(labels)
        features, self.targets = features[targets.any(dim=1)].double(), targets[targets.any(dim=1)]
        if not (self.targets != self.targets[:1]).any():
            raise ProvenanceError(f"it needs two concepts with at least {MIN_EXAMPLES_PER_CONCEPT} examples each")
        self._candidates = self.targets.unique(dim=0)
        self._feature_mean, self._target_mean = features.mean(dim=0), self.targets.mean(dim=0)
        left, singular_values, right = torch.linalg.svd(features - self._feature_mean, full_matrices=False)
        eigenvalues, projections = singular_values.square(), left.T @ (self.targets - self._target_mean)

        def compute_held_out_errors(penalty: Tensor) -> Tensor:
            shrinkage = eigenvalues / (eigenvalues + penalty)
            leverages = left.square() @ shrinkage + 1 / len(features)
            return (self.targets - self._target_mean - left * shrinkage @ projections) / (1 - leverages)[:, None]

        penalties = eigenvalues.max().clamp(min=1e-12) * torch.tensor(_RIDGE_PENALTIES)
        penalty = min(penalties, key=lambda value: float(compute_held_out_errors(value).square().sum()))
        self._weights = right.T * (singular_values / (eigenvalues + penalty)) @ projections
        self.held_out_predictions = self._select_nearest(self.targets - compute_held_out_errors(penalty))

    def encode_labels(self, labels: Sequence[Label]) -> Tensor:
        """Return the indicators `(len(labels), len(concepts))`. Other concepts are ignored."""
        return _encode_labels(labels, self.concepts)

    def predict_indicators(self, features: Tensor) -> Tensor:
        """Return the indicators of the predicted label of each row of `features`."""
        return self._select_nearest((features.double() - self._feature_mean) @ self._weights + self._target_mean)

    def _select_nearest(self, scores: Tensor) -> Tensor:
        return self._candidates[torch.cdist(scores, self._candidates).argmin(dim=1)]


def _encode_labels(labels: Sequence[Label], names: Sequence[str]) -> Tensor:
    columns = {compute_concept_code(name): column for column, name in enumerate(names)}
    indicators = torch.zeros(len(labels), len(names), dtype=torch.float64)
    for row, label in enumerate(labels):
        indicators[row, [columns[code] for code in map(compute_concept_code, label) if code in columns]] = 1
    return indicators
