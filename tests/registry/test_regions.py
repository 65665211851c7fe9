"""Watermarked images inside a larger image are found and located."""

import numpy as np
import pytest
from diffusers import DDIMScheduler
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from diffusers_provenance import WatermarkConfig, WatermarkObjective
from diffusers_provenance.codecs.dsp.rectangles import divide_evenly, find_rectangles
from diffusers_provenance.evaluation.attacks.image import recompress
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.registry.handlers.image_scans import ImageScans
from diffusers_provenance.registry.handlers.regions import RegionSearch

from ..helpers.images import create_image_registry, create_photo
from ..helpers.tile import create_patch_vae, generate_image

NAMES = ["ana", "bo", "cy", "di"]


@pytest.fixture(scope="module")
def shared_registry():
    return create_image_registry(NAMES)


@pytest.fixture(scope="module")
def marked(shared_registry):
    return shared_registry.mark_batch([create_photo(seed, (300, 270)) for seed in range(4)], NAMES)


def get_regions(result):
    return {match.name: match.regions for match in result.concepts}


def assert_regions(result, expected, tolerance):
    actual = get_regions(result)
    assert actual.keys() == expected.keys()
    for name, regions in expected.items():
        np.testing.assert_allclose(actual[name], regions, atol=tolerance)


def create_page(size=(1100, 700)):
    page = Image.new("RGB", size, "white")
    canvas = ImageDraw.Draw(page)
    canvas.rectangle((0, 0, size[0], 60), "#dee1e6")
    for top in range(90, size[1], 21):
        canvas.text((800, top), f"line {top} of an article beside the image", "black")
    return page


def create_grid(images, column_count, gutter=0):
    width, height = (side + gutter for side in images[0].size)
    grid = Image.new("RGB", (width * column_count + gutter, height * (len(images) // column_count) + gutter))
    for index, image in enumerate(images):
        grid.paste(image, (gutter + width * (index % column_count), gutter + height * (index // column_count)))
    return grid


def test_an_unedited_image_has_one_region(shared_registry, marked):
    assert get_regions(shared_registry.attribute(marked[0])) == {"ana": ((0, 0, 300, 270),)}


def test_each_image_in_a_screenshot_is_located(shared_registry, marked):
    page = create_page()
    page.paste(marked[0].resize((333, 300)), (41, 83))
    page.paste(marked[0], (437, 391))
    page.paste(ImageOps.mirror(marked[1]), (419, 97))
    expected = {"ana": [(41, 83, 374, 383), (437, 391, 737, 661)], "bo": [(419, 97, 719, 367)]}
    assert_regions(shared_registry.attribute(recompress(page, "JPEG", 90)), expected, 3)


@pytest.mark.parametrize("gutter", [0, 2])
def test_each_cell_of_a_grid_is_located(shared_registry, marked, gutter):
    grid = create_grid(marked, 2, gutter)
    expected = {name: [cell] for name, cell in zip(NAMES, divide_evenly(*grid.size, 2, 2), strict=True)}
    assert_regions(shared_registry.attribute(grid), expected, 3)


def test_the_cells_of_a_grid_without_visible_seams_are_located(shared_registry, marked):
    scans = ImageScans(load_image(grid := create_grid(marked, 2)).pixels)
    (result,) = RegionSearch(shared_registry.detector, [shared_registry.codec], scans, 1e-6).attribute([[]])
    assert_regions(result, {x: [cell] for x, cell in zip(NAMES, divide_evenly(*grid.size, 2, 2), strict=True)}, 0)


def test_a_paste_with_soft_edges_is_located(shared_registry, marked):
    collage, mask = create_photo(10, (530, 420)), Image.new("L", (300, 270))
    ImageDraw.Draw(mask).rectangle((8, 8, 292, 262), 255)
    collage.paste(marked[2], (211, 57), mask.filter(ImageFilter.GaussianBlur(4)))
    assert_regions(shared_registry.attribute(collage), {"cy": [(211, 57, 511, 327)]}, 35)


def test_a_paste_over_another_watermark_names_both(shared_registry, marked):
    collage = shared_registry.mark(create_photo(11, (640, 560)), "di")
    collage.paste(marked[1], (301, 233))
    assert_regions(shared_registry.attribute(collage), {"di": [(0, 0, 640, 560)], "bo": [(301, 233, 601, 503)]}, 2)


def test_a_frame_inside_a_watermarked_image_is_not_its_region(shared_registry):
    scene = create_photo(12, (600, 520))
    scene.paste(create_photo(13, (330, 300)), (120, 100))
    upload = shared_registry.mark(scene, "ana").crop((23, 31, 580, 500))
    assert find_rectangles(load_image(upload).pixels)[0]
    assert get_regions(shared_registry.attribute(upload)) == {"ana": ((0, 0, *upload.size),)}


def test_a_latent_models_samples_are_located():
    registry = create_image_registry(NAMES)
    objective = WatermarkObjective(
        registry, vae=create_patch_vae(8), scheduler=DDIMScheduler(), config=WatermarkConfig(strength=5)
    )
    samples, page = [generate_image(objective, [name], (384, 384), i) for i, name in enumerate(NAMES)], create_page()
    page.paste(samples[3].resize((451, 451)), (153, 209))
    assert_regions(registry.attribute(page), {"di": [(153, 209, 604, 660)]}, 2)
    expected = {name: [cell] for name, cell in zip(NAMES, divide_evenly(774, 774, 2, 2), strict=True)}
    assert_regions(registry.attribute(create_grid(samples, 2, gutter=2)), expected, 3)


def test_p_values_are_multiplied_by_the_rectangle_count(shared_registry, marked):
    (page := create_photo(14, (1200, 900))).paste(marked[0].resize((150, 135)), (100, 100))
    search = RegionSearch(shared_registry.detector, [shared_registry.codec], ImageScans(load_image(page).pixels), 1e-6)
    rectangles = [(100, 100, 250, 235), (300, 300, 340, 340), (400, 400, 440, 440)]
    assert search.full_views[0].result.verdict == "not-found"
    (result,), (reference,) = search.attribute([rectangles]), search.attribute([rectangles[:1]])
    assert result.p_value / reference.p_value == pytest.approx(3)


@pytest.mark.parametrize("size", [(1, 1), (31, 900), (33, 33), (2000, 40), (512, 512)])
def test_an_image_without_straight_edges_has_no_rectangles(size):
    assert find_rectangles(load_image(create_photo(0).resize(size)).pixels) == [[]]
