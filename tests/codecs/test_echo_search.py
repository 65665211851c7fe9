"""The echo's search over linear edits, and the multi-scale layout."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from diffusers_provenance.codecs.echo import polar, search
from diffusers_provenance.evaluation.attacks.image import crop_area, recompress
from diffusers_provenance.media.image.reading import DecodedImage, load_image

from ..helpers.images import compute_psnr, create_image_registry, create_photo, get_names

BICUBIC = Image.Resampling.BICUBIC


@pytest.fixture(scope="module")
def shared_registry():
    return create_image_registry()


@pytest.fixture(scope="module", params=["multi-scale", "single scale"])
def marked(request, shared_registry):
    """Releases before 0.7 wrote files with the single scale that `embed_payload` has."""
    photo = create_photo(4, (531, 407))
    if request.param == "multi-scale":
        return shared_registry.mark(photo, "bo")
    pixels = shared_registry.codec.embed_payload(load_image(photo).pixels, shared_registry.get_payloads(["bo"]))
    return DecodedImage(pixels).to_pil()


@settings(max_examples=6)
@given(st.floats(0, 360), st.floats(0.67, 1.5), st.floats(0.5, 1.4), st.booleans())
def test_any_rotation_stretch_zoom_and_flip_is_detected(shared_registry, marked, angle, stretch, zoom, is_flipped):
    edited = (ImageOps.mirror(marked) if is_flipped else marked).rotate(angle, BICUBIC, expand=True)
    edited = edited.resize((round(edited.width * zoom * stretch), round(edited.height * zoom)), BICUBIC)
    assert get_names(shared_registry.attribute(edited)) == ["bo"]


@pytest.mark.parametrize(
    "attack",
    [lambda image: crop_area(image, 0.16), lambda image: recompress(ImageOps.contain(image, (150, 150)), "JPEG", 80)],
)
def test_a_small_crop_and_a_thumbnail_are_attributed_as_a_whole(shared_registry, attack):
    upload = attack(
        shared_registry.mark(create_photo(5, (512, 512)).crop((0, 0, 200, 170)).resize((531, 451), BICUBIC), "cy")
    )
    (match,) = shared_registry.attribute(upload).concepts
    assert (match.name, match.regions) == ("cy", ((0, 0, *upload.size),))


def test_a_small_original_survives_jpeg(shared_registry):
    marked = shared_registry.mark(original := create_photo(6, (512, 512)).crop((0, 0, 256, 230)).reduce(2), "ana")
    assert compute_psnr(marked, original) >= 40
    assert get_names(shared_registry.attribute(recompress(marked, "JPEG", 90))) == ["ana"]


@pytest.mark.parametrize(("colour", "page"), [("#3a7d44", "white"), ("#3a7d44", "#101014"), ("white", "#101014")])
def test_a_flat_transparent_logo_survives_jpeg_on_a_page(shared_registry, colour, page):
    logo = Image.new("RGBA", (500, 470), (0, 0, 0, 0))
    ImageDraw.Draw(logo).regular_polygon((260, 220, 150), 5, 17, fill=colour)
    marked = shared_registry.mark(logo, "ana")
    assert marked.getchannel("A") == logo.getchannel("A")
    assert get_names(shared_registry.attribute(marked)) == ["ana"]
    composited = Image.alpha_composite(Image.new("RGBA", logo.size, page), marked).convert("RGB")
    assert get_names(shared_registry.attribute(recompress(composited, "JPEG", 75))) == ["ana"]


def test_the_bonferroni_factors_of_the_lattice_spend_exactly_the_rate():
    assert search._get_test_counts().double().reciprocal().sum() == pytest.approx(1)


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(0, 15), st.integers(0, polar.ANGLE_COUNT - 1), st.booleans())
def test_the_search_inverts_a_shift_of_the_polar_spectrum(seed, zoom, rotation, is_mirrored):
    generator = torch.manual_seed(seed)
    payload, spectrum = torch.randn(384, generator=generator).sign(), torch.zeros(3, polar.ROW_COUNT, polar.ANGLE_COUNT)
    template = polar.create_templates(payload)
    template = (template.flip(-1).roll(1, -1) if is_mirrored else template).roll(rotation, -1)
    spectrum[:, 32 + zoom : 32 + zoom + polar.TEMPLATE_ROW_COUNT] = template
    spectrum += 3 * template.std() * torch.randn(spectrum.shape, generator=generator)
    peaks = search.find_peaks(spectrum[None], payload[:96])
    _, actual_flip, actual_zoom, actual_rotation = peaks.transforms[0, 1].tolist()
    assert actual_flip == is_mirrored
    assert abs(math.remainder(actual_zoom - zoom, polar.ROWS_PER_OCTAVE)) <= 1
    assert abs(math.remainder(actual_rotation - rotation, polar.ANGLE_COUNT)) <= 1
    assert F.cosine_similarity(peaks.logits[0, 1, 96:], payload[96:], dim=0) > 0.6


def test_flipped_evidence_is_that_of_the_mirror_image(shared_registry):
    pixels = load_image(create_photo(7, (128, 96))).pixels
    actual, expected = (shared_registry.codec.scan(x).get_evidence(0) for x in (pixels, pixels.flip(-1)))
    torch.testing.assert_close(actual.flip().oriented_logits, expected.oriented_logits, atol=1e-3, rtol=0)
    assert F.cosine_similarity(actual.flip().spectrum.flatten(), expected.spectrum.flatten(), dim=0) > 0.99


def test_the_search_does_not_inflate_the_false_positive_rate(shared_registry):
    """Without `test_counts`, the rows that the model's signs select would pass under almost every key."""
    scan = shared_registry.codec.scan(load_image(create_photo(8, (200, 170))).pixels)
    detected_count = 0
    for seed in range(1, 61):
        detector = create_image_registry(seed=seed).detector
        alignments = scan.get_evidence(0).search(detector.model_signs)
        (result,) = detector.detect_batch(scan.logits, fpr=0.05, search=lambda _, x=alignments: [x])
        detected_count += result.verdict != "not-found"
    assert detected_count <= 3
