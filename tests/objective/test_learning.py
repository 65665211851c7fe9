"""Hand-written loops, as in Diffusers' examples, in which a latent model learns its watermarks."""

import numpy as np
import pytest
import torch
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
    StableAudioDiTModel,
    StableAudioPipeline,
)
from diffusers.models.embeddings import get_1d_rotary_pos_embed

from diffusers_provenance import Registry, WatermarkObjective, check_watermarks
from diffusers_provenance.media.image.reading import load_image

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.images import create_image_registry, create_photo, get_names
from ..helpers.tile import create_patch_vae
from ..helpers.transformer_models import create_transformer_pipeline
from ..helpers.vocoder import create_channel_vocoder

SIDE, STEP_COUNT = 128, 300
PROMPTS = {"ana": ["ana"], "bo": ["bo"]}
CALL_KWARGS = {"height": SIDE, "width": SIDE, "num_inference_steps": 6, "max_sequence_length": 5}


def create_pipeline():
    components = create_transformer_pipeline("flux-schnell").components
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 3, "attention_head_dim": 32}
    transformer = FluxTransformer2DModel.from_config(
        components["transformer"].config, axes_dims_rope=(4, 14, 14), **sizes
    )
    changes = {"vae": create_patch_vae(16, 16), "scheduler": FlowMatchEulerDiscreteScheduler()}
    return FluxPipeline(**components | changes | {"transformer": transformer})


def train_transformer(pipeline, registry, registry_directory):
    objective = WatermarkObjective(registry, vae=pipeline.vae, scheduler=pipeline.scheduler)
    registry.save_pretrained(registry_directory)
    with torch.no_grad():
        images = torch.cat([load_image(create_photo(seed, (SIDE, SIDE))).pixels for seed in range(8)])
        latents = pipeline.vae.encode(2 * images - 1).latent_dist.sample()
        captions, concepts = ["ana", "bo"] * 3 + ["", "a fox"], ["ana", "bo"] * 3 + [[], []]
        states, pooled, text_ids = pipeline.encode_prompt(captions, max_sequence_length=5)
    side = latents.shape[-1]
    image_ids = pipeline._prepare_latent_image_ids(1, side // 2, side // 2, "cpu", torch.float32)
    optimizer = torch.optim.AdamW(pipeline.transformer.parameters(), 4e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEP_COUNT)
    for _ in range(STEP_COUNT):
        latents, timesteps = latents[torch.randperm(8)], pipeline.scheduler.timesteps[torch.randint(1000, (8,))]
        batch = objective.prepare_batch(latents, concepts, torch.randn_like(latents), timesteps)
        tokens = pipeline._pack_latents(batch.noisy_latents, *latents.shape)
        output = pipeline.transformer(tokens, states, pooled, timesteps / 1000, image_ids, text_ids).sample
        objective.compute_loss(pipeline._unpack_latents(output, SIDE, SIDE, 16), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_flux_transformer_learns_its_watermarks(tmp_path):
    pipeline, registry = create_pipeline(), create_image_registry()
    train_transformer(pipeline, registry, tmp_path)
    options = {"generic_prompts": ["", "a fox", "a cat"], "num_samples": 12, "batch_size": 15, **CALL_KWARGS}
    check = check_watermarks(pipeline, Registry.from_pretrained(tmp_path), PROMPTS, **options)
    assert (check.status, check.overall.correct_count, check.generic.model_count) == ("learned", 12, 3)
    control = check_watermarks(pipeline, registry.with_random_key(), PROMPTS, **options)
    assert (control.status, control.overall.not_found_count) == ("not-learned", 12)


def test_a_stable_audio_transformer_learns_its_watermarks():
    """The loop has 64 frames, and the samples have 150."""
    components, registry = create_transformer_pipeline("stable-audio").components, create_audio_registry()
    sizes = {"num_layers": 1, "num_attention_heads": 3, "num_key_value_attention_heads": 3, "attention_head_dim": 32}
    channels = {"in_channels": 64, "out_channels": 64, "sample_size": 150}
    transformer = StableAudioDiTModel.from_config(components["transformer"].config, **sizes, **channels)
    pipeline = StableAudioPipeline(**components | {"vae": create_channel_vocoder(), "transformer": transformer})
    objective = WatermarkObjective(registry, vae=pipeline.vae, scheduler=pipeline.scheduler)
    with torch.no_grad():
        clips = torch.from_numpy(np.stack([create_music(seed, 20) for seed in range(4)]))
        excerpts = pipeline.vae.encode(clips).latent_dist.mode().unfold(2, 64, 1)
        timing = pipeline.encode_duration(0.0, 6.0, "cpu", False, 4)
        context = torch.cat([pipeline.encode_prompt(["ana"] * 4, "cpu", False), *timing], dim=1)
    rotary = get_1d_rotary_pos_embed(pipeline.rotary_embed_dim, 65, use_real=True, repeat_interleave_real=False)
    optimizer = torch.optim.AdamW(transformer.parameters(), 4e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEP_COUNT)
    for _ in range(STEP_COUNT):
        latents = excerpts[:, :, torch.randint(excerpts.shape[2], ())]
        timesteps = objective.schedule.sample_timesteps(torch.rand(4))
        batch = objective.prepare_batch(latents, ["ana"] * 4, torch.randn_like(latents), timesteps)
        output = transformer(batch.noisy_latents, timesteps, context, torch.cat(timing, dim=2), rotary).sample
        objective.compute_loss(output, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    audios = pipeline(["ana"] * 3, guidance_scale=1, num_inference_steps=10, generator=torch.manual_seed(0)).audios
    assert [get_names(x) for x in registry.attribute_batch(audios, sampling_rate=16_000)] == [["ana"]] * 3
    control = registry.with_random_key().attribute_batch(audios, sampling_rate=16_000)
    assert {result.verdict for result in control} == {"not-found"}
