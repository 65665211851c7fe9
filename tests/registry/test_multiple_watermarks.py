"""Files with several watermarks, channels or streams, and marking a file that is marked already."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from diffusers_provenance import CannotCarryMark, Registry
from diffusers_provenance.codecs.base import Decoder
from diffusers_provenance.codecs.latent.echo import AudioLatentEcho
from diffusers_provenance.media.audio.blocks import resample
from diffusers_provenance.media.audio.reading import AudioStream, load_streams
from diffusers_provenance.media.audio.writing import get_audio_format, write_streams
from diffusers_provenance.registry.handlers import AudioStreams

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.images import create_image_registry, create_photo, get_names

RATE = 16_000


@pytest.fixture(scope="module")
def registry():
    return create_audio_registry(["ana", "bo", "cy", *map(str, range(997))])


@pytest.fixture(scope="module")
def clips(registry):
    marked = {
        name: registry.mark(create_music(seed, 15)[0], name, sampling_rate=RATE)
        for seed, name in enumerate(["ana", "bo", "cy"])
    }
    return marked | {None: create_music(3, 15)[0]}


def get_spans(result):
    return {match.name: match.spans for match in result.concepts}


def approximate_spans(spans):
    return {
        name: tuple(pytest.approx(span, abs=0.8) for span in concept_spans)
        for name, concept_spans in spans.items()
        if name
    }


@pytest.mark.parametrize(
    "layout",
    [["ana", "bo"], ["ana", "bo", "ana"], ["ana", None, "bo"], ["ana", "bo", "cy", None, "ana", None, "cy", "bo"]],
)
@pytest.mark.parametrize("seed", range(2))
def test_every_part_of_a_concatenation_is_detected_with_its_span(registry, clips, layout, seed):
    random, parts, expected, offset = np.random.default_rng(seed), [], {}, 0
    for name in layout:
        start, length = random.integers(9 * RATE) if parts else 0, random.integers(4 * RATE, 5 * RATE)
        parts.append(clips[name][start : start + length])
        expected.setdefault(name, []).append((offset / RATE, (offset + length) / RATE))
        offset += length
    assert get_spans(registry.attribute(np.concatenate(parts), sampling_rate=RATE)) == approximate_spans(expected)


def test_an_overwritten_part_is_excluded_from_the_spans_around_it(registry, clips):
    samples = clips["ana"].copy()
    samples[83_123:147_123] = clips["bo"][7777:71_777]
    expected = {"ana": [(0, 5.2), (9.2, 15)], "bo": [(5.2, 9.2)]}
    assert get_spans(registry.attribute(samples, sampling_rate=RATE)) == approximate_spans(expected)


def test_both_concepts_of_a_mix_are_found(registry, clips):
    mix = clips["ana"][: 8 * RATE] + clips["bo"][12_345:][: 8 * RATE]
    assert sorted(get_names(registry.attribute(mix, sampling_rate=RATE))) == ["ana", "bo"]


def test_a_quiet_concept_in_a_mix_is_found_after_cancelling_the_loud_one(registry, clips, monkeypatch):
    offsets = np.random.default_rng(0).integers(9 * RATE, size=(8, 2))
    mixes = [clips["ana"][a:][: 5 * RATE] + 0.42 * clips["bo"][b:][: 5 * RATE] for a, b in offsets]

    def count_complete_results():
        results = registry.attribute(mixes, sampling_rate=RATE)
        return sum(sorted(get_names(result)) == ["ana", "bo"] for result in results)

    count_with_cancellation = count_complete_results()
    monkeypatch.setattr("diffusers_provenance.registry.handlers.audio_detection._RESIDUAL_ROW_COUNT", 0)
    assert count_with_cancellation > count_complete_results()


def test_a_repeated_excerpt_gets_both_spans(registry, clips):
    excerpt = clips["ana"][5000:][:70_001]
    samples = np.concatenate([excerpt, clips["bo"][777:][:70_001], excerpt])
    expected = {"ana": [(0, 4.4), (8.8, 13.1)], "bo": [(4.4, 8.8)]}
    assert get_spans(registry.attribute(samples, sampling_rate=RATE)) == approximate_spans(expected)


def test_overlapping_clips_get_overlapping_spans(registry, clips):
    first, second = clips["ana"][3333:][: 9 * RATE], clips["bo"][12_345:][: 9 * RATE]
    samples = np.pad(first, (0, 4 * RATE)) + np.pad(second, (4 * RATE, 0))
    expected = {"ana": [(0, 9)], "bo": [(4, 13)]}
    assert get_spans(registry.attribute(samples, sampling_rate=RATE)) == approximate_spans(expected)


class ConstantDecoder(Decoder):
    def __init__(self, logits):
        self.logits, self.call_count = logits, 0

    def decode_logits(self, batch, *, reference=None):
        self.call_count += 1
        return self.logits


def test_a_latent_decoder_runs_only_if_the_codec_leaves_a_gap(registry, clips):
    decoder = ConstantDecoder(registry.get_payloads(["bo"]))
    with_decoder = Registry(registry.codebook, registry._key, registry.codec, [decoder])
    assert get_names(with_decoder.attribute(clips["ana"], sampling_rate=RATE)) == ["ana"]
    assert decoder.call_count == 0
    concatenation = np.concatenate([clips["ana"][: 5 * RATE], clips[None][: 5 * RATE]])
    assert sorted(get_names(with_decoder.attribute(concatenation, sampling_rate=RATE))) == ["ana", "bo"]


def test_the_presence_of_a_latent_echo_is_in_the_marked_rows(registry):
    latents, payload = torch.randn(1, 4, 200, 16, generator=torch.manual_seed(0)), registry.get_payloads(["ana"])
    echo = AudioLatentEcho(torch.eye(4))
    latents[:, :, 100:] = echo.embed_payload(latents, payload)[:, :, 100:]
    presence = echo.compute_presence(latents, payload)[0]
    assert float(presence.sum()) == pytest.approx(float(echo.decode_logits(latents)[0] @ payload[0]), rel=0.01)
    assert presence[100:].sum() > 4 * presence[:100].sum().abs()


def test_a_flipped_half_of_an_image_is_attributed_too():
    registry = create_image_registry()
    first, second = registry.mark_batch([create_photo(seed, (512, 512)) for seed in range(2)], ["ana", "bo"])
    first.paste(ImageOps.mirror(second).crop((236, 0, 512, 512)), (236, 0))
    assert sorted(get_names(registry.attribute(first))) == ["ana", "bo"]


@pytest.mark.parametrize(
    "attack",
    [
        ImageOps.mirror,
        lambda image: image.rotate(90, expand=True),
        lambda image: image.crop((31, 17, 330, 281)),
        lambda image: image.crop((31, 17, 330, 281)).resize((451, 398)),
    ],
)
def test_an_attacked_image_cannot_be_marked_with_a_second_concept(attack):
    registry = create_image_registry()
    attacked = attack(registry.mark(create_photo(0), "ana"))
    with pytest.raises(CannotCarryMark, match="already carries the mark of 'ana'"):
        registry.mark(attacked, "bo")
    assert get_names(registry.attribute(registry.mark(attacked, "ana"))) == ["ana"]


def test_an_animation_with_a_marked_later_frame_is_refused(tmp_path):
    registry = create_image_registry()
    frame = registry.mark(create_photo(1, (200, 160)), "ana").transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    create_photo(0, (200, 160)).save(tmp_path / "input.png", save_all=True, append_images=[frame])
    with pytest.raises(CannotCarryMark, match="frame 2 of 2: it already carries the mark of 'ana'"):
        registry.mark_file(tmp_path / "input.png", tmp_path / "output.png", "bo")
    assert not (tmp_path / "output.png").exists()


@pytest.mark.parametrize("speed", [100, 103])
def test_attacked_audio_cannot_be_marked_with_a_second_concept(registry, clips, speed):
    attacked = resample(clips["ana"][5431 : 4 * RATE], speed, 100)
    with pytest.raises(CannotCarryMark, match="already carries the mark of 'ana'"):
        registry.mark(attacked, "bo", sampling_rate=RATE)
    assert get_names(registry.attribute(registry.mark(attacked, "ana", sampling_rate=RATE), sampling_rate=RATE)) == [
        "ana"
    ]


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.5, -0.5)])
def test_channels_that_cancel_are_marked_and_attributed(registry, clips, gains):
    marked, original = (np.outer(clips[name][: 5 * RATE], gains) for name in ("ana", None))
    assert get_names(registry.attribute(marked, sampling_rate=RATE)) == ["ana"]
    assert get_names(registry.audit(marked, sampling_rate=RATE)) == ["ana"]
    assert get_names(
        registry.attribute(registry.mark(original, "bo", sampling_rate=RATE)[:, 0], sampling_rate=RATE)
    ) == ["bo"]


def save_streams(path, streams):
    write_streams(
        [AudioStream.from_samples(samples[None, : 3 * RATE], RATE) for samples in streams],
        path,
        get_audio_format(path.suffix),
    )
    return path


def test_every_stream_is_attributed(registry, clips, tmp_path):
    path = save_streams(tmp_path / "input.m4a", [clips[None], clips["ana"], clips["bo"]])
    result = registry.attribute(path)
    assert sorted(get_names(result)) == ["ana", "bo"]
    assert registry.attribute(AudioStreams(tuple(load_streams(path)))) == result
    assert result.p_value == pytest.approx(3 * min(r.p_value for r in registry.attribute(load_streams(path))), abs=0)
    assert sorted(get_names(registry.audit([path], 1e-3))) == ["ana", "bo"]
    with pytest.raises(CannotCarryMark, match="stream 2 of 3: it already carries"):
        registry.mark_file(path, tmp_path / "output.m4a", "cy")


def test_every_stream_is_marked_or_reported(registry, clips, tmp_path):
    path = save_streams(tmp_path / "input.m4a", [clips[None], clips[None][5 * RATE :], 0 * clips[None]])
    messages = registry.mark_file(path, tmp_path / "output.m4a", "ana")
    assert [get_names(result) for result in registry.attribute(load_streams(tmp_path / "output.m4a"))] == [
        ["ana"],
        ["ana"],
        [],
    ]
    assert any("audio stream 3 of 3 was kept unmarked" in message for message in messages)
    assert "2 of 3 audio streams were not kept" in registry.mark_file(path, tmp_path / "output.wav", "ana")
