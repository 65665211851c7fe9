"""Looking up images, audio and video in an output log."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from diffusers_provenance import Attribution, Match
from diffusers_provenance.evaluation.attacks.audio import AUDIO_ATTACKS
from diffusers_provenance.evaluation.attacks.image import IMAGE_ATTACKS, crop_area
from diffusers_provenance.media.audio.reading import AudioStream
from diffusers_provenance.media.video.writing import write_video

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.images import create_image_registry, create_photo

IMAGE_CODEBOOK, AUDIO_CODEBOOK = create_image_registry().codebook, create_audio_registry().codebook


def find_outputs(output_log, source, codebook=IMAGE_CODEBOOK, name="ana", **match_fields):
    result = Attribution("attributed", codebook.model_id, 0, [Match(name, 0, **match_fields)])
    outputs = output_log.identify_outputs(source, result, codebook).concepts[0].outputs
    return [(output.status, output.id) for output in outputs]


@pytest.fixture
def photo_ids(output_log):
    records = output_log.record_outputs([create_photo(seed) for seed in range(3)], IMAGE_CODEBOOK, ["ana"] * 3)
    return [record.id for record in records]


def test_an_edited_image_matches_its_own_record(output_log, photo_ids):
    photo = create_photo(1)
    edited = {name: attack(photo) for name, attack in IMAGE_ATTACKS.items()}
    edited |= {method.name: photo.crop((170, 0, 384, 320)).transpose(method) for method in Image.Transpose}
    outputs = {name: find_outputs(output_log, image) for name, image in edited.items()}
    assert outputs == {name: [("matched", photo_ids[1])] for name in edited}


def test_a_copied_watermark_is_attributed_but_unmatched(registry, output_log):
    record = output_log.record_output(genuine := registry.mark(create_photo(0), "ana"), registry.codebook, "ana")
    results = registry.attribute([genuine, registry.mark(create_photo(1), "ana")], output_log=output_log)
    (matched,), (unmatched,) = (result.concepts[0].outputs for result in results)
    assert (matched.status, matched.id, matched.time) == ("matched", record.id, record.time)
    assert (unmatched.status, unmatched.id) == ("unmatched", None)


def test_only_the_concepts_own_records_are_compared(output_log, photo_ids):
    assert find_outputs(output_log, create_photo(0), name="bo") == [("not-logged", None)]
    record = output_log.record_output(create_photo(1), IMAGE_CODEBOOK, ["BO", "cy"])
    assert find_outputs(output_log, create_photo(0), name="bo") == [("unmatched", None)]
    assert find_outputs(output_log, create_photo(1), name="cy") == [("matched", record.id)]
    assert find_outputs(output_log, create_photo(0), name="bo", marked_as=("ana",)) == [("matched", photo_ids[0])]
    other_model = IMAGE_CODEBOOK.replace(model_id="acme/v2")
    assert find_outputs(output_log, create_photo(0), other_model) == [("not-logged", None)]


def test_an_output_without_a_concept_is_compared_for_every_concept(output_log, photo):
    record = output_log.record_output(photo, IMAGE_CODEBOOK, [])
    assert find_outputs(output_log, photo, name="bo") == [("matched", record.id)]


def test_each_region_is_looked_up(output_log, photo_ids):
    grid = Image.new("RGB", (1200, 400), "white")
    for index, seed in enumerate((2, 0, 3)):
        grid.paste(create_photo(seed), (400 * index + 8, 40))
    regions = tuple((400 * index, 32, 400 * index + 400, 368) for index in range(3))
    expected = [("matched", photo_ids[2]), ("matched", photo_ids[0]), ("unmatched", None)]
    assert find_outputs(output_log, grid, regions=regions) == expected
    too_small = (0, 0, 90, 90), (200, 200, 290, 290)
    assert find_outputs(output_log, create_photo(1), regions=too_small) == [("matched", photo_ids[1])]


def test_added_content_gives_a_partial_match(output_log, photo_ids):
    image = create_photo(0)
    ImageDraw.Draw(image).ellipse((150, 110, 230, 190), "white", "black", 14)
    assert find_outputs(output_log, image) == [("partial", photo_ids[0])]


@pytest.mark.parametrize("size", [(1, 1), (900, 3), (64, 64)])
def test_a_uniform_image_is_inconclusive(output_log, size):
    output_log.record_output(image := Image.new("LA", size, (90, 255)), IMAGE_CODEBOOK, "ana")
    assert find_outputs(output_log, image) == [("inconclusive", None)]


def test_repeats_of_an_output_are_alternatives(output_log, photo_ids, photo):
    repeat = output_log.record_output(photo, IMAGE_CODEBOOK, "ana")
    result = Attribution("attributed", "acme/v1", 0, [Match("ana", 0)])
    (output,) = output_log.identify_outputs(photo, result, IMAGE_CODEBOOK).concepts[0].outputs
    assert (output.id, output.alternatives) == (photo_ids[0], (repeat.id,))


def test_edited_audio_matches_its_own_record(output_log):
    clips = [AudioStream.from_samples(create_music(seed, 5), 16_000) for seed in range(3)]
    records = output_log.record_outputs(clips[:2], AUDIO_CODEBOOK, ["ana", "ana"])
    for name in ("MP3, 64 kbit/s", "gain -20 dB", "pink noise, 20 dB SNR", "2 s excerpt", "5% slower"):
        assert find_outputs(output_log, AUDIO_ATTACKS[name](clips[1]), AUDIO_CODEBOOK) == [("matched", records[1].id)]
    assert find_outputs(output_log, clips[2], AUDIO_CODEBOOK) == [("unmatched", None)]
    assert find_outputs(output_log, clips[0], AUDIO_CODEBOOK, spans=((1, 2),)) == [("inconclusive", None)]


def test_audio_is_compared_within_its_spans(output_log):
    long_clip, other = create_music(0, 32), create_music(1, 8)
    record = output_log.record_output(long_clip, AUDIO_CODEBOOK, "ana", sampling_rate=16_000)
    excerpt = long_clip[:, 370_123:434_123]  # crosses the start of the second thumbnail
    joined = AudioStream.from_samples(np.hstack([excerpt, other]), 16_000)
    assert find_outputs(output_log, joined, AUDIO_CODEBOOK) == [("partial", record.id)]
    expected = [("matched", record.id), ("unmatched", None)]
    assert find_outputs(output_log, joined, AUDIO_CODEBOOK, spans=((0, 4), (4, 12))) == expected


def test_a_video_matches_if_most_of_its_frames_do(output_log, tmp_path):
    frames, others = ([create_photo(x).crop((9 * i, 0, 9 * i + 128, 96)) for i in range(20)] for x in range(2))
    record = output_log.record_output(np.stack(frames), IMAGE_CODEBOOK, "ana")
    assert record.media_type == "video"
    trimmed = [crop_area(frame, 0.6) for frame in frames[7:]]
    for video, status in ((trimmed, "matched"), (frames[:4] + others, "partial"), (others, "unmatched")):
        write_video(video, tmp_path / "video.mp4", 8, crf=28)
        assert find_outputs(output_log, tmp_path / "video.mp4") == [(status, None if video is others else record.id)]
    assert find_outputs(output_log, frames[13]) == [("matched", record.id)]
