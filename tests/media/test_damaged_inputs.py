"""Damaged files, failed writes and bad directory entries give errors, never shorter output or a stopped batch."""

import os
import resource
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from diffusers_provenance.core.errors import UnreadableFile
from diffusers_provenance.media.audio.metadata import get_audio_conversion_warnings
from diffusers_provenance.media.audio.reading import MAX_STREAMS, AudioStream, load_audio, load_streams
from diffusers_provenance.media.audio.writing import get_audio_format, write_audio, write_streams
from diffusers_provenance.media.files import iter_media_files, list_files
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.media.media_types import MEDIA_TYPES

from ..helpers.audio import create_audio_registry, create_music, save_audio
from ..helpers.containers import write_container
from ..helpers.images import get_names

RATE = 48_000
SAMPLES = create_music(0, 3.017, RATE)


@pytest.mark.parametrize(
    "suffix", [".ogg", ".opus", ".wav", ".aiff", ".flac", ".mp3", ".m4a", ".aac", ".mka", ".caf", ".au", ".w64"]
)
def test_truncated_audio_is_an_error(tmp_path, suffix):
    data = save_audio(tmp_path / f"in{suffix}", SAMPLES, RATE).read_bytes()
    assert 0 <= load_audio(data).read_all().shape[1] - SAMPLES.shape[1] <= (2048 if suffix == ".aac" else 0)
    with pytest.raises(UnreadableFile, match="truncated"):
        load_audio(data[: int(0.71 * len(data))]).read_all()


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize(
    ("suffix", "codec"), [(".ogg", "libopus"), (".flac", "flac"), (".mka", "aac"), (".ts", "mp2"), (".wma", "wmav2")]
)
def test_damage_in_the_middle_is_an_error(tmp_path, suffix, codec, is_deleted):
    data = write_container(tmp_path / f"in{suffix}", codec, SAMPLES, RATE).read_bytes()
    start, count = int(0.41 * len(data)), len(data) // 5
    damaged = data[:start] + bytes(0 if is_deleted else count) + data[start + count :]
    for allow_truncated in (False, True):
        with pytest.raises(UnreadableFile, match="damaged"):
            load_audio(damaged, allow_truncated=allow_truncated).read_all()


UNFINISHED_RECORDINGS = [(".ogg", "libopus"), (".ts", "mp2"), (".ts", "aac"), (".m2ts", "ac3")]


@pytest.mark.parametrize(("suffix", "codec"), UNFINISHED_RECORDINGS)
def test_an_unfinished_recording_is_decoded_up_to_its_end_on_request(tmp_path, suffix, codec):
    data = write_container(tmp_path / f"in{suffix}", codec, SAMPLES, RATE).read_bytes()
    expected = load_audio(data).read_all()
    sizes = np.random.default_rng(0).integers(0.7 * len(data), 0.98 * len(data), 8).tolist()
    if suffix == ".ogg":  # at a page boundary, and inside a page header
        sizes += [data.rindex(b"OggS") + extra for extra in (0, 2, 11, 28)]
    for size in sizes:
        samples = load_audio(data[:size], allow_truncated=True).read_all()
        length = samples.shape[1] - 4096  # the last frame may be incomplete
        assert length > RATE
        np.testing.assert_array_equal(samples[:, :length], expected[:, :length])
        with pytest.raises(UnreadableFile, match="truncated"):
            load_audio(data[:size]).read_all()


@pytest.mark.parametrize(("suffix", "codec"), UNFINISHED_RECORDINGS[:2])
def test_an_unfinished_recording_is_attributed_but_not_marked(tmp_path, suffix, codec):
    registry = create_audio_registry()
    path = write_container(tmp_path / f"in{suffix}", codec, registry.mark(SAMPLES, "ana", sampling_rate=RATE), RATE)
    path.write_bytes(path.read_bytes()[:-1001])
    assert get_names(registry.attribute(path)) == ["ana"]
    assert MEDIA_TYPES["audio"].hash_content(path)
    with pytest.raises(UnreadableFile, match="truncated"):
        registry.mark_file(path, tmp_path / "out.wav", "ana")


def test_missing_ogg_pages_are_an_error(tmp_path):
    pages = save_audio(tmp_path / "in.ogg", SAMPLES, RATE).read_bytes().split(b"OggS")
    for kept, cause in [(pages[:4] + pages[5:], "pages are missing"), (pages[:-1], "end-of-stream")]:
        with pytest.raises(UnreadableFile, match=cause):
            load_audio(b"OggS".join(kept))


def test_a_wav_written_to_a_pipe_is_read(tmp_path):
    data = save_audio(tmp_path / "in.wav", SAMPLES, RATE).read_bytes()
    offset = data.index(b"data") + 4
    assert load_audio(data[:offset] + b"\xff" * 4 + data[offset + 4 :]).read_all().shape == SAMPLES.shape


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("suffix", [".ogg", ".opus", ".wav", ".flac", ".mp3", ".m4a"])
@pytest.mark.parametrize("fraction", [0.6, 0.999])
def test_a_failed_write_raises_its_cause(tmp_path, suffix, fraction):
    audio, path = AudioStream.from_samples(SAMPLES, RATE), tmp_path / f"out{suffix}"
    write_audio(audio, path, get_audio_format(suffix))
    with pytest.raises(OSError, match="too large"), limit_file_size(int(fraction * path.stat().st_size)):
        write_audio(audio, path, get_audio_format(suffix))


