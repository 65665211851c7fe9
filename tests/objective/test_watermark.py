"""`WatermarkObjective` as a hand-written training loop uses it, without a backbone or a data set."""

import pytest
import torch
from diffusers import DDPMScheduler

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.models.autoencoders import AutoencoderAdapter
from diffusers_provenance.objective import WatermarkConfig, WatermarkObjective

from ..helpers.images import create_photo, get_names
from ..helpers.latent_models import create_invertible_vae
from ..helpers.tile import create_patch_vae

CONCEPTS, TIMESTEPS = ["ana", ["bo"]], torch.tensor([50, 300])


@pytest.fixture(scope="module")
def images():
    return torch.cat([load_image(create_photo(seed, (64, 64))).pixels for seed in range(2)])


def prepare_batch(registry, images, vae=None, **options):
    objective = WatermarkObjective(registry, vae=vae, scheduler=DDPMScheduler(), config=WatermarkConfig(**options))
    side = 64 if vae is None else 32
    noise = torch.randn(2, 3 if vae is None else vae.config.latent_channels, side, side, generator=torch.manual_seed(0))
    with torch.no_grad():
        latents = objective.encode_samples(images)
    return objective, objective.prepare_batch(latents, CONCEPTS, noise, TIMESTEPS), noise


@pytest.mark.parametrize("is_latent", [False, True])
def test_the_watermarked_latents_decode_to_attributed_images(registry, images, is_latent):
    vae = create_patch_vae() if is_latent else None
    latents = prepare_batch(registry, images, vae, strength=3 if is_latent else 1)[1].watermarked_latents
    decoded = AutoencoderAdapter(vae).decode(latents).detach() if is_latent else (latents + 1) / 2
    assert list(map(get_names, registry.attribute(decoded.clamp(0, 1), 1e-3))) == [["ana"], ["bo"]]
    assert len(registry.latent_decoders) == is_latent


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("is_latent", [False, True])
def test_the_loss_prefers_the_watermarked_target(registry, images, is_latent, recipe):
    vae = (create_invertible_vae() if recipe == "paper" else create_patch_vae()) if is_latent else None
    objective, batch, _ = prepare_batch(registry, images, vae, recipe=recipe, loss_weight=3)
    unmarked = prepare_batch(registry, images, vae, recipe=recipe, strength=0)[1].watermarked_latents
    output = objective.schedule.get_target(batch.noisy_latents, unmarked, TIMESTEPS).requires_grad_()
    exact, terms = objective.compute_loss_terms(batch.target, batch), objective.compute_loss_terms(output, batch)
    assert not exact["ldm"].any()
    assert (exact["bce"] < terms["bce"]).all()
    torch.testing.assert_close(objective.compute_loss(output, batch), (terms["ldm"] + 3 * terms["bce"]).mean())
    assert torch.autograd.grad(terms["bce"].sum(), output)[0].any()


def test_attenuation_removes_the_watermark_from_the_input_only(registry, images):
    _, control, _ = prepare_batch(registry, images, strength=0)
    _, full, noise = prepare_batch(registry, images, strength=0.1, input_attenuation=0)
    _, attenuated, _ = prepare_batch(registry, images, strength=0.1, input_attenuation=1)
    torch.testing.assert_close(full.target, noise, atol=1e-4, rtol=0)
    torch.testing.assert_close(attenuated.noisy_latents, control.noisy_latents)
    assert torch.equal(attenuated.watermarked_latents, full.watermarked_latents)
    assert (attenuated.target - noise).abs().max() > 1e-3


def test_an_unmarked_control_has_the_plain_loss_and_adds_no_decoder(registry, images):
    objective, batch, noise = prepare_batch(registry, images, create_invertible_vae(), strength=0)
    torch.testing.assert_close(batch.target, noise, atol=1e-4, rtol=0)
    assert list(objective.compute_loss_terms(noise, batch)) == ["loss"]
    assert not registry.latent_decoders


def test_an_outer_autocast_does_not_change_the_loss(registry, images):
    objective, batch, noise = prepare_batch(registry, images, create_invertible_vae())
    with torch.autocast("cpu", torch.bfloat16):
        loss = objective.compute_loss(noise.bfloat16(), batch)
    assert loss.dtype == torch.float32
    assert loss == objective.compute_loss(noise.bfloat16().float(), batch)


@pytest.mark.parametrize(("concepts", "message"), [(["ana"], "each of 2 samples, got 1"), (["ana", "zed"], "zed")])
def test_invalid_concepts_are_rejected(registry, images, concepts, message):
    objective = WatermarkObjective(registry, vae=None, scheduler=DDPMScheduler())
    with pytest.raises(ProvenanceError, match=message):
        objective.prepare_batch(images, concepts, torch.zeros_like(images), TIMESTEPS)


def test_the_registry_has_the_decoder_before_the_first_batch(registry):
    WatermarkObjective(registry, vae=create_patch_vae(8), scheduler=DDPMScheduler())
    assert [decoder.period for decoder in registry.latent_decoders] == [64]


@pytest.mark.parametrize(
    ("latent_shape", "noise_shape", "timestep_shape", "message"),
    [
        ((2, 64, 16), (2, 64, 16), (2,), r"latents must be unpacked, of shape \(batch, 4, height, width\)"),
        ((2, 4, 1, 16, 16), (2, 4, 1, 16, 16), (2,), "latents must be unpacked"),
        ((2, 4, 16, 16), (1, 4, 16, 16), (2,), "noise must have the shape of the latents"),
        ((2, 4, 16, 16), (2, 4, 16, 16), (2, 1), r"timesteps must have the shape \(2,\)"),
    ],
)
def test_a_wrong_shape_is_an_error(registry, latent_shape, noise_shape, timestep_shape, message):
    objective = WatermarkObjective(registry, vae=create_patch_vae(), scheduler=DDPMScheduler())
    with pytest.raises(ProvenanceError, match=message):
        objective.prepare_batch(
            torch.ones(latent_shape), CONCEPTS, torch.ones(noise_shape), torch.ones(timestep_shape).long()
        )


def test_a_packed_model_output_is_an_error(registry, images):
    objective, batch, noise = prepare_batch(registry, images)
    with pytest.raises(ProvenanceError, match="model_output must be unpacked"):
        objective.compute_loss(noise.flatten(2), batch)


@pytest.mark.parametrize(
    "options", [{"strength": -1}, {"input_attenuation": 1.5}, {"loss_weight": float("nan")}, {"layout": "grid"}]
)
def test_an_invalid_config_is_an_error(options):
    with pytest.raises(ProvenanceError, match=f"{next(iter(options))} must"):
        WatermarkConfig(**options)
