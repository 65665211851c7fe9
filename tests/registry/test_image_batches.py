"""Images are attributed in batches, with the results that each has alone."""

import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageSequence

from diffusers_provenance import ProvenanceError, Registries
from diffusers_provenance.codecs import EchoCodec
from diffusers_provenance.codecs.echo import analysis
from diffusers_provenance.core.errors import UnreadableFile
from diffusers_provenance.registry.audit.run import analyze_source

from ..helpers.image_batches import SIZE, add_tile, create_mixed_batch
from ..helpers.images import create_image_registry, create_photo, get_names


@pytest.fixture
def analyzed_sizes(monkeypatch):
    """How many images of each size have been analysed for the echo's search."""
    counts, analyze_octaves = Counter(), analysis.analyze_octaves

    def record_call(pyramid):
        counts[pyramid.original.shape[3], pyramid.original.shape[2]] += len(pyramid.original)
        return analyze_octaves(pyramid)

    monkeypatch.setattr(analysis, "analyze_octaves", record_call)
    return counts


def test_a_result_does_not_depend_on_the_batch():
    registry, images, expected = create_mixed_batch()
    images = [*images, images[0].resize((90, 70)), images[0].convert("L")]
    results = registry.attribute(images)
    assert [get_names(result) for result in results[: len(expected)]] == expected
    assert results == list(map(registry.attribute, images))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Registries([x, create_image_registry(seed=1)])])
def test_an_invalid_item_does_not_lose_the_others(wrap, tmp_path, two_threads):
    registry, images, _ = create_mixed_batch()
    source, closed = wrap(registry), io.BytesIO()
    closed.close()
    items = [images[0], tmp_path / "missing.png", np.full((*SIZE[::-1], 3), 2.0), closed, b"text", images[0]]
    first, *errors, last = source.iter_attributions(iter(items))
    assert first == last == source.attribute(images[0])
    for item, error in zip(items[1:-1], errors, strict=True):
        with pytest.raises(type(error), check=lambda raised, error=error: str(raised) == str(error)):
            source.attribute(item)


def test_an_error_while_decoding_a_batch_is_only_that_of_its_item(registry, monkeypatch):
    def scan_bright_images(self, batch, scan=EchoCodec.scan):
        if (batch.amax(dim=(1, 2, 3)) == 0).any():
            raise MemoryError
        return scan(self, batch)

    monkeypatch.setattr(EchoCodec, "scan", scan_bright_images)
    batch = np.stack([Image.new("RGB", (32, 32), colour) for colour in ("white", "black", "red")])
    assert [isinstance(result, UnreadableFile) for result in registry.iter_attributions(batch)] == [False, True, False]
    with pytest.raises(ProvenanceError, match="item 1: there is not enough memory"):
        registry.attribute(batch)


def test_an_iterator_is_read_lazily(registry):
    sources = (Image.new("L", (8, 8)) for _ in range(10_000))
    assert next(registry.iter_attributions(sources)).verdict == "not-found"
    assert sum(1 for _ in sources) > 9000


def test_each_frame_of_an_iterator_that_reuses_its_image_is_attributed():
    registry, images, expected = create_mixed_batch()
    images[0].save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[images[2]])
    results = registry.attribute(ImageSequence.Iterator(Image.open(file)))
    assert list(map(get_names, results)) == [expected[0], expected[2]]


def test_the_keys_share_one_analysis(registry, analyzed_sizes):
    for _ in range(2):
        registry.rotate_key()
    assert registry.attribute(create_photo(0, SIZE)).verdict == "not-found"
    assert analyzed_sizes == {SIZE: 1}
    registry.mark(create_photo(0, SIZE), "ana")
    analyze_source(registry.key_handlers, create_photo(0, SIZE), 1e-6, None, 1)
    assert analyzed_sizes == {SIZE: 3}


def test_unedited_images_and_samples_are_not_searched(analyzed_sizes):
    registry, images, _ = create_mixed_batch()
    analyzed_sizes.clear()
    assert list(map(get_names, registry.attribute([images[0], images[2]]))) == [["ana"], ["cy"]]
    assert not analyzed_sizes


def test_a_marked_sample_that_is_cropped_in_phase_with_its_tile_names_both_concepts():
    registry, *_ = create_mixed_batch()
    sample = add_tile(registry, registry.mark(create_photo(4, (384, 320)), "ana"), "cy")
    assert sorted(get_names(registry.attribute(sample.crop((0, 0, 301, 263))))) == ["ana", "cy"]


def test_a_frame_in_an_unedited_image_is_not_searched(registry, analyzed_sizes):
    (scene := create_photo(12, (400, 360))).paste(create_photo(13, (250, 220)), (70, 60))
    marked = registry.mark(scene, "ana")
    assert (250, 220) in analyzed_sizes  # in the unmarked source
    analyzed_sizes.clear()
    assert get_names(registry.attribute(marked)) == ["ana"]
    assert not analyzed_sizes
