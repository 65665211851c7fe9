"""The ripple's search for tempo, pitch, cuts and a voice-over, and the validity of its p-values."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from diffusers_provenance.codecs import Decoder
from diffusers_provenance.codecs.audio import PERIOD
from diffusers_provenance.codecs.ripple import carriers, codec, grid, tracking
from diffusers_provenance.codecs.ripple.search import RippleSearch
from diffusers_provenance.evaluation.attacks.audio import change_speed, change_tempo, cut_every_second, shift_pitch
from diffusers_provenance.media.audio.blocks import compute_stream_log_mel
from diffusers_provenance.media.audio.reading import AudioStream
from diffusers_provenance.media.audio.spectrograms import SILENCE

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.images import get_names

RATE = 16_000


def create_stream(samples):
    return AudioStream.from_samples(np.atleast_2d(samples).astype(np.float32), RATE)


@pytest.fixture(scope="module")
def registry():
    return create_audio_registry(["ana", "bo", *map(str, range(998))])


@pytest.fixture(scope="module")
def clips(registry):
    """Marked clips of about 6.5 s, which start neither on a period nor on a frame."""
    marked = registry.mark([create_music(seed, 7) for seed in range(2)], "ana", sampling_rate=RATE)
    other = registry.mark(create_music(2, 7), "bo", sampling_rate=RATE)
    return [samples[0, 7777:] for samples in (*marked, other)]


@pytest.mark.parametrize("seed", range(6))
def test_the_grid_finds_a_random_tempo_pitch_and_shift(registry, seed):
    random, signs = np.random.default_rng(seed), torch.from_numpy(registry.handler.detector.model_signs)
    geometry, shift = grid.Geometry(1.25 ** random.uniform(-1, 1), random.integers(-7, 8)), random.integers(PERIOD)
    noise = torch.randn(random.integers(300, 1500), 64, generator=torch.manual_seed(seed))
    pattern = carriers.modulate_payloads(signs[None], geometry.compute_phasors(noise, shift))[0, 0]
    features = noise + 0.2 * pattern @ geometry.get_band_warp(noise).T
    peak = grid.find_peaks(features[None], carriers.compute_spectra(signs))[0]
    assert peak.geometry == (pytest.approx(geometry.tempo, abs=2 / len(noise)), geometry.pitch_step)
    assert peak.shift == shift


@pytest.mark.parametrize("length", [256, 1536])
def test_the_test_counts_cover_every_hypothesis_of_the_grid(length):
    assert 0.99 < (PERIOD / grid._get_rows(length, 3)[-1].double()).sum() <= 1


def test_the_posteriors_equal_an_enumeration_of_all_paths():
    log_ratios = 3 * np.random.default_rng(0).normal(size=(3, 1, PERIOD))
    (first,), (second,), (third,), transitions = *log_ratios, np.log(tracking._get_transitions())
    paths = (first[:, None] + transitions + second)[..., None] + transitions + third - np.log(PERIOD)
    posteriors, (total,) = tracking.compute_posteriors(log_ratios)
    assert total == pytest.approx(logsumexp(paths))
    for posterior, axes in zip(posteriors[::-1, 0], itertools.combinations(range(3), 2), strict=True):
        np.testing.assert_allclose(posterior, np.exp(logsumexp(paths, axis=axes) - total))


def test_the_scores_of_an_unmarked_clip_are_not_inflated_by_the_search():
    """The pilot's z-score exceeds 4 after the search, so a row that it had weighted would fail this."""
    mel = compute_stream_log_mel(create_stream(create_music(0, 2)))
    results = [create_audio_registry(seed=seed).handler.attribute_mel(mel, 0.1) for seed in range(30)]
    assert sum(result.verdict != "not-found" for result in results) <= 3


@pytest.mark.parametrize("frame_count", [1, 17, 300])
def test_silence_gives_zeros_at_every_alignment(registry, frame_count):
    search = RippleSearch(torch.full((1, 1, frame_count, 64), SILENCE), registry.handler.detector.model_signs)
    for alignments, _ in (search.best_alignments, search.search_parts()):
        assert not alignments.leading_logits.any()
        assert not alignments.get_rows(np.arange(4)).any()


