"""Batches, and audio arrays that may be a batch or one multichannel clip."""

import numpy as np
import pytest
import torch
from PIL import Image

from diffusers_provenance import CannotCarryMark, ProvenanceError
from diffusers_provenance.core.errors import UnreadableFile
from diffusers_provenance.media.image import arrays as image_arrays

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.images import create_image_registry, create_photo, get_names

RATE = {"sampling_rate": 16_000}


def list_names(results):
    return [sorted(get_names(result)) for result in results]


def create_batch(count=2):
    return np.concatenate([create_music(seed, 2.3) for seed in range(count)])


@pytest.mark.parametrize("convert", [list, np.stack])
def test_each_image_gets_its_own_concepts(convert):
    registry, sources = create_image_registry(), convert([create_photo(seed, (201, 163)) for seed in range(2)])
    marked = registry.mark_batch(sources, ["ana", ["bo", "cy"]])
    assert type(marked) is type(sources)
    assert list_names(registry.attribute_batch(marked)) == [["ana"], ["bo", "cy"]]
    with pytest.raises(ProvenanceError, match=r"ambiguous.*mark_batch\(sources, \[names\] \* 2\)"):
        registry.mark(sources, ["ana", "bo"])


@pytest.mark.parametrize("convert", [list, np.asarray, torch.from_numpy, lambda rows: np.stack([rows, rows / 2], 1)])
def test_each_clip_gets_its_own_concept(convert):
    registry, sources = create_audio_registry(), convert(create_batch())
    marked = registry.mark_batch(sources, ["ana", "bo"], **RATE)
    assert (type(marked), marked[0].shape) == (type(sources), sources[0].shape)
    assert list_names(registry.attribute_batch(marked, **RATE)) == [["ana"], ["bo"]]
    with pytest.raises(ProvenanceError, match="mark_batch"):
        registry.mark(sources, ["ana", "bo"], **RATE)


@pytest.mark.parametrize(
    ("sources", "concepts", "message"),
    [
        (np.zeros((2, 9000)), "ab", "one entry"),
        (np.zeros((2, 9000)), ["ana"], "each of the 2 items, got 1"),
        (np.zeros(9000), ["ana"], "a batch of audio"),
        (np.zeros((2, 9000)), ["ana", "bo"], "item 0: the mark could not be read back"),
    ],
)
def test_an_invalid_batch_is_an_error(sources, concepts, message):
    with pytest.raises(ProvenanceError, match=message):
        create_audio_registry().mark_batch(sources, concepts, **RATE)


def test_uncorrelated_rows_are_each_marked_within_their_snr_budget():
    registry, batch = create_audio_registry(), create_batch() * np.float32([[1], [0.01]])
    marked = registry.mark(batch, "ana", **RATE)
    assert list_names(registry.attribute_batch(marked, **RATE)) == [["ana"], ["ana"]]
    assert (np.square(marked - batch).sum(axis=1) < 10**-2.6 * np.square(batch).sum(axis=1)).all()
    assert get_names(registry.attribute(marked, **RATE)) == ["ana"]


def test_the_verdicts_of_different_clips_are_not_merged():
    registry, batch = create_audio_registry(), create_batch()
    marked = registry.mark_batch(batch, ["ana", "bo"], **RATE)
    copies = registry.mark_batch(batch[[0, 0]], ["ana", "bo"], **RATE)
    for rows in (marked, np.stack([marked[0], batch[1]]), copies):
        with pytest.raises(ProvenanceError, match=r"attribute_batch.*\(samples, channels\)"):
            registry.attribute(rows, **RATE)
    with pytest.raises(ProvenanceError, match="attribute_batch"):
        registry.audit(marked, **RATE)
    assert registry.audit(list(marked), **RATE).samples == 2
    assert registry.audit(marked[None], **RATE).samples == 1
    assert sorted(get_names(registry.attribute(marked.T, **RATE))) == ["ana", "bo"]


def test_stereo_takes_two_concepts():
    registry = create_audio_registry()
    marked = registry.mark(create_music(0, 3, channels=2), ["ana", "bo"], **RATE)
    assert sorted(get_names(registry.attribute(marked, **RATE))) == ["ana", "bo"]


def test_more_rows_than_channels_names_the_batch_methods():
    registry, rows = create_audio_registry(), np.zeros((9, 9000))
    for call in (registry.attribute, registry.audit, lambda rows, **rate: registry.mark(rows, "ana", **rate)):
        with pytest.raises(ProvenanceError, match="mark_batch or attribute_batch"):
            call(rows, **RATE)
    with pytest.raises(CannotCarryMark):
        registry.mark(rows[:2], "ana", **RATE)


@pytest.mark.parametrize("allocate", [lambda _: torch.empty(2**60, dtype=torch.uint8), lambda _: bytearray(2**60)])
def test_running_out_of_memory_is_the_error_of_one_file(allocate):
    with pytest.raises(UnreadableFile, match="not enough memory"):
        create_image_registry().handler.run(allocate)


def test_an_audit_continues_after_unreadable_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(image_arrays, "MAX_PIXELS", 10_000)
    Image.new("RGB", (101, 101)).save(tmp_path / "large.png")
    create_photo(0, (64, 64)).save(tmp_path / "small.png")
    result = create_image_registry().audit([tmp_path / name for name in ("large.png", "missing.png", "small.png")])
    assert ["error" in record for record in result.files] == [True, True, False]
