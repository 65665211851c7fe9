"""Tabulates the attributions of a model's samples against a classifier's predictions of their content.

python benchmarks/follows_data.py REGISTRY SAMPLES DATA [--concepts a,b]

SAMPLES is a directory that training, `provenance generate` or `evaluate` wrote. As in the training report, the
classifier is fitted on DINOv2 features of the unwatermarked DATA at the samples' size, and on no watermark or sample.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from tools import list_media_files
from torch import Tensor

from diffusers_provenance import Registry
from diffusers_provenance.core import Label, format_label
from diffusers_provenance.evaluation.agreement import measure_agreement
from diffusers_provenance.evaluation.classifier import ContentClassifier, extract_reference_features
from diffusers_provenance.evaluation.counts import AttributionCounts
from diffusers_provenance.evaluation.quality import FeatureExtractor
from diffusers_provenance.evaluation.sampling import SAMPLE_FPR
from diffusers_provenance.media.dataset import load_concept_dataset
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.reporting.agreement import format_agreement
from diffusers_provenance.reporting.counts import format_counts
from diffusers_provenance.reporting.tables import format_table
from diffusers_provenance.runtime import get_default_device


class NearestNeighbourClassifier(ContentClassifier):
    """For a model that reproduces its few training images. The held-out accuracy is still the ridge regression's."""

    def __init__(self, features: Tensor, labels: Sequence[Label]) -> None:
        super().__init__(features, labels)
        self.features = features

    def predict_indicators(self, features: Tensor) -> Tensor:
        return self.targets[torch.cdist(features, self.features).argmin(dim=1)]


def extract_thumbnails(images: Sequence[Tensor]) -> Tensor:
    """The thumbnails' frequencies are below those of a latent model's watermark at 256 px."""
    return F.adaptive_avg_pool2d(torch.stack(list(images)), 8).flatten(1).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("registry")
    parser.add_argument("samples", type=Path)
    parser.add_argument("data")
    parser.add_argument("--concepts")
    parser.add_argument("--images", type=int, default=1000, help="the classifier's dataset size")
    parser.add_argument("--nearest", action="store_true", help="take the concept of the nearest 8 x 8 thumbnail")
    arguments = parser.parse_args()

    dataset = load_concept_dataset(arguments.data, only=arguments.concepts.split(",") if arguments.concepts else None)
    files = list_media_files(arguments.samples, "image")
    samples = [load_image(file).pixels[0] for file in files]
    device = get_default_device()
    extract_features = extract_thumbnails if arguments.nearest else FeatureExtractor("facebook/dinov2-small", device)
    reference = extract_reference_features(dataset, extract_features, samples[0].shape, arguments.images)
    classifier = (NearestNeighbourClassifier if arguments.nearest else ContentClassifier)(*reference)
    features = extract_features(samples)
    results = Registry.from_pretrained(arguments.registry).attribute(files, SAMPLE_FPR)

    confusion, names = Counter[tuple[str, str]](), classifier.concepts
    for result, indicators in zip(results, classifier.predict_indicators(features), strict=True):
        prediction = format_label([name for name, indicator in zip(names, indicators, strict=True) if indicator])
        confusion[result.concepts[0].name if result.concepts else "(none)", prediction] += 1
    counts = AttributionCounts.from_outcomes((None, result) for result in results)
    print(format_counts(f"At fpr {SAMPLE_FPR:g}", "source", {"samples": counts}))
    columns = sorted({prediction for _, prediction in confusion})
    rows = [[name, *(confusion[name, column] for column in columns)] for name in [*sorted(names), "(none)"]]
    print(format_table(["strongest concept", *columns], rows, "Columns: the classifier's prediction"))
    print(format_agreement(measure_agreement(classifier, features, results)))
    print(f"Samples attributed to several concepts: {counts.multi_concept_count}")


if __name__ == "__main__":
    main()