@pytest.mark.parametrize(("edit", "factor"), [(change_tempo, 0.83), (change_speed, 1.237)])
def test_the_spans_of_an_edited_concatenation_are_in_its_own_time(registry, clips, edit, factor):
    parts = clips[0], create_music(3, 4)[0], clips[2]
    ends = np.cumsum([len(part) for part in parts]) / RATE / factor
    result = registry.attribute(edit(create_stream(np.concatenate(parts)), factor))
    expected = {"ana": (pytest.approx((0, ends[0]), abs=0.6),), "bo": (pytest.approx(tuple(ends[1:]), abs=0.6),)}
    assert {match.name: match.spans for match in result.concepts} == expected


def test_the_model_is_detected_after_a_pitch_shift_without_its_concept(clips):
    assert create_audio_registry(["bo"]).attribute(shift_pitch(create_stream(clips[0]), -1.4)).verdict == "model-only"


def test_a_clip_with_cuts_has_one_span(registry, clips):
    edited = cut_every_second(create_stream(clips[0]))
    (match,) = registry.attribute(edited).concepts
    assert (match.name, match.spans) == ("ana", (pytest.approx((0, edited.read_all().shape[1] / RATE), abs=0.6),))


def test_music_is_read_in_the_pauses_of_a_loud_source(registry, clips):
    """The source is stationary noise, which inverse-variance weights do not suppress."""
    is_active = np.arange(len(clips[0])) % 14_000 < 11_500
    noise = np.random.default_rng(0).normal(size=len(clips[0])) * is_active
    assert get_names(registry.attribute(create_stream(clips[0] + 8 * clips[0].std() * noise))) == ["ana"]


def test_an_audit_pools_excerpts_with_different_tempos(registry, clips):
    starts = itertools.product(clips[:2], range(0, 5 * RATE, RATE))
    excerpts = [create_stream(clip[start:][: RATE * 3 // 2]) for clip, start in starts]
    outputs = [change_speed(excerpt, 0.8 + 0.045 * index) for index, excerpt in enumerate(excerpts)]
    audit = registry.audit(outputs)
    assert get_names(audit) == ["ana"]
    assert audit.p_value < 1e-10 * min(result.p_value for result in registry.attribute(outputs))


def test_a_result_does_not_depend_on_the_batch(registry, clips):
    unedited = registry.mark(create_music(4, 3), "bo", sampling_rate=RATE)
    samples = [unedited, create_music(5, 3), clips[0][: 3 * RATE], clips[1], np.zeros(3 * RATE), unedited[:, ::-1]]
    streams = [*map(create_stream, samples), create_stream(np.concatenate(clips))]
    for actual, expected in zip(registry.attribute(streams), map(registry.attribute, streams), strict=True):
        assert [(x.name, x.spans) for x in actual.concepts] == [(x.name, x.spans) for x in expected.concepts]
        assert (actual.verdict, actual.p_value) == (expected.verdict, pytest.approx(expected.p_value, 1e-3, 0))


@pytest.mark.parametrize(("is_slow", "expected_search_count"), [(False, 0), (True, 1)])
def test_a_fast_latent_decoder_runs_before_the_search(registry, monkeypatch, is_slow, expected_search_count):
    class ConstantDecoder(Decoder):
        def decode_logits(self, batch, *, reference=None):
            return registry.get_payloads(["bo"] * len(batch))

    searches = []
    monkeypatch.setattr(ConstantDecoder, "is_slow", is_slow)
    monkeypatch.setattr(codec, "RippleSearch", lambda *arguments: searches.append(1) or RippleSearch(*arguments))
    result = replace(registry.handler, latent_decoders=[ConstantDecoder()]).attribute(create_music(0, 2), 1e-6, RATE)
    assert (get_names(result), len(searches)) == (["bo"], expected_search_count)
