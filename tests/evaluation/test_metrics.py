"""Attribution counts, classification scores and KID."""

import numpy as np
import pytest
import torch

from diffusers_provenance.core.attribution import Attribution, Match
from diffusers_provenance.evaluation.counts import AttributionCounts
from diffusers_provenance.evaluation.dual_attribution import compute_auc, compute_decision_scores
from diffusers_provenance.evaluation.quality import compute_kid, compute_standard_error


@pytest.mark.parametrize(
    ("expected", "verdict", "detected", "keys"),
    [
        ("Ana", "attributed", ["ana"], {"right"}),
        (("ana", "bo"), "attributed", ["bo", "ana"], {"right", "several"}),
        (("ana", "bo"), "attributed", ["bo"], {"not_found"}),
        ("ana", "attributed", ["ana", "bo"], {"wrong", "several"}),
        (None, "attributed", ["bo"], {"unlabelled"}),
        ("ana", "model-only", [], {"not_found", "model_only"}),
    ],
)
def test_each_outcome_is_counted_under_its_report_key(expected, verdict, detected, keys):
    result = Attribution(verdict, "model", 1e-9, [Match(name, 1e-9) for name in detected])
    report = AttributionCounts.from_outcomes([(expected, result)]).to_dict()
    assert (report.pop("total"), report.pop("share")) == (1, bool(keys & {"right", "unlabelled"}))
    assert {key for key, count in report.items() if count == 1} == keys


def test_decision_scores():
    expected = {"accuracy": 0.4, "F1": 4 / 7, "recall": 2 / 3}
    assert compute_decision_scores([1, 1, 1, 0, 0], [1, 0, 1, 1, 1]) == pytest.approx(expected)
    assert compute_decision_scores([0, 0], [0, 0]) == {"accuracy": 1, "F1": 0, "recall": 0}


def test_auc_counts_a_tie_as_half():
    assert compute_auc([1, 1, 0, 0], [3, 1, 1, 0]) == 3.5 / 4
    assert compute_auc([1, 0, 0], [1, 1, 1]) == compute_auc([1, 1], [3, 1]) == 0.5


def test_kid_leaves_one_out_exactly():
    samples, reference = torch.randn(2, 12, 5, dtype=torch.float64, generator=torch.manual_seed(0))
    expected = [compute_kid(samples[torch.arange(12) != index], reference)[0] for index in range(12)]
    assert compute_kid(samples, reference)[1].tolist() == pytest.approx(expected)


def test_kid_is_unbiased_and_detects_a_shift():
    pairs = torch.randn(200, 2, 40, 8, dtype=torch.float64, generator=torch.manual_seed(0))
    assert abs(np.mean([compute_kid(*pair)[0] for pair in pairs])) < 0.02
    values, leave_one_out = zip(*(compute_kid(samples + 0.7, pairs[0, 1]) for samples in pairs[:, 0]), strict=True)
    assert np.mean(values) > 1
    assert np.mean(list(map(compute_standard_error, leave_one_out))) == pytest.approx(np.std(values), rel=0.3)
