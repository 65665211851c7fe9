"""Tail bounds, candidate selection and key derivation."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from diffusers_provenance.core.keys import Key, unpack_signs
from diffusers_provenance.core.statistics import (
    compute_binomial_interval,
    compute_joint_p_values,
    compute_log_tail_bound,
    compute_p_value,
    normalize_logits,
    rank_codewords,
)

logits = st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=10)


@given(logits)
def test_bound_is_never_below_the_exact_tail(values):
    direction = normalize_logits(values)
    z = np.array(list(itertools.product([-1, 1], repeat=len(values)))) @ direction
    exact = (z[None] >= z[:, None]).mean(axis=1)
    assert (np.exp(compute_log_tail_bound(direction, z)) >= exact * (1 - 1e-9)).all()


@given(logits, st.floats(0, 30))
def test_bound_is_at_least_as_tight_as_hoeffdings(values, z):
    assert compute_log_tail_bound(normalize_logits(values), z) <= -z * z / 2 + 1e-9


@given(logits, st.floats(1e-30, 1e30))
def test_direction_ignores_scale(values, scale):
    values = np.round(values, 6)
    np.testing.assert_allclose(normalize_logits(values * scale), normalize_logits(values), atol=1e-12)


def test_a_perfect_match_has_the_probability_of_a_random_exact_match():
    assert compute_log_tail_bound(normalize_logits(np.ones(72)), np.sqrt(72)) == pytest.approx(
        -72 * np.log(2), rel=1e-3
    )


def test_zero_logits_give_a_p_value_of_one():
    assert compute_p_value(normalize_logits(np.zeros(50)), 0.0, 10) == 1


@given(st.integers(0, 2**32), st.sampled_from([72, 288]))
def test_the_ranking_starts_with_the_best_codeword(seed, bit_count):
    random = np.random.default_rng(seed)
    packed = random.integers(0, 256, (5000, 40), dtype=np.uint8)
    signs = unpack_signs(packed, 288)
    noisy = (signs[1234] * 6.5 / np.sqrt(bit_count) + random.normal(size=288)) * random.uniform(0.3, 1, 288)
    direction = normalize_logits(noisy * (np.arange(288) < bit_count))
    z = signs @ direction
    (ranked,) = rank_codewords(direction[None], np.ascontiguousarray(packed.view(np.uint64).T), 8)
    assert ranked[0] == z.argmax()
    assert (np.diff(z[ranked]) <= 1e-5).all()


@given(st.integers(1, 500), st.floats(0, 1))
def test_interval_matches_scipy(trial_count, fraction):
    success_count = round(fraction * trial_count)
    assert compute_binomial_interval(success_count, trial_count) == pytest.approx(
        tuple(binomtest(success_count, trial_count).proportion_ci()), abs=1e-8
    )


def test_signs_are_balanced_and_uncorrelated():
    key = Key(bytes(32))
    signs = unpack_signs(key.derive_bits("m", map(str, range(2000)), 288), 288)
    assert np.abs(signs.mean(axis=0)).max() < 0.1
    assert np.abs(np.corrcoef(signs.T) - np.eye(288)).max() < 0.12
    assert (key.derive_bits("m", ["a"], 288) != key.derive_bits("n", ["a"], 288)).any()


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_the_bound_is_valid_for_every_codeword_next_to_a_significant_one(noise):
    significant = np.ones(12)
    direction = normalize_logits(significant + noise * np.random.default_rng(0).normal(size=12))
    signs = np.array([[significant, codeword] for codeword in itertools.product([-1.0, 1.0], repeat=12)])
    p = np.sort(compute_joint_p_values(np.tile(direction, (len(signs), 1)), signs, np.ones(len(signs)))[:, 1])
    assert (p >= np.arange(1, len(p) + 1) / len(p) * (1 - 1e-9)).all()


def test_the_joint_test_cancels_the_interference_between_concepts():
    random = np.random.default_rng(0)
    signs = random.choice([-1.0, 1.0], (3, 72))
    direction = normalize_logits(signs[0] + signs[1] + 0.9 * random.normal(size=72))
    marginal = compute_p_value(direction, signs @ direction, 10)
    (joint,) = compute_joint_p_values(direction[None], signs[None], np.array([10]))
    assert (joint[:2] < marginal[:2] / 100).all()
    assert joint[2] >= marginal[2]
