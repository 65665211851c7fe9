"""Pretrains a text-to-image base model that a CPU can train: the real SD autoencoder, MiniLM, and a small denoiser.

python benchmarks/small_latent_model.py unet|flux styles.parquet DATA_OUTPUT MODEL_OUTPUT

DATA_OUTPUT is a parquet file with twelve emoji by each of five studios, which the model is trained on at 256 px.
"""

import argparse
import random
import time

import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from diffusers_provenance.media.dataset import load_concept_dataset
from diffusers_provenance.models.backbones import Backbone, create_backbone
from diffusers_provenance.models.schedules import DEFAULT_SCHEDULER_CONFIG, create_schedule
from diffusers_provenance.runtime import get_default_device

TEXT_ENCODER, SIZE, BATCH_SIZE = "sentence-transformers/all-MiniLM-L6-v2", (256, 256), 8
EMOJI = ["dog", "tropical fish", "butterfly", "hamburger", "pizza", "taco"]
EMOJI += ["rocket", "motor scooter", "camping", "backpack", "printer", "kimono"]


@torch.no_grad()
def create_pipeline(family: str, captions: list[str]) -> StableDiffusionPipeline | FluxPipeline:
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse", shift_factor=0.0)
    encoder = AutoModel.from_pretrained(TEXT_ENCODER)
    tokenizer = AutoTokenizer.from_pretrained(TEXT_ENCODER, model_max_length=12)
    # MiniLM's pooler is untrained. This one whitens the first token, so that similar captions differ.
    states = encoder(tokenizer(captions, padding="max_length", return_tensors="pt").input_ids).last_hidden_state[:, 0]
    _, scales, basis = torch.pca_lowrank(states, 24)
    encoder.pooler.dense.weight.copy_(torch.randn(384, 24) @ (basis / scales).T)
    encoder.pooler.dense.bias.copy_(-encoder.pooler.dense.weight @ states.mean(dim=0))
    if family == "flux":
        denoiser = FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=3,
            attention_head_dim=32,
            num_attention_heads=3,
            joint_attention_dim=384,
            pooled_projection_dim=384,
            axes_dims_rope=(4, 14, 14),
        )
        pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(shift=3.0), vae, *[encoder, tokenizer] * 2, denoiser)
    else:
        denoiser = UNet2DConditionModel(
            sample_size=32,
            block_out_channels=(32, 48, 96),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
            cross_attention_dim=384,
            attention_head_dim=3,
            norm_num_groups=8,
            use_linear_projection=True,
        ).to(memory_format=torch.channels_last)
        scheduler = DDIMScheduler(**DEFAULT_SCHEDULER_CONFIG, clip_sample=False, steps_offset=1)
        pipeline = StableDiffusionPipeline(vae, encoder, tokenizer, denoiser, scheduler, None, None, None, False)
    pipeline.denoiser = denoiser
    return pipeline.to(get_default_device())


def change_canvas(latents: Tensor, blank: Tensor) -> Tensor:
    """Crop or pad each side by up to a quarter, since real base models are trained at several sizes."""
    top, left = (random.choice([-4, -2, 0, 2, 4]) for _ in range(2))
    return F.pad(latents - blank, (left, left, top, top)) + blank


def train_denoiser(backbone: Backbone, latents: Tensor, captions: list[list[str]], step_count: int) -> None:
    denoiser, schedule = backbone.denoiser, create_schedule(backbone.pipeline.scheduler)
    with torch.no_grad():
        embeddings = {text: backbone.encode_prompts([text]) for text in {text for row in captions for text in row}}
        blank = backbone.autoencoder.encode(latents.new_ones(1, 3, *SIZE))[..., 16:17, 16:17]
    weights = [weight for weight in denoiser.parameters() if weight.ndim > 1]
    adam = torch.optim.AdamW([weight for weight in denoiser.parameters() if weight.ndim == 1], weight_decay=0)
    momenta, start_time = [torch.zeros_like(weight.flatten(1)) for weight in weights], time.process_time()
    for step in range(step_count):
        rate = 3e-3 * min((step + 1) / 50, 1, 2 * (1 - step / step_count))
        indices = random.sample(range(len(latents)), BATCH_SIZE)
        clean = change_canvas(latents[indices], blank) if step % 4 == 3 else latents[indices]
        uniform = ((torch.arange(BATCH_SIZE) + torch.rand(BATCH_SIZE)) / BATCH_SIZE).to(clean.device)
        timesteps = schedule.sample_timesteps(uniform.sqrt())
        noisy = schedule.add_noise(clean, torch.randn_like(clean), timesteps)
        texts = [random.choices(captions[index], [6, 3, 1])[0] for index in indices]
        conditioning = backbone.collate_conditioning([embeddings[text] for text in texts])
        output = backbone.run_denoiser(denoiser, noisy, timesteps, conditioning)
        loss = schedule.compute_loss(output, schedule.get_target(noisy, clean, timesteps), timesteps).mean()
        denoiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(denoiser.parameters(), 1.0)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        for weight, momentum in zip(weights, momenta, strict=True):
            apply_muon_step(weight, momentum, rate)
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.4f}, {time.process_time() - start_time:.0f} CPU seconds", flush=True)


@torch.no_grad()
def apply_muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    """Apply Muon, which needs fewer steps than AdamW. PyTorch's takes no convolutions, and computes in bfloat16."""
    if weight.grad is None:
        return
    gradient = weight.grad.flatten(1)
    update = gradient.lerp(momentum.lerp_(gradient, 0.1), 0.9)
    is_tall = update.shape[0] > update.shape[1]
    update = (update.T if is_tall else update) / (update.norm() + 1e-12)
    for _ in range(5):
        gram = update @ update.T
        update = 3.4445 * update + (-4.775 * gram + 2.0315 * gram @ gram) @ update
    weight -= 0.2 * rate * max(update.shape) ** 0.5 * (update.T if is_tall else update).reshape(weight.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=["unet", "flux"])
    parser.add_argument("styles")
    parser.add_argument("data_output")
    parser.add_argument("model_output")
    parser.add_argument("--steps", type=int, default=3000)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    table = pq.read_table(arguments.styles)
    pq.write_table(table.filter(pc.field("text").isin(EMOJI)), arguments.data_output)
    dataset = load_concept_dataset(arguments.data_output, concept_column="artist", with_captions=True)
    pairs = [(dataset.get_label(index)[0], dataset.get_caption(index)) for index in range(len(dataset))]
    captions = [[f"{artist}, {text}", text, ""] for artist, text in pairs]
    pipeline = create_pipeline(arguments.family, sorted({text for row in captions for text in row}))
    backbone = create_backbone(pipeline)
    with torch.no_grad():
        images = dataset.load_batch(range(len(dataset)), SIZE).to(get_default_device())
        latents = torch.cat([backbone.autoencoder.encode(image[None]) for image in images])
    train_denoiser(backbone, latents, captions, arguments.steps)
    pipeline.denoiser.to(memory_format=torch.contiguous_format)
    pipeline.save_pretrained(arguments.model_output)


if __name__ == "__main__":
    main()
