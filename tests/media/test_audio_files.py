"""Marking an audio file preserves its format and metadata, or reports what was dropped."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

from diffusers_provenance import CannotCarryMark, ProvenanceError
from diffusers_provenance.media.audio.metadata import count_contents
from diffusers_provenance.media.audio.reading import load_audio
from diffusers_provenance.media.image.writing import encode_pil_image

from ..helpers.audio import create_audio_registry, create_music, save_audio
from ..helpers.containers import replace_id3_tag
from ..helpers.images import get_names


@pytest.fixture
def registry():
    return create_audio_registry()


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"),
    [
        (".wav", 11_025, 1),
        (".WAV", 48_000, 8),
        (".aiff", 44_100, 2),
        (".flac", 96_000, 6),
        (".mp3", 44_100, 2),
        (".mp3", 16_000, 1),
        (".m4a", 44_100, 6),
        (".ogg", 32_000, 6),
        (".opus", 48_000, 6),
    ],
)
def test_a_file_keeps_its_rate_channels_length_and_tags(registry, tmp_path, suffix, rate, channels):
    samples = create_music(0, 2.013, rate, channels) * np.linspace(1, 0.3, channels, dtype=np.float32)[:, None]
    source = save_audio(tmp_path / f"in{suffix}", samples, rate, tags={"title": "Zoë's song"})
    assert registry.mark_file(source, tmp_path / f"out{suffix}", "ana") == []
    marked = load_audio(tmp_path / f"out{suffix}")
    assert (marked.rate, marked.read_all().shape) == (rate, samples.shape)
    assert "Zoë's song" in marked.tags.values()
    full_range = [channel for channel in range(channels) if channel != 3]  # lossy codecs filter the LFE
    np.testing.assert_allclose(marked.read_all().std(axis=1)[full_range], samples.std(axis=1)[full_range], rtol=0.1)
    assert get_names(registry.attribute((tmp_path / f"out{suffix}").read_bytes())) == ["ana"]


@pytest.mark.parametrize(("name", "bits"), [("a.wav", 16), ("a.wav", 24), ("a.flac", 16), ("a.flac", 24)])
def test_lossless_files_keep_their_depth(registry, tmp_path, name, bits):
    source = save_audio(tmp_path / name, create_music(0, 2), codec="pcm", bits=bits)
    registry.mark_file(source, tmp_path / "out" / name, "ana")
    assert load_audio(tmp_path / "out" / name).bits == bits


def test_resampling_and_downmixing_are_reported(registry, tmp_path):
    source = save_audio(tmp_path / "in.wav", create_music(0, 2, 96_000, 6), 96_000)
    resampled, mixed = registry.mark_file(source, tmp_path / "out.mp3", "ana")
    assert "from 96000 to 48000 Hz" in resampled
    assert "from 6 channels" in mixed


def test_cover_art_is_kept(registry, tmp_path):
    with av.open(tmp_path / "in.mp3", "w") as container:
        audio, cover = container.add_stream("libmp3lame", rate=16_000, layout="mono"), container.add_stream("png")
        cover.disposition, cover.cctx.pix_fmt = av.stream.Disposition.attached_pic, "rgb24"
        packet = av.Packet(encode_pil_image(Image.new("RGB", (8, 8), "red")))
        packet.stream, packet.pts, packet.dts = cover, 0, 0
        frame = av.AudioFrame.from_ndarray(create_music(0, 2), "flt", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        container.mux([packet, *audio.encode(frame), *audio.encode(None)])
    for suffix in (".mp3", ".m4a", ".flac"):
        assert registry.mark_file(tmp_path / "in.mp3", tmp_path / f"out{suffix}", "ana") == []
        assert count_contents(load_audio(tmp_path / f"out{suffix}"))["cover"] == 1
    assert registry.mark_file(tmp_path / "in.mp3", tmp_path / "out.wav", "ana") == ["cover art was not kept"]


@pytest.mark.parametrize("suffix", [".mp3", ".m4a", ".flac", ".wav", ".aiff", ".ogg", ".opus"])
def test_every_artist_is_kept_and_chapters_are_kept_or_reported(registry, tmp_path, suffix):
    chapter = b"c1\0" + struct.pack(">IIii", 0, 1500, -1, -1)
    source = replace_id3_tag(
        save_audio(tmp_path / "in.mp3", create_music(0, 2, 48_000), 48_000), TPE1=b"\3Ana\0Bo", CHAP=chapter
    )
    warnings = registry.mark_file(source, tmp_path / f"out{suffix}", "ana")
    saved = load_audio(tmp_path / f"out{suffix}")
    assert saved.read_all().shape == (1, 96_000)
    assert "Ana;Bo" in saved.tags.values()
    assert warnings == ([] if count_contents(saved)["chapter"] else ["chapters were not kept"])
    assert count_contents(saved)["chapter"] or suffix != ".mp3"


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".ogg"])
def test_tags_in_a_windows_code_page_are_kept_or_reported(registry, tmp_path, suffix):
    source, notice = (
        save_audio(tmp_path / "in.wav", create_music(0, 2), tags={"copyright": "c Zoe"}),
        "© Zoë".encode("cp1252"),
    )
    source.write_bytes(source.read_bytes().replace(b"c Zoe", notice))
    warnings = registry.mark_file(source, target := tmp_path / f"out{suffix}", "ana")
    assert get_names(registry.attribute(target)) == ["ana"]
    assert notice in target.read_bytes() if suffix == ".wav" else warnings == ["the tags copyright were not kept"]


@pytest.mark.parametrize("trailer", [bytes(5000), b"LYRICSBEGIN" + b"x" * 900, None])
def test_undecodable_mp3_packets_are_skipped_and_reported(registry, tmp_path, trailer):
    source = save_audio(tmp_path / "in.mp3", create_music(0, 3))
    source.write_bytes(source.read_bytes() + (trailer or source.read_bytes()))
    assert "skipped" in registry.mark_file(source, tmp_path / "out.mp3", "ana")[0]
    assert load_audio(tmp_path / "out.mp3").read_all().shape[1] >= (48_000 if trailer else 96_000)
    assert get_names(registry.attribute(tmp_path / "out.mp3")) == ["ana"]


def test_a_failure_to_mark_leaves_no_files(registry, tmp_path):
    with pytest.raises(CannotCarryMark):
        registry.mark_file(
            save_audio(tmp_path / "in.wav", np.zeros((1, 32_000), np.float32)), tmp_path / "out.wav", "ana"
        )
    assert [file.name for file in tmp_path.iterdir()] == ["in.wav"]


def test_a_playlist_is_not_followed(registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_audio(tmp_path / "private.wav", create_music(0, 2))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(ProvenanceError, match="cannot read"):
        registry.attribute("list.wav")
