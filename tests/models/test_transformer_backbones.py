"""Each transformer family's backbone, against the stock pipeline and the equations of Diffusers' DreamBooth scripts."""

import copy
import math
from unittest.mock import patch

import pytest
import torch
from diffusers import DDIMScheduler, FlowMatchEulerDiscreteScheduler
from peft import LoraConfig

from diffusers_provenance import ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.models.backbones import create_backbone
from diffusers_provenance.objective import WatermarkConfig, WatermarkObjective
from diffusers_provenance.objective.probe import capture_inputs

from ..helpers.latent_models import create_random_vae
from ..helpers.transformer_models import (
    TRANSFORMER_FAMILIES,
    create_transformer_pipeline,
    get_call_kwargs,
    record_calls,
)

PROMPTS, SIZE = ["a fox", "a very large red cat"], (64, 96)


@pytest.fixture(scope="module", params=TRANSFORMER_FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def stock(family):
    return create_transformer_pipeline(family)


@pytest.fixture
def backbone(stock):
    return wrap_pipeline(stock)


@pytest.fixture(scope="module")
def conditioning(stock):
    return wrap_pipeline(stock).encode_prompts(PROMPTS)


def wrap_pipeline(stock, **overrides):
    return create_backbone(WatermarkedLDMPipeline.from_pipe(stock, **overrides))


def unpack_tokens(family, stock, tokens):
    """Invert the packing, with the stock pipeline's own functions."""
    if family.startswith("flux2"):
        ids = stock._prepare_latent_ids(torch.empty(len(tokens), 1, SIZE[0] // 16, SIZE[1] // 16))
        return stock._unpack_latents_with_ids(tokens, ids)
    return tokens if tokens.ndim == 4 else stock._unpack_latents(tokens, *SIZE, 8).squeeze(2)


def encode_as_example_script(family, stock, pixel_values):
    """The scripts sample the posterior, except for FLUX.2. This uses its mode."""
    vae, config = stock.vae, stock.vae.config
    if family == "sana":
        return vae.encode(pixel_values).latent * config.scaling_factor
    if family == "qwen-image":
        mean, std = (torch.tensor(values).view(1, -1, 1, 1, 1) for values in (config.latents_mean, config.latents_std))
        return ((vae.encode(pixel_values[:, :, None]).latent_dist.mode() - mean) / std)[:, :, 0]
    latents = vae.encode(pixel_values).latent_dist.mode()
    if family.startswith("flux2"):
        mean, variance = vae.bn.running_mean.view(1, -1, 1, 1), vae.bn.running_var.view(1, -1, 1, 1)
        return (stock._patchify_latents(latents) - mean) / (variance + config.batch_norm_eps).sqrt()
    return (latents - config.shift_factor) * config.scaling_factor


@torch.no_grad()
def test_the_inputs_and_the_target_are_those_of_the_example_script(family, stock, backbone, conditioning, registry):
    images = torch.rand(2, 3, *SIZE, generator=torch.manual_seed(0))
    model_input = encode_as_example_script(family, stock, 2 * images - 1)
    # Every script trains with this class, even Sana's, whose pipeline samples with DPM-Solver.
    scheduler, indices = FlowMatchEulerDiscreteScheduler.from_config(stock.scheduler.config), [100, 900]
    timesteps, sigmas = scheduler.timesteps[indices], scheduler.sigmas[indices].view(-1, 1, 1, 1)
    noise = torch.randn_like(model_input)

    objective = WatermarkObjective(registry, vae=stock.vae, scheduler=stock.scheduler, config=WatermarkConfig(0.0))
    batch = objective.prepare_batch(backbone.autoencoder.encode(images), ["ana", "bo"], noise, timesteps)
    _, [(inputs, _)] = record_calls(
        stock.transformer,
        lambda: backbone.run_denoiser(backbone.denoiser, batch.noisy_latents, timesteps, conditioning),
    )

    assert model_input.shape[1:] == backbone.get_latent_shape(SIZE)
    noisy = unpack_tokens(family, stock, inputs["hidden_states"])
    torch.testing.assert_close(noisy, (1 - sigmas) * model_input + sigmas * noise)
    torch.testing.assert_close(inputs["timestep"], timesteps if family in ("sd3", "sana") else timesteps / 1000)
    torch.testing.assert_close(batch.target, noise - model_input, atol=1e-4, rtol=0)
    assert ("guidance" in inputs) == family.endswith("-dev")


@torch.no_grad()
def test_the_denoiser_receives_what_the_stock_pipeline_passes(family, stock, backbone):
    backbone.guidance_scale = 1.0 if family == "flux2-klein" else 2.5  # klein would make a second, unconditional call
    options = get_call_kwargs(family) | {"guidance_scale": backbone.guidance_scale, "output_type": "latent"}
    _, [_, (expected_inputs, expected)] = record_calls(stock.transformer, lambda: stock(prompt=PROMPTS, **options))

    prompts = ["", "", *PROMPTS] if family in ("sd3", "sana") else PROMPTS  # these batch the negative prompts
    conditioning = backbone.collate_conditioning([backbone.encode_prompts([prompt]) for prompt in prompts])
    noisy, timestep = unpack_tokens(family, stock, expected_inputs["hidden_states"]), stock.scheduler.timesteps[1]
    output, [(inputs, _)] = record_calls(
        stock.transformer, lambda: backbone.run_denoiser(backbone.denoiser, noisy, timestep, conditioning)
    )

    torch.testing.assert_close(inputs, expected_inputs)
    torch.testing.assert_close(output, unpack_tokens(family, stock, expected))


@torch.no_grad()
def test_decoding_matches_the_stock_pipeline(family, stock, backbone):
    latents = []

    def append_latents(_pipeline, _step, _timestep, tensors):
        latents.append(unpack_tokens(family, stock, tensors["latents"]))
        return {}

    images = stock(prompt="a", output_type="pt", callback_on_step_end=append_latents, **get_call_kwargs(family)).images
    torch.testing.assert_close(backbone.autoencoder.decode(latents[-1]).clamp(0, 1), images, atol=1e-4, rtol=0)


def test_the_timestep_shift_is_that_of_the_stock_pipeline(family, stock, backbone):
    shift = backbone.get_timestep_shift(backbone.get_latent_shape((256, 512))[1:])
    if family in ("flux-schnell", "sd3", "sana"):
        assert shift is None
        return
    with patch.object(stock.scheduler, "time_shift", side_effect=InterruptedError) as time_shift:
        with pytest.raises(InterruptedError):
            stock(prompt="a", height=256, width=512)
        assert shift == pytest.approx(math.exp(time_shift.call_args.args[0]))


@pytest.mark.parametrize("use_lora", [False, True])
def test_every_trainable_parameter_gets_a_gradient(stock, conditioning, use_lora):
    """DDP requires this. The LoRA is in float32 on bfloat16 weights, without autocast."""
    backbone = wrap_pipeline(stock, transformer=copy.deepcopy(stock.transformer))
    model, shape = backbone.denoiser, backbone.get_latent_shape(SIZE)
    if use_lora:
        torch.nn.Module.to(model, torch.bfloat16).add_adapter(
            LoraConfig(r=2, target_modules=backbone.lora_target_modules)
        )
        for parameter in model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    for name in backbone.text_encoder_names:
        setattr(backbone.pipeline, name, None)
    with capture_inputs(backbone.probe_module) as features:
        output = backbone.run_denoiser(model, torch.randn(2, *shape), torch.tensor([100.0, 900.0]), conditioning)
    output.square().sum().backward()

    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    unused = [name for name, parameter in trainable.items() if parameter.grad is None]
    assert unused == ([] if use_lora else [name for name in trainable if name.startswith(backbone.unused_prefixes)])
    assert any(name.startswith(backbone.head_prefixes) and ".attn" in name for name in trainable)
    assert (output.dtype, output.shape[1:]) == (torch.float32, shape)
    grid_size = [side // backbone.size_multiple for side in shape[1:]]
    assert backbone.unpack_features(features[0], shape[1:]).shape == (2, 16, *grid_size)
    assert backbone.text_encoder_names == sorted(name for name in stock.components if name.startswith("text_encoder"))


def test_flux_pads_prompts_to_a_smaller_tokenizer_limit():
    stock = create_transformer_pipeline("flux-schnell")
    stock.tokenizer_2.model_max_length = 24
    assert wrap_pipeline(stock).encode_prompts(PROMPTS)["encoder_hidden_states"].shape[:2] == (2, 24)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"vae": create_random_vae(latent_channels=4)}, "must have 16 channels, got 64"),
        ({"vae": create_random_vae(latent_channels=16)}, "shift_factor: set it to 0.0"),
        ({"scheduler": DDIMScheduler()}, "needs a flow-matching scheduler, got a DDIMScheduler"),
    ],
)
def test_mismatched_components_are_rejected(overrides, message):
    with pytest.raises(ProvenanceError, match=message):
        wrap_pipeline(create_transformer_pipeline("flux-schnell"), **overrides)
