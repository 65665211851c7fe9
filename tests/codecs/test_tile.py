"""The tile: its layout, its calibration, and the search of its decoder."""

import logging

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from diffusers_provenance import Registry, WatermarkConfig, WatermarkObjective
from diffusers_provenance.codecs import LatentTile, TileDecoder, calibrate_tile
from diffusers_provenance.codecs.tile.layout import BIT_INDICES, get_basis
from diffusers_provenance.evaluation.attacks.image import IMAGE_ATTACKS
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.models.autoencoders import AutoencoderAdapter
from diffusers_provenance.registry.handlers.detection import detect_scan

from ..helpers.images import create_image_registry, create_photo, get_names
from ..helpers.tile import PatchAutoencoder, create_patch_vae, generate_image

SIZE = (440, 360)  # neither side is a multiple of the period
ATTACKS = {
    name: IMAGE_ATTACKS[name]
    for name in ("JPEG 75", "half size", "that crop, resized back", "horizontal flip", "quarter turn", "greyscale")
} | {
    "shift": lambda image: image.crop((4, 29, *image.size)),
    "enlargement": lambda image: image.resize((1386, 1134), Image.Resampling.LANCZOS),
    "flip, crop and reduction": lambda image: ImageOps.flip(image).crop((13, 7, 413, 327)).resize((285, 228)),
}


def create_objective(stride=8, **options):
    components = {"vae": create_patch_vae(stride), "scheduler": DDPMScheduler()}
    return WatermarkObjective(create_image_registry(), **components, config=WatermarkConfig(**options))


@pytest.fixture(scope="module")
def objective():
    return create_objective(strength=5)  # the synthetic photos have far more noise than real ones


@pytest.fixture(scope="module")
def image(objective):
    return generate_image(objective, "bo", SIZE)


@pytest.mark.parametrize("side", [16, 21, 64])
def test_the_basis_is_orthonormal(side):
    basis = get_basis(side).flatten(1)
    torch.testing.assert_close(basis @ basis.T / side**2, torch.eye(len(BIT_INDICES)), atol=1e-5, rtol=0)


@given(st.integers(0, 2**31), st.integers(16, 50), st.integers(16, 50), st.booleans())
def test_the_logits_of_latents_are_the_embedded_payload(seed, height, width, is_centered):
    generator = torch.manual_seed(seed)
    tile = LatentTile(0.01 * torch.randn(len(BIT_INDICES), 16, 8, 8, generator=generator), is_centered=is_centered)
    latents, payloads = torch.randn(1, 16, height, width), create_image_registry().get_payloads(["ana"])
    logits = tile.decode_logits(tile.embed_payload(latents, payloads) - latents, reference=latents)
    assert torch.equal(logits.sign()[:, BIT_INDICES], payloads[:, BIT_INDICES])
    assert float((logits * payloads)[:, BIT_INDICES].mean()) == pytest.approx(0.9, abs=0.1)


def test_a_centered_tile_keeps_its_phase_at_the_centre():
    tile, payloads = LatentTile(torch.randn(len(BIT_INDICES), 4, 8, 8), is_centered=True), torch.ones(1, 384)
    small, large = (tile.embed_payload(torch.zeros(1, 4, side, side), payloads) for side in (16, 22))
    torch.testing.assert_close(small, large[..., 3:-3, 3:-3])


@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
def test_the_search_inverts_an_attack(objective, image, attack):
    assert get_names(objective.registry.attribute(attack(image))) == ["bo"]


def test_a_saved_registry_needs_no_autoencoder(objective, image, tmp_path):
    objective.registry.save_pretrained(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 5000
    loaded = Registry.from_pretrained(tmp_path)
    assert get_names(loaded.attribute(image)) == ["bo"]
    assert loaded.with_random_key().attribute(image, 1e-3).verdict == "not-found"


@pytest.mark.parametrize("size", [(1, 1), (5, 400), (3000, 2), (31, 17), SIZE])
def test_an_unmarked_image_of_any_size_is_not_found(objective, size):
    for unmarked in (create_photo(0, SIZE).resize(size), Image.new("RGB", size, "grey")):
        assert objective.registry.attribute(unmarked, 1e-3).verdict == "not-found"


def test_the_false_positive_rate_holds_for_a_periodic_image(image):
    """Another key's tile is the worst case: its period is found, and all of its power is in the tested harmonics."""
    scan = TileDecoder.from_stride(8).scan(load_image(image).pixels)
    detectors = (create_image_registry(seed=seed).detector for seed in range(1, 61))
    assert sum(detect_scan(detector, scan, 0.05)[0].result.verdict != "not-found" for detector in detectors) <= 3


def test_the_search_with_a_pilot_returns_the_best_rows_of_the_exhaustive_search(objective, image):
    batch = torch.cat(
        [load_image(ATTACKS[name](image)).pixels for name in ("horizontal flip", "that crop, resized back")]
    )
    scan, detector = objective.decoder.scan(batch), objective.registry.detector
    for actual, expected in zip(scan.search_with_pilot((0, 1), detector.model_signs), scan.search((0, 1)), strict=True):
        np.testing.assert_allclose(detector.get_best_rows(actual), detector.get_best_rows(expected), atol=1e-4)
        assert set(actual.test_counts) == {len(expected.leading_logits)}


@pytest.mark.parametrize(("concepts", "verdict"), [(["ana", "cy"], "attributed"), ([], "model-only")])
def test_a_sample_may_have_several_concepts_or_none(objective, concepts, verdict):
    result = objective.registry.attribute(generate_image(objective, concepts, SIZE, seed=1))
    assert (result.verdict, sorted(get_names(result))) == (verdict, concepts)


@pytest.mark.parametrize(("stride", "period"), [(2, 16), (4, 32), (8, 64), (16, 64), (32, 128)])
def test_the_period_depends_on_the_stride(stride, period):
    assert TileDecoder.from_stride(stride).period == period


def test_a_centered_tile_is_found_by_the_search():
    objective = create_objective(4, layout="centered-tile", strength=5)
    assert get_names(objective.registry.attribute(generate_image(objective, "ana", (200, 168)))) == ["ana"]


def test_calibration_is_deterministic_and_weaker_for_a_larger_image():
    autoencoder, decoder = AutoencoderAdapter(create_patch_vae()), TileDecoder.from_stride(2)
    small, medium, large = (calibrate_tile(autoencoder, decoder, side**2) for side in (96, 128, 512))
    torch.testing.assert_close(small, medium * (128 / 96) ** (5 / 6))
    torch.testing.assert_close(large, medium / 2)


def test_calibration_warns_of_an_autoencoder_that_removes_the_tile(monkeypatch, caplog):
    decode = PatchAutoencoder._decode
    monkeypatch.setattr(PatchAutoencoder, "_decode", lambda self, z: decode(self, 0 * z))
    with caplog.at_level(logging.WARNING):
        patterns = calibrate_tile(AutoencoderAdapter(create_patch_vae()), TileDecoder.from_stride(2), 128**2)
    assert patterns.isfinite().all()
    assert "barely renders the watermark" in caplog.text
