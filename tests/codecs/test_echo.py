"""The fidelity and the robustness of the echo codec."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from diffusers_provenance import CannotCarryMark
from diffusers_provenance.evaluation.attacks.image import IMAGE_ATTACKS

from ..helpers.images import compute_psnr, create_image_registry, create_photo, get_names


@pytest.fixture(scope="module")
def photo():
    return create_photo(0)


@pytest.fixture(scope="module")
def large_registry():
    registry = create_image_registry([f"c{i}" for i in range(65_536)])
    return registry, registry.mark(create_photo(1, (512, 512)), "c40000")


def test_the_watermark_has_a_high_psnr_and_needs_the_correct_key(large_registry):
    registry, marked = large_registry
    result = registry.attribute(marked)
    assert (result.verdict, result.model, get_names(result)) == ("attributed", "acme/v1", ["c40000"])
    assert result.p_value == result.concepts[0].p_value < 1e-12
    assert compute_psnr(marked, create_photo(1, (512, 512))) >= 38.4  # the budget for a noisy image
    assert registry.attribute(create_photo(1, (512, 512))).verdict == "not-found"
    assert create_image_registry(["c40000"], seed=1).attribute(marked).verdict == "not-found"


@pytest.mark.parametrize("attack", IMAGE_ATTACKS)
def test_the_watermark_survives_each_attack(large_registry, attack):
    registry, marked = large_registry
    assert get_names(registry.attribute(IMAGE_ATTACKS[attack](marked))) == ["c40000"]


@settings(max_examples=8)
@given(st.integers(32, 300), st.integers(32, 300), st.sampled_from(["RGB", "L"]))
def test_any_shape_round_trips(width, height, mode):
    registry, original = create_image_registry(), create_photo(2, (width, height)).convert(mode)
    marked = registry.mark(original, "bo")
    assert (marked.size, marked.mode) == (original.size, mode)
    assert get_names(registry.attribute(marked)) == ["bo"]
    assert compute_psnr(marked, original) >= 36


@pytest.mark.parametrize("transposition", list(Image.Transpose))
@pytest.mark.parametrize("size", [(32, 32), (300, 200)])
def test_every_orientation_is_detected(registry, transposition, size):
    assert get_names(registry.attribute(registry.mark(create_photo(3, size), "cy").transpose(transposition))) == ["cy"]


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (32, 32), (700, 700)])
@pytest.mark.parametrize("colour", ["black", "white", "grey", "tomato"])
def test_blank_images_are_not_found(registry, size, colour):
    result = registry.attribute(Image.new("RGB", size, colour))
    assert (result.verdict, result.model, result.concepts) == ("not-found", None, [])
    assert result.p_value == 1


@pytest.mark.parametrize("size", [(32, 32), (300, 300)])
def test_marking_a_blank_image_is_an_error(registry, size):
    with pytest.raises(CannotCarryMark, match="too little detail"):
        registry.mark(Image.new("RGB", size, "tomato"), "ana")


def test_line_art_and_grey_stay_grey(registry):
    art = Image.new("RGB", (400, 400), "white")
    for points in np.random.default_rng(0).uniform(0, 400, (25, 4)):
        ImageDraw.Draw(art).line(points.tolist(), fill="black", width=2)
    marked = registry.mark(art, "ana")
    assert get_names(registry.attribute(marked)) == ["ana"]
    assert (np.asarray(marked) == np.asarray(marked)[..., :1]).all()


def test_a_flat_area_is_not_changed(registry, photo):
    scene = photo.copy()
    scene.paste((120, 170, 230), (0, 0, 384, 140))
    residual = np.asarray(registry.mark(scene, "ana"), int) - np.asarray(scene, int)
    assert np.abs(residual[:90]).max() <= 1 < np.abs(residual[160:]).max()


def test_one_image_carries_two_concepts(registry, photo):
    assert sorted(get_names(registry.attribute(registry.mark(photo, ["ana", "cy"])))) == ["ana", "cy"]


@pytest.mark.parametrize("method", [Image.Resampling.NEAREST, Image.Resampling.BICUBIC])
def test_an_upscaled_thumbnail_is_detected(registry, method):
    assert get_names(registry.attribute(registry.mark(create_photo(0, (32, 32)), "bo").resize((300, 300), method))) == [
        "bo"
    ]
