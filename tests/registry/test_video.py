"""Attribution of video files."""

import io

import numpy as np
import pytest
from PIL import Image

from diffusers_provenance import ProvenanceError, Registries
from diffusers_provenance.core import UnreadableFile
from diffusers_provenance.media.files import iter_media_files
from diffusers_provenance.media.media_types import detect_modality
from diffusers_provenance.media.video import reading
from diffusers_provenance.media.video.reading import load_video
from diffusers_provenance.media.video.writing import write_video

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.containers import write_container
from ..helpers.images import create_image_registry, get_names
from ..helpers.video import create_frames, save_video


@pytest.fixture(scope="module")
def clips():
    registry = create_image_registry()
    return {name: registry.mark(create_frames(seed), name) for seed, name in enumerate(["ana", "bo"])}


@pytest.fixture(scope="module")
def audio_registry():
    return create_audio_registry(seed=2)


@pytest.fixture(scope="module")
def soundtrack(audio_registry):
    return audio_registry.mark(create_music(0, 3), "cy", sampling_rate=16_000)


def test_each_clip_of_a_joined_video_is_named_with_its_span(registry, clips, tmp_path):
    path = save_video(tmp_path / "joined.mp4", [*clips["ana"], *create_frames(2), *clips["bo"]])
    spans = {match.name: match.spans for match in registry.attribute(path).concepts}
    assert spans == {"ana": ((0, 0.4),), "bo": ((0.8, 1.2),)}
    assert registry.with_random_key().attribute(path).verdict == "not-found"


def test_pooling_finds_a_watermark_that_no_frame_shows(registry, tmp_path):
    frames = [create_frames(seed, 1)[0] for seed in range(12)]
    pairs = list(zip(frames, registry.mark(frames, "bo"), strict=True))
    for strength in 0.15 * 0.75 ** np.arange(10):
        path = save_video(tmp_path / "weak.mp4", [Image.blend(*pair, strength) for pair in pairs])
        if not any(registry.attribute(frame.image).concepts for frame in load_video(path).iter_frames(12)):
            break
    assert get_names(registry.attribute(path)) == ["bo"]


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_frames_are_rotated_as_a_player_shows_them(clips, rotation, tmp_path):
    preview = load_video(save_video(tmp_path / "phone.mov", clips["ana"], rotation=rotation)).load_preview()
    assert np.abs(np.asarray(preview.to_pil(), float) - clips["ana"][0]).mean() < 8


@pytest.mark.parametrize("keyframe_interval", [5, 250])
@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.avi", "a.webm"])
def test_a_bounded_number_of_frames_covers_the_video(name, keyframe_interval, tmp_path):
    frames = [Image.new("RGB", (32, 32), (4 * index,) * 3) for index in range(60)]
    codec = {"a.avi": "mpeg4", "a.webm": "libvpx"}.get(name, "libx264")
    video = load_video(save_video(tmp_path / name, frames, codec=codec, keyframe_interval=keyframe_interval))
    samples = list(video.iter_frames(6))
    assert [frame.start for frame in samples] + [video.seconds] == pytest.approx(range(7))
    assert [int((255 * frame.image.pixels.mean() + 2) / 40) for frame in samples] == list(range(6))


def test_frames_and_soundtrack_share_one_false_positive_rate(registry, audio_registry, clips, soundtrack, tmp_path):
    path = save_video(tmp_path / "both.mp4", clips["ana"], samples=soundtrack)
    result = Registries([registry, audio_registry]).attribute(io.BytesIO(path.read_bytes()))
    p_values = {match.name: match.p_value for item in (result, *result.others) for match in item.concepts}
    matches = [member.attribute(path).concepts[0] for member in (registry, audio_registry)]
    assert p_values == pytest.approx({match.name: 2 * match.p_value for match in matches}, abs=0)
    assert p_values.keys() == {"ana", "cy"}
    silent_path = save_video(tmp_path / "silent.mp4", clips["ana"])
    assert get_names(Registries([registry, audio_registry]).attribute(silent_path)) == ["ana"]


def test_unreadable_frames_hide_no_soundtrack_and_never_give_not_found(
    registry, audio_registry, clips, soundtrack, tmp_path, monkeypatch
):
    monkeypatch.setattr(reading, "MAX_FRAME_PIXELS", 100)
    path = save_video(tmp_path / "large.mp4", clips["ana"], samples=soundtrack)
    assert get_names(Registries([registry, audio_registry]).attribute(path)) == ["cy"]
    with pytest.raises(UnreadableFile, match="160 x 128"):
        Registries([registry, audio_registry.with_random_key()]).attribute(path)


def test_limits_and_damage_are_reported(registry, audio_registry, clips, soundtrack, tmp_path, monkeypatch):
    path = save_video(tmp_path / "clip.mp4", clips["ana"], samples=soundtrack)
    with pytest.raises(UnreadableFile, match="longer than the limit"):
        load_video(path, max_seconds=0.2)
    with pytest.raises(UnreadableFile, match="longer than the limit"):
        Registries([audio_registry]).attribute(load_video(path, max_seconds=1))
    (cut_path := tmp_path / "cut.mp4").write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UnreadableFile, match=r"cut\.mp4 as video: it is truncated"):
        registry.attribute(cut_path)
    monkeypatch.setattr(reading, "MAX_DECODED_PIXELS", 160 * 128)
    with pytest.raises(UnreadableFile, match="too few keyframes"):
        registry.attribute(path)


def test_files_are_classified_by_content_where_the_suffix_is_not_enough(registry, clips, soundtrack, tmp_path):
    video_path = save_video(tmp_path / "clip.mp4", clips["ana"])
    audio_path = write_container(tmp_path / "song.mp4", "aac", soundtrack, 16_000)
    (tmp_path / "damaged.mkv").write_bytes(b"\0" * 100)
    (tmp_path / "source.ts").write_text("export const answer = 42;\n")
    clips["ana"][0].save(image_path := tmp_path / "photo.avif")
    files = iter_media_files([tmp_path], Registries([registry]).input_modalities)
    assert [path.name for path in files] == ["clip.mp4", "damaged.mkv", "photo.avif"]
    contents = [path.read_bytes() for path in (video_path, audio_path, image_path)]
    assert list(map(detect_modality, [*contents, b"text"])) == ["video", "audio", "image", None]


def test_write_video_pads_odd_sides_and_refuses_mixed_sizes(tmp_path):
    write_video(create_frames(0, 3, (33, 21)), path := tmp_path / "odd.mp4", 12.5)
    video = load_video(path)
    assert (video.width, video.height, video.seconds) == (34, 22, pytest.approx(0.24))
    with pytest.raises(ProvenanceError, match="frame 1 differs"):
        write_video([Image.new("RGB", (32, 32)), Image.new("RGB", (48, 32))], path, 10)
