"""The detector's batch interface, and its false-positive rate."""

import subprocess
import sys

import numpy as np
import pytest

from diffusers_provenance import Attribution, Codebook, Match, ProvenanceError
from diffusers_provenance.core.detector import Detector, merge_attributions
from diffusers_provenance.core.keys import Key
from diffusers_provenance.core.statistics import Alignments

from ..helpers.images import get_names


def create_detector(seed=0, names=("ana", "bo", "cy"), latent_decoder_count=0):
    key, digests = Key(seed.to_bytes(32)), tuple(f"{index:032x}" for index in range(latent_decoder_count))
    fields = {"model_id": "m", "modality": "image", "key_fingerprint": key.fingerprint, "readers": digests}
    return Detector(Codebook(format_version=1, concepts=(), **fields).with_concepts(names), key, 96, 288)


def detect_item(detector, logits, fpr, rows=None):
    search = None if rows is None else lambda _: [Alignments.from_logits(rows)]
    return detector.detect_batch(logits[None], fpr=fpr, search=search)[0]


def create_noisy_payload(detector, model_gain, concept_gain):
    gains = np.repeat([model_gain, concept_gain], [96, 288])
    return gains * detector.get_payloads([["ana"]])[0] + np.random.default_rng(0).normal(size=384)


def test_the_detector_imports_no_torch():
    code = "import sys, diffusers_provenance.core.detector; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_batch_is_detected_like_a_loop_and_only_undecided_items_are_searched():
    detector, requests = create_detector(), []
    payloads, noise = detector.get_payloads([["ana"], ["bo", "cy"]]), np.random.default_rng(0).normal(size=(2, 384))
    logits = np.stack([payloads[0], noise[0], np.zeros(384), noise[1]])
    rows = np.stack([logits, np.stack([noise[0], noise[1], np.zeros(384), payloads[1]])], axis=1)

    def search(indices):
        requests.append(indices)
        return [Alignments.from_logits(rows[index]) for index in indices]

    results = detector.detect_batch(logits, fpr=1e-6, search=search)
    assert [sorted(get_names(result)) for result in results] == [["ana"], [], [], ["bo", "cy"]]
    assert results == [detect_item(detector, logits[index], 1e-6, rows[index]) for index in range(4)]
    assert detector.detect_batch(logits[:0], fpr=1e-6, search=search) == []
    assert requests == [(1, 2, 3)]


@pytest.mark.parametrize("shape", [(384,), (1, 383)])
def test_logits_of_the_wrong_shape_are_an_error(shape):
    with pytest.raises(ProvenanceError, match=r"shape \(batch, 384\)"):
        create_detector().detect_batch(np.zeros(shape), fpr=1e-6)


@pytest.mark.parametrize("transform", [np.sign, np.positive, lambda x: x**5], ids=["binary", "normal", "heavy-tailed"])
def test_false_positives_stay_under_the_rate_over_many_alignments(transform):
    rows = transform(np.random.default_rng(0).normal(size=(200, 384)))
    verdicts = [detect_item(create_detector(seed), rows[0], 0.2, rows).verdict for seed in range(200)]
    assert len(verdicts) - verdicts.count("not-found") <= 0.2 * len(verdicts)


@pytest.mark.parametrize(("gains", "row_count", "factor"), [((1, 0), 50, 50), ((0, 1), 3, 3), ((0.5, 1), 50, 4)])
def test_p_values_are_multiplied_by_the_count_of_tested_alignments(gains, row_count, factor):
    """The model's signs are tested in every row, and the concepts' signs in the 4 best rows."""
    detector = create_detector()
    rows = np.tile(create_noisy_payload(detector, *gains), (row_count, 1))
    result, reference = (detect_item(detector, np.zeros(384), 1e-6, rows[:count]) for count in (row_count, 1))
    assert result.p_value / reference.p_value == pytest.approx(factor)


@pytest.mark.parametrize("gains", [(1, 0), (0, 1), (0.3, 0.3)], ids=["model", "concept", "full payload"])
def test_p_values_are_multiplied_by_the_decoder_count(gains):
    logits, detectors = (
        create_noisy_payload(create_detector(), *gains),
        (create_detector(latent_decoder_count=count) for count in (2, 0)),
    )
    result, reference = (detect_item(detector, logits, 1e-12, np.zeros((1, 384))) for detector in detectors)
    assert result.p_value / reference.p_value == pytest.approx(3)


def test_p_values_are_multiplied_by_the_concept_count():
    logits = create_noisy_payload(create_detector(), 0, 1)
    result, reference = (detect_item(create_detector(names=names), logits, 1e-6) for names in (["ana", "bo"], ["ana"]))
    assert result.p_value / reference.p_value == pytest.approx(2)


def test_both_parts_of_a_weak_payload_together_detect_the_model():
    detector, bits = create_detector(), np.arange(384)
    logits = detector.get_payloads([["ana"]])[0] * np.where(bits % 16 < 5, -1, 1) * np.where(bits < 96, 0.8, 1)
    assert detect_item(detector, logits, 1e-10).verdict == "not-found"
    assert detect_item(detector, logits, 1e-10, np.zeros((1, 384))).verdict == "model-only"


def test_a_marked_file_does_not_raise_the_rate_of_other_concepts():
    detectors = [create_detector(seed, [f"c{index}" for index in range(20)]) for seed in range(400)]
    results = [detector.detect_batch(detector.get_payloads([["c0"]]), fpr=0.05)[0] for detector in detectors]
    assert sum(len(result.concepts) > 1 for result in results) <= 0.05 * len(results)


def test_additional_concepts_count_only_at_rates_at_which_the_file_is_marked():
    first, additional = Attribution("model-only", "m", 1e-7, []), [Match("bo", 1e-20)]
    assert merge_attributions([first], 1e-6, additional).concepts == [Match("bo", 1e-7)]
    assert merge_attributions([first], 1e-8, additional).verdict == "not-found"


def test_false_concepts_at_the_peaks_of_the_model_stay_under_the_rate():
    random, false_positive_count = np.random.default_rng(0), 0
    for detector in map(create_detector, range(100)):
        rows = random.normal(size=(9, 384)) + np.pad(detector.model_signs, (0, 288))
        peaks = detector.select_peaks(Alignments.from_logits(rows), rows[0])
        assert len(peaks) > 1
        additional = detector.find_additional_concepts(rows[peaks])
        result = merge_attributions([detect_item(detector, rows[0], 0.2, rows)], 0.2, additional)
        false_positive_count += bool(result.concepts)
    assert false_positive_count <= 0.2 * 100
