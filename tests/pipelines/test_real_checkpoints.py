"""Checkpoints built from the configs of public repositories, with their legacy class names and missing keys."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, VQModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from diffusers_provenance import DualMarkAudioPipeline, WatermarkedLDMPipeline
from diffusers_provenance.core.model_files import KOHYA_LORA_FILE
from diffusers_provenance.models.backbones import create_backbone
from diffusers_provenance.pipelines.auto import load_pipeline
from diffusers_provenance.pipelines.loading import load_autoencoder
from diffusers_provenance.pipelines.watermark_metadata import BaseModelReference, WatermarkMetadata
from diffusers_provenance.training.finetuning.model import add_adapter, get_lora_parameters

from ..helpers.checkpoints import AUDIOLDM, AUDIOLDM2, DDPM, LDM, SD1, SD2, SDXL, write_checkpoint
from ..helpers.images import create_image_registry


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


def generate_sample(pipeline):
    options = {"num_inference_steps": 2, "generator": torch.manual_seed(1)}
    if "vocoder" in pipeline.components:
        return pipeline("a harp", audio_length_in_s=0.32, **options).audios
    if "text_encoder" in pipeline.components:
        options |= {"prompt": "a fox", "height": 64, "width": 64}
    return pipeline(output_type="np", **options).images


def assert_same_sample(actual, expected):
    assert expected.std() > 0
    np.testing.assert_allclose(actual, expected, atol=0.01 * expected.std())


@pytest.mark.parametrize("name", [SD1, SD2, SDXL, LDM, DDPM, AUDIOLDM, AUDIOLDM2])
def test_a_checkpoint_loads_trains_and_reloads(get_checkpoint, name, tmp_path):
    pipeline = load_pipeline(get_checkpoint(name))
    expected = generate_sample(pipeline)

    backbone = create_backbone(pipeline)
    latents = backbone.latent_transform.encode(torch.rand(2, backbone.channels, 64, 64))
    conditioning = backbone.encode_prompts(["", "a fox"]) | backbone.encode_labels(torch.zeros(2, dtype=torch.long))
    backbone.run_denoiser(backbone.denoiser, latents, torch.tensor([1, 500]), conditioning).square().mean().backward()
    assert backbone.denoiser.conv_in.weight.grad.abs().sum() > 0
    assert backbone.simulate_output_file(latents.detach()).shape == (2, backbone.channels, 64, 64)

    pipeline.save_pretrained(tmp_path)
    load = load_pipeline if name in (LDM, DDPM) else DiffusionPipeline.from_pretrained
    assert_same_sample(generate_sample(load(tmp_path)), expected)


def test_from_pipe_accepts_a_gpt2_model_without_a_head(get_checkpoint):
    stock = DiffusionPipeline.from_pretrained(get_checkpoint(AUDIOLDM2))
    assert type(stock.language_model).__name__ == "GPT2Model"
    pipeline = DualMarkAudioPipeline.from_pipe(stock)
    expected = embeddings = torch.randn(1, 3, 8, generator=torch.manual_seed(0))
    for _ in range(8):  # the config's max_new_tokens
        expected = torch.cat([expected, stock.language_model(inputs_embeds=expected).last_hidden_state[:, -1:]], dim=1)
    actual = pipeline.generate_language_model(embeddings, None, attention_mask=torch.ones(1, 3, dtype=torch.long))
    torch.testing.assert_close(actual, expected[:, 3:], atol=1e-4, rtol=0)


def test_vq_latents_are_unscaled_unless_the_config_has_a_scaling_factor(get_checkpoint, tmp_path):
    directory = get_checkpoint(LDM)
    pipeline = load_pipeline(directory)
    autoencoders = [pipeline.vae, load_autoencoder(directory)]
    autoencoders.append(WatermarkedLDMPipeline.from_pipe(DiffusionPipeline.from_pretrained(directory)).vae)
    assert [autoencoder.config.scaling_factor for autoencoder in autoencoders] == [1.0] * 3
    assert VQModel.from_config(pipeline.vae.config).config.scaling_factor == 1.0
    assert load_autoencoder(get_checkpoint(SD1)).config.scaling_factor == 0.18215  # also absent, but a KL model

    # Every saved model states the value that it was trained with.
    config_path = shutil.copytree(directory, tmp_path / "trained") / "vqvae" / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"scaling_factor": 0.18215}))
    assert load_pipeline(tmp_path / "trained").vae.config.scaling_factor == 0.18215


def add_adapter_metadata(pipeline):
    base = BaseModelReference(name="org/base", revision=None, variant=None, sample_size=8)
    pipeline.marks = WatermarkMetadata(format_version=1, labels=(("ana",),), status="learned", base=base)
    pipeline.codebook = create_image_registry().codebook


# The module names that ComfyUI and AUTOMATIC1111 both map, for Stable Diffusion 1.x, 2.x and SDXL.
KOHYA_MODULE_PATTERN = re.compile(
    r"lora_unet_(conv_out|((down|up)_blocks_\d|mid_block)_(resnets_\d_(conv1|conv2|conv_shortcut|time_emb_proj)"
    r"|attentions_\d_(proj_in|proj_out|transformer_blocks_\d_(attn[12]_to_(q|k|v|out_0)|ff_net_0_proj|ff_net_2))))"
)


@pytest.mark.parametrize("name", [SD1, SD2, SDXL])
@torch.no_grad()
def test_the_kohya_file_gives_the_adapters_outputs(get_checkpoint, name, tmp_path):
    pipeline = load_pipeline(get_checkpoint(name))
    backbone, unet = create_backbone(pipeline), pipeline.unet
    conditioning = backbone.encode_prompts(["a fox"])
    latents = torch.randn(1, 4, 8, 8, generator=torch.manual_seed(0))

    def predict_noise():
        return backbone.run_denoiser(unet, latents, torch.tensor([500]), conditioning)

    base_output = predict_noise()
    add_adapter(backbone, 2, 5)
    for parameter in get_lora_parameters(unet).values():
        parameter.normal_(std=0.1)
    unet.to(memory_format=torch.channels_last)  # as in training
    expected = predict_noise()
    assert (expected - base_output).abs().max() > 0.1
    layer_count = sum(isinstance(module, LoraLayer) for module in unet.modules())
    add_adapter_metadata(pipeline)
    pipeline.save_adapter(tmp_path)

    pipeline.unload_lora_weights()
    pipeline.load_lora_weights(tmp_path, weight_name=KOHYA_LORA_FILE)
    torch.testing.assert_close(predict_noise(), expected, atol=1e-4, rtol=0)
    pipeline.unload_lora_weights()
    assert all(".lora_A." in key or ".lora_B." in key for key in pipeline.lora_state_dict(tmp_path)[0])

    # The applications add `alpha / rank * up @ down` to each weight whose name they map.
    tensors = load_file(tmp_path / KOHYA_LORA_FILE)
    assert len(tensors) == 3 * layer_count
    for module_name, module in unet.named_modules():
        prefix = f"lora_unet_{module_name.replace('.', '_')}"
        if KOHYA_MODULE_PATTERN.fullmatch(prefix) and f"{prefix}.alpha" in tensors:
            up, down = (tensors.pop(f"{prefix}.lora_{side}.weight").flatten(1) for side in ("up", "down"))
            module.weight += tensors.pop(f"{prefix}.alpha") / len(down) * (up @ down).view(module.weight.shape)
    assert not tensors
    torch.testing.assert_close(predict_noise(), expected, atol=1e-4, rtol=0)


def test_diffusers_selects_its_lora_file_from_the_hub(get_checkpoint, hub):
    pipeline = load_pipeline(get_checkpoint(SD2))
    add_adapter(create_backbone(pipeline), 2, 5)
    add_adapter_metadata(pipeline)
    pipeline.push_to_hub("acme/lora")
    assert KOHYA_LORA_FILE in hub.repos["acme/lora"].files
    assert all(".lora_A." in key or ".lora_B." in key for key in pipeline.lora_state_dict("acme/lora")[0])
