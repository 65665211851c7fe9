"""The polytope codec."""

import pytest
from PIL import Image

from diffusers_provenance import Registry
from diffusers_provenance.evaluation.attacks.image import IMAGE_ATTACKS

from ..helpers.cli import run_cli
from ..helpers.images import compute_psnr, create_photo, get_names
from ..helpers.mirror_models import create_polytope_registry


@pytest.fixture(scope="module")
def registry():
    return create_polytope_registry()


@pytest.fixture(scope="module")
def image():
    return create_photo(0)


def test_the_watermark_is_imperceptible_and_robust(registry, image):
    marked = registry.mark(image, "bo")
    assert compute_psnr(marked, image) > 42
    for attack in ("JPEG 75", "horizontal flip", "quarter turn", "greyscale", "brightness -20%"):
        assert get_names(registry.attribute(IMAGE_ATTACKS[attack](marked))) == ["bo"], attack


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("size", [(32, 32), (200, 300)])
def test_a_constant_image_is_not_found_until_it_is_marked(registry, level, size):
    image = Image.new("RGB", size, (level,) * 3)
    assert registry.attribute(image).p_value == 1
    assert get_names(registry.attribute(registry.mark(image, "ana"))) == ["ana"]


def test_each_registry_has_distinct_tokens(image, tmp_path):
    for name in "ab":
        assert run_cli("init", tmp_path / name, "--model-id", "m", "--concepts", "ana,bo", "--codec", "polytope") == 0
    first, second = (Registry.from_pretrained(tmp_path / name) for name in "ab")
    marked = first.mark(image, ["ana", "bo"])
    assert sorted(get_names(first.attribute(marked))) == ["ana", "bo"]
    assert Registry(first.codebook, first._key, second.codec).attribute(marked).verdict == "not-found"
    assert first.attribute(image).verdict == "not-found"
    assert first.codec.seed not in repr(first.codec) + (tmp_path / "a/codebook.json").read_text()
