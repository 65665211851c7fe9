"""Marking and attributing images in memory."""

import numpy as np
import pytest
import torch

from diffusers_provenance import CannotCarryMark, ProvenanceError

from ..helpers.images import create_image_registry, create_photo, get_names


@pytest.fixture(scope="module")
def photo():
    return create_photo(0)


def test_marking_a_tiny_image_is_an_error(registry):
    with pytest.raises(CannotCarryMark, match="8 x 8"):
        registry.mark(create_photo(0, (8, 8)), "ana")


def test_marking_with_a_second_concept_is_an_error(registry, photo):
    with pytest.raises(CannotCarryMark, match="already carries the mark of 'ana'"):
        registry.mark(registry.mark(photo, "ana"), "bo")


def test_a_concept_missing_from_the_codebook_gives_model_only(registry, photo):
    result = create_image_registry(["bo"]).attribute(registry.mark(photo, "ana"))
    assert (result.verdict, result.model, result.concepts) == ("model-only", "acme/v1", [])


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        lambda image: np.asarray(image, np.float32) / 255,
        lambda image: np.asarray(image.convert("L")),
        lambda image: np.asarray(image).transpose(2, 0, 1),
        lambda image: torch.tensor(np.asarray(image)).permute(2, 0, 1),
        lambda image: (torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255).half(),
    ],
)
def test_arrays_and_tensors_keep_their_type_shape_and_dtype(registry, photo, convert):
    source = convert(photo)
    marked = registry.mark(source, "ana")
    assert (type(marked), marked.shape, marked.dtype) == (type(source), source.shape, source.dtype)
    assert get_names(registry.attribute(marked)) == ["ana"]
    assert registry.attribute(source).verdict == "not-found"


def test_a_list_or_a_batch_gives_a_list(registry, photo):
    images = [registry.mark(photo, "ana"), photo]
    assert [get_names(result) for result in registry.attribute(images)] == [["ana"], []]
    assert [get_names(result) for result in registry.attribute(np.stack(images))] == [["ana"], []]
    assert len(registry.attribute(images[:1])) == 1
    for batch in ([photo, photo], np.stack([photo, photo])):
        assert [get_names(result) for result in registry.attribute(registry.mark(batch, "bo"))] == [["bo"], ["bo"]]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.full((3, 32, 32), -1.0), r"\[0, 1\]"),
        (torch.full((3, 32, 32), torch.nan), r"\[0, 1\]"),
        (np.zeros((32, 32, 7), np.uint8), "channels"),
        (np.zeros((32, 32), np.int64), "uint8"),
        (None, "NoneType"),
        ("missing.png", "missing.png"),
    ],
)
def test_invalid_input_is_an_error(registry, image, message):
    with pytest.raises(ProvenanceError, match=message):
        registry.attribute(image)


@pytest.mark.parametrize("fpr", [0, 1, -1, float("nan")])
def test_an_invalid_fpr_is_an_error(registry, photo, fpr):
    with pytest.raises(ProvenanceError, match="fpr"):
        registry.attribute(photo, fpr)
