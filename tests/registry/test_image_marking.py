"""Marking images in batches, and marking large images through a reduced copy."""

import numpy as np
import pytest
import torch
from PIL import Image

from diffusers_provenance import CannotCarryMark, ProvenanceError
from diffusers_provenance.codecs import EchoCodec
from diffusers_provenance.core import UnreadableFile
from diffusers_provenance.media.image import channels
from diffusers_provenance.media.image.reading import load_frames
from diffusers_provenance.registry.file_marking import mark_files

from ..helpers.images import compute_psnr, create_photo, get_names

SIZE = 150, 91


@pytest.fixture
def embedded_counts(monkeypatch):
    """The batch size of each embedding that the codec has yielded."""
    counts, iter_embeddings = [], EchoCodec.iter_embeddings

    def iter_counted_embeddings(self, batch, payloads):
        for marked in iter_embeddings(self, batch, payloads):
            counts.append(len(marked))
            yield marked

    monkeypatch.setattr(EchoCodec, "iter_embeddings", iter_counted_embeddings)
    return counts


def create_artwork():
    image = Image.new("RGB", SIZE, "white")
    image.paste((200, 30, 60), (20, 10, 130, 80))
    return image


def test_a_mixed_batch_is_marked_like_a_loop(registry, embedded_counts):
    photo = create_photo(0, SIZE)
    sources = [photo, create_photo(1, (45, 37)), create_artwork(), np.asarray(photo.convert("L")), np.asarray(photo)]
    concepts = [["ana"], ["bo"], ["cy"], ["bo"], ["ana", "cy"]]
    marked = registry.mark_batch(sources, concepts)
    assert embedded_counts[0] == 3
    for source, names, actual in zip(sources, concepts, marked, strict=True):
        expected = registry.mark(source, names)
        assert type(actual) is type(expected)
        assert np.abs(np.asarray(actual, int) - expected).mean() < 0.01


def test_a_concurrent_check_of_the_source_changes_no_result(registry, request):
    photo = create_photo(0, SIZE)
    expected = registry.mark(photo, "ana")
    request.getfixturevalue("two_threads")
    assert np.abs(np.asarray(registry.mark(photo, "ana"), int) - expected).mean() < 0.01
    with pytest.raises(CannotCarryMark, match=r"already carries the mark of .?ana"):
        registry.mark(expected.rotate(180), "bo")


def test_only_the_failed_items_are_retried(registry, embedded_counts):
    sources = [create_photo(0, SIZE), Image.new("RGB", SIZE, "grey"), create_photo(1, SIZE)]
    with pytest.raises(CannotCarryMark, match="item 1: the mark could not be read back"):
        registry.mark_batch(sources, ["ana", "bo", "cy"])
    assert embedded_counts == [3, 1, 1, 1, 1]


def test_the_error_of_a_tensor_batch_names_the_item(registry):
    batch = torch.from_numpy(np.stack([create_photo(0, SIZE)] * 3)).permute(0, 3, 1, 2) / 255
    batch[1] = registry.mark(batch[1], "ana").flip(2)
    with pytest.raises(CannotCarryMark, match="item 1: it already carries the mark of 'ana'"):
        registry.mark(batch, "bo")
    batch[2, 0, 0, 0] = torch.nan
    with pytest.raises(ProvenanceError, match=r"item 2: .*\[0, 1\]"):
        registry.mark(batch, "bo")
    assert registry.mark_batch(batch[:0], []).shape == batch[:0].shape


def test_a_failed_file_does_not_affect_its_batch(registry, tmp_path):
    create_photo(0, SIZE).save(tmp_path / "in.png", exif=b"Exif\0\0" + bytes(70_000))  # too long for JPEG
    (tmp_path / "text.png").write_text("not an image")
    names = [("in.png", "a.png"), ("in.png", "b.jpg"), ("text.png", "c.png"), ("in.png", "d.svg"), ("in.png", "e.bmp")]
    results = mark_files(registry, [(tmp_path / source, tmp_path / target, "ana") for source, target in names])
    assert list(map(type, results)) == [list, ProvenanceError, UnreadableFile, ProvenanceError, list]
    assert sorted(path.name for path in tmp_path.glob("?.*")) == ["a.png", "e.bmp"]
    assert get_names(registry.attribute(tmp_path / "e.bmp")) == ["ana"]


def test_an_animation_is_one_batch_and_reports_its_blank_frames(registry, embedded_counts, tmp_path):
    frames = [create_photo(seed, (45, 37)) for seed in range(3)]
    frames.insert(2, Image.new("RGB", (45, 37), "navy"))
    frames[0].save(tmp_path / "in.gif", save_all=True, append_images=frames[1:])
    messages = registry.mark_file(tmp_path / "in.gif", tmp_path / "out.gif", "ana")
    assert (messages, embedded_counts[0]) == (["1 of its 4 frames could not carry the mark"], 4)
    results = registry.attribute(load_frames(tmp_path / "out.gif"))
    assert list(map(get_names, results)) == [["ana"], ["ana"], [], ["ana"]]


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", ".png"), ("RGBA", ".jpg"), ("L", ".png")])
def test_a_large_image_is_marked_through_a_reduced_copy(registry, monkeypatch, tmp_path, mode, suffix):
    for name, value in (("_MAX_UNREDUCED_PIXELS", 100_000), ("_MAX_REDUCED_PIXELS", 60_000), ("_MIN_REDUCED_SIDE", 64)):
        monkeypatch.setattr(channels, name, value)
    source = create_photo(0, (236, 190)).resize((707, 569)).convert(mode)
    source.paste((255,) * (len(mode) - 1) + (0,), (0, 0, 100, 569))
    source.save(tmp_path / "in.png", compress_level=0)
    registry.mark_file(tmp_path / "in.png", target := tmp_path / f"out{suffix}", "ana")
    assert get_names(registry.attribute(target)) == ["ana"]
    assert compute_psnr(Image.open(target).convert("RGB"), source.convert("RGB")) > 38
    with pytest.raises(CannotCarryMark, match="already carries the mark of 'ana'"):
        registry.mark(target, "bo")