@pytest.mark.parametrize("suffix", [".m4a", ".mka"])
def test_audio_streams_keep_their_order_language_title_and_disposition(tmp_path, suffix):
    tags = [{"language": "deu", "title": "Commentary"}, {"language": "fra", "title": "Main"}]
    streams = [
        replace(
            AudioStream.from_samples(SAMPLES[:, :length], RATE),
            stream_index=index,
            stream_tags=tags[index],
            disposition=index,
        )
        for index, length in enumerate([70_001, 90_003])
    ]
    write_streams(streams, source := tmp_path / f"in{suffix}", get_audio_format(suffix))
    streams = load_streams(source)
    write_streams(streams, target := tmp_path / f"out{suffix}", get_audio_format(suffix))
    saved = load_streams(target)
    assert [(audio.stream_index, audio.stream_tags, audio.read_all().shape[1]) for audio in saved] == [
        (1, tags[1], 90_003),
        (0, tags[0], 70_001),
    ]
    assert get_audio_conversion_warnings(streams, saved) == []
    write_streams(streams, target := tmp_path / "out.wav", get_audio_format(".wav"))
    assert load_audio(target).read_all().shape[1] == 90_003
    assert get_audio_conversion_warnings(streams, load_streams(target)) == ["1 of 2 audio streams was not kept"]


def test_too_many_streams_are_refused(tmp_path):
    streams = [AudioStream.from_samples(SAMPLES[:, :4800], RATE)] * (MAX_STREAMS + 1)
    with pytest.raises(ValueError, match="does not contain"):
        write_streams(streams, tmp_path / "in.mka", get_audio_format(".mka"))
    with pytest.raises(UnreadableFile, match="17 audio streams; the limit is 16"):
        load_streams(tmp_path / "in.mka")


def test_a_directory_scan_attributes_soundtracks_and_skips_silent_videos(tmp_path, caplog):
    registry, directory = create_audio_registry(), tmp_path / "files"
    directory.mkdir()
    marked = registry.mark(SAMPLES, "ana", sampling_rate=RATE)
    codecs = {".mp4": "aac", ".mkv": "flac", ".ts": "mp2", ".avi": "pcm_s16le"}
    codecs |= {".aac": "aac", ".m4b": "aac", ".wma": "wmav2", ".caf": "pcm_s16le", ".au": "pcm_s16be"}
    for index, (suffix, codec) in enumerate(codecs.items()):
        write_container(directory / f"{index}{suffix}", codec, marked, RATE, has_video=index < 4)
    write_container(directory / "silent.mp4", None, SAMPLES, RATE, has_video=True)
    (directory / "source.ts").write_text("export const answer = 42;\n")
    results = [(path.suffix, get_names(registry.attribute(path))) for path in iter_media_files([directory], ["audio"])]
    assert results == [(suffix, ["ana"]) for suffix in codecs]
    assert "silent.mp4' and 1 more" in caplog.text
    assert registry.mark_file(directory / "1.mkv", tmp_path / "out.flac", "ana") == [
        "1 of 1 video streams was not kept"
    ]


def test_a_playlist_is_refused_with_the_reason():
    with pytest.raises(UnreadableFile, match="playlists"):
        load_audio(b"ffconcat version 1.0\nfile song.wav\n")


def test_only_system_files_and_hidden_directories_are_skipped(tmp_path, caplog):
    expected = ["...And Justice/one.png", "...and justice.png", ".38 Special/two.png", ".cover.png"]
    skipped = ["._cover.png", ".gitignore", ".git/a.png", ".drafts/a.png", ".0123456789abcdef.partial.png"]
    for name in expected + skipped:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_files(tmp_path) == [tmp_path / name for name in expected]
    assert ".drafts" in caplog.text


@pytest.mark.parametrize("modality", MEDIA_TYPES)
def test_each_unreadable_entry_is_one_files_error(tmp_path, monkeypatch, modality):
    (tmp_path / "dangling").symlink_to("absent")
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "locked").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    (last_file := tmp_path / ("z.png" if modality == "image" else "z.wav")).touch()

    def refuse_locked(list_directory, path):  # permission bits do not stop root
        if Path(path).name == "locked":
            raise PermissionError
        return list_directory(path)

    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, partial(refuse_locked, getattr(os, name)))
    *bad_entries, last_entry = iter_media_files([tmp_path], [modality])
    assert last_entry == last_file
    for path, cause in zip(bad_entries, ["does not exist", "FIFO", "directory", "symbolic links"], strict=True):
        with pytest.raises(UnreadableFile, match=cause):
            MEDIA_TYPES[modality].dataset_class.decode(path)


def test_running_out_of_memory_is_one_files_error(tmp_path, monkeypatch):
    Image.new("RGB", (20, 20)).save(tmp_path / "in.png")
    audio = load_audio(save_audio(tmp_path / "in.wav", SAMPLES, RATE))

    def fail_allocation(*_):
        raise MemoryError

    monkeypatch.setattr(Image.Image, "tobytes", fail_allocation)
    monkeypatch.setattr(np, "abs", fail_allocation)
    for decode in (lambda: load_image(tmp_path / "in.png"), audio.read_all):
        with pytest.raises(UnreadableFile, match="not enough memory"):
            decode()
