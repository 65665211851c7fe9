"""The fidelity, the robustness and the synchronization of the ripple codec."""

import pytest
import torch

from diffusers_provenance.codecs.audio import PERIOD
from diffusers_provenance.evaluation.attacks.audio import AUDIO_ATTACKS
from diffusers_provenance.evaluation.audio_quality import compute_audio_distortion
from diffusers_provenance.media.audio.reading import AudioStream

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.images import get_names

RATE = {"sampling_rate": 16_000}


@pytest.fixture(scope="module")
def registry():
    return create_audio_registry(["ana", "bo", *map(str, range(998))])


@pytest.fixture(scope="module")
def marked(registry):
    return registry.mark(create_music(0, 10), "ana", **RATE)


def test_the_watermark_has_a_high_snr_and_needs_the_correct_key(registry, marked):
    distortion = compute_audio_distortion(
        AudioStream.from_samples(create_music(0, 10), 16_000), AudioStream.from_samples(marked, 16_000)
    )
    assert distortion["SI-SNR"] >= 26
    assert distortion["mel change, rms"] <= 1.5
    assert get_names(registry.attribute(marked, **RATE)) == ["ana"]
    assert registry.with_random_key().attribute(marked, **RATE).verdict == "not-found"
    assert create_audio_registry(["bo"]).attribute(marked, **RATE).verdict == "model-only"
    assert registry.attribute(create_music(0, 10), **RATE).verdict == "not-found"


@pytest.mark.parametrize("attack", AUDIO_ATTACKS)
def test_the_watermark_survives_each_attack(registry, marked, attack):
    assert get_names(registry.attribute(AUDIO_ATTACKS[attack](AudioStream.from_samples(marked, 16_000)))) == ["ana"]


@pytest.mark.parametrize("start_frame", [0, 1, 37, PERIOD // 2, PERIOD - 1])
def test_the_search_finds_the_start_frame_of_an_excerpt(registry, start_frame):
    payloads, mel = registry.get_payloads(["ana"]), 0.3 * torch.randn(1, 1, 400, 64, generator=torch.manual_seed(0))
    excerpt = registry.codec.embed_payload(mel, payloads)[:, :, start_frame:]
    (rows,) = registry.codec.search_alignments(excerpt)
    assert int((rows[:PERIOD] @ payloads[0]).argmax()) == start_frame
    torch.testing.assert_close(rows[:1], registry.codec.decode_logits(excerpt), atol=0.5, rtol=1e-3)
