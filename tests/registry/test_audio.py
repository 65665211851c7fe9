"""Marking and attributing audio in memory."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusers_provenance import CannotCarryMark, ProvenanceError
from diffusers_provenance.evaluation.audio_quality import compute_si_snr
from diffusers_provenance.registry.handlers.spans import find_strongest_run

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.images import get_names

RATE = {"sampling_rate": 16_000}


@pytest.fixture(scope="module")
def registry():
    return create_audio_registry(["ana", "bo", *map(str, range(998))])


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 2), (44_101, 1), (48_000, 6)])
def test_any_rate_keeps_its_shape_and_its_top_octave(registry, rate, channels):
    original = create_music(1, 3, rate, channels)
    marked = registry.mark(original, "bo", sampling_rate=rate)
    assert marked.shape == original.shape
    assert get_names(registry.attribute(marked, sampling_rate=rate)) == ["bo"]
    power = np.abs(np.fft.rfft((marked - original) * np.hanning(original.shape[1]))) ** 2
    assert power[:, np.fft.rfftfreq(original.shape[1], 1 / rate) > 8400].sum() <= 1e-5 * power.sum()


@pytest.mark.parametrize(
    "convert",
    [lambda x: x[0], lambda x: x.T, lambda x: np.int16(32767 * x.T), torch.from_numpy, lambda x: x.astype(float)],
)
def test_arrays_and_tensors_keep_their_type_shape_and_dtype(registry, convert):
    source = convert(create_music(2, 3, channels=2))
    marked = registry.mark(source, "bo", **RATE)
    assert (type(marked), marked.shape, marked.dtype) == (type(source), source.shape, source.dtype)
    assert [get_names(result) for result in registry.attribute([marked, source], **RATE)] == [["bo"], []]


def test_the_result_has_the_span_of_each_watermark(registry):
    first, second = (registry.mark(create_music(seed, 19), name, **RATE) for seed, name in ((3, "ana"), (4, "bo")))
    chunks = [
        create_music(5, 7.03),
        first[:, 777:],
        create_music(6, 9),
        second[:, : 4 * 16_000],
        create_music(7, 5),
    ]
    result = registry.attribute(np.concatenate(chunks, axis=1), **RATE)
    spans = {match.name: match.spans for match in result.concepts}
    assert spans == {"ana": (pytest.approx((7, 26), abs=0.5),), "bo": (pytest.approx((35, 39), abs=0.5),)}
    assert result.to_dict()["concepts"][0]["spans"] == [list(spans["ana"][0])]


def test_long_audio_is_marked_throughout_and_without_block_artifacts(registry):
    original = create_music(8, 41, 22_050)
    marked = registry.mark(original, ["ana", "bo"], sampling_rate=22_050)
    for second in range(0, 37, 6):
        part = slice(second * 22_050, (second + 5) * 22_050)
        assert sorted(get_names(registry.attribute(marked[:, part], sampling_rate=22_050))) == ["ana", "bo"]
        assert compute_si_snr(original[:, part], marked[:, part]) > 24


@given(st.integers(0, 2**31), st.integers(0, 400), st.integers(100, 500))
def test_a_run_with_an_increased_mean_is_found(seed, first, length):
    presence = 0.3 * np.random.default_rng(seed).normal(size=1000)
    presence[first : first + length] += 1
    assert find_strongest_run(presence) == pytest.approx((first, first + length), abs=15)


@pytest.mark.parametrize("length", [0, 1, 100, 32_000])
def test_silence_is_not_found_and_not_marked(registry, length):
    assert registry.attribute(np.zeros(length), **RATE).to_dict()["p_value"] == 1
    with pytest.raises(CannotCarryMark):
        registry.mark(np.zeros(length), "ana", **RATE)


def test_marking_with_a_second_concept_is_an_error(registry):
    marked = registry.mark(create_music(0, 3), "ana", **RATE)
    with pytest.raises(CannotCarryMark, match="already carries the mark of 'ana'"):
        registry.mark(marked, "bo", **RATE)


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.zeros(9000), None, "needs its sampling_rate"),
        (np.zeros(9000), 100, "the limits are"),
        (np.zeros((20, 9000)), 16_000, "20 channels"),
        (np.full(9000, np.nan), 16_000, "NaN"),
        (np.zeros(9000, np.uint8), 16_000, "floats, int16 or int32"),
        (np.broadcast_to(np.float32(0), (4000 * 5 * 3600,)), 4000, "4 hours"),
        (None, 16_000, "NoneType"),
    ],
)
def test_invalid_input_is_an_error(registry, audio, rate, message):
    with pytest.raises(ProvenanceError, match=message):
        registry.attribute(audio, sampling_rate=rate)
