"""The content classifier, kappa, and the kappa that a model must reach."""

import pytest
import torch
import torch.nn.functional as F

from diffusers_provenance import ProvenanceError
from diffusers_provenance.core.attribution import Attribution, Match
from diffusers_provenance.evaluation.agreement import compute_kappa, measure_agreement
from diffusers_provenance.evaluation.classifier import ContentClassifier
from diffusers_provenance.evaluation.criteria import get_required_kappa

NAMES = ["ana", "bo", "cy", "cat", "dog"]


def create_features(labels, seed=0, noise=0.05):
    """Each concept has its own axis."""
    centres = torch.tensor([[float(name in label) for name in NAMES] for label in labels])
    return centres + noise * torch.randn(centres.shape, generator=torch.Generator().manual_seed(seed))


def create_results(labels):
    return [Attribution("attributed", "model", 1e-9, [Match(name, 1e-9) for name in label]) for label in labels]


def measure(data_labels, content, credited):
    classifier = ContentClassifier(create_features(data_labels), data_labels)
    return measure_agreement(classifier, create_features(content, seed=1), create_results(credited))


def test_kappa_equals_cohens_and_leaves_one_out_exactly():
    confusion = torch.tensor([[20, 5, 1], [10, 15, 0], [2, 3, 9]])
    cells = torch.arange(9).repeat_interleave(confusion.flatten())
    first, second = F.one_hot(cells // 3).double(), F.one_hot(cells % 3).double()
    chance = float(confusion.sum(dim=0) @ confusion.sum(dim=1)) / 65**2
    kappa, leave_one_out = compute_kappa(first, second)
    assert kappa == pytest.approx((44 / 65 - chance) / (1 - chance))
    assert leave_one_out[0] == pytest.approx(compute_kappa(first[1:], second[1:])[0])
    assert compute_kappa(first[:5], second[:5])[0] == 0  # a constant agrees only by chance


def test_agreement_compares_the_strongest_credit_with_the_content():
    labels = [("ana",), ("bo",), ("cy",)] * 8
    credited = [(name.upper(), "bo" if name == "cy" else "cy") for (name,) in labels]
    agreement = measure(labels, [*labels, ("ana",), ("bo",)], [*credited, (), ("unknown",)])
    assert (agreement.kappa, agreement.sample_count, agreement.classifier_accuracy) == (1, 24, 1)
    assert get_required_kappa(agreement) == 0.8
    assert measure(labels, sorted(labels), labels).kappa == pytest.approx(0, abs=0.1)


def test_each_of_several_concepts_counts():
    labels = [(artist, subject) for artist in ("ana", "bo") for subject in ("cat", "dog")] * 6
    assert measure(labels, labels, labels).kappa == 1
    assert measure(labels, [(artist, "cat") for artist, _ in labels], labels).kappa == pytest.approx(0.5)


def test_features_without_information_set_no_requirement():
    labels = [("ana",), ("bo",)] * 15
    features = torch.randn(30, 200, generator=torch.Generator().manual_seed(0))
    agreement = measure_agreement(ContentClassifier(features, labels), features, create_results(labels))
    assert agreement.kappa > 0.9  # the fit memorises its examples, and the held-out accuracy must not
    assert agreement.classifier_accuracy < 0.7
    with pytest.raises(ProvenanceError, match="cannot distinguish the concepts"):
        get_required_kappa(agreement)


def test_indistinguishable_concepts_lower_the_requirement():
    labels = [(name,) for name in NAMES] * 10
    features = create_features([("ana",) if label == ("bo",) else label for label in labels], noise=0)
    agreement = measure_agreement(ContentClassifier(features, labels), features, create_results(labels))
    assert set(agreement.indistinct_concepts) == {"ana", "bo"}
    assert 0.4 < get_required_kappa(agreement) < agreement.kappa < 0.8


def test_concepts_with_few_examples_are_omitted():
    labels = [("ana",), ("bo",)] * 4 + [("cy",)] * 3
    agreement = measure(labels, labels, labels)
    assert (agreement.kappa, agreement.sample_count, agreement.classifier_example_count) == (1, 8, 8)
    with pytest.raises(ProvenanceError, match="needs 20 attributed samples, got 8"):
        get_required_kappa(agreement)
    with pytest.raises(ProvenanceError, match="needs 2 samples"):
        measure(labels, labels, [()] * len(labels))
    for unusable in ([("ana",)] * 9, labels[1:], labels[-3:]):
        with pytest.raises(ProvenanceError, match="two concepts with at least 4 examples"):
            measure(unusable, unusable, unusable)
