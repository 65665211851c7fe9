"""Pretrains a small Stable Audio model on AUDIO with the ordinary loss, using Diffusers alone.

python benchmarks/small_waveform_model.py AUDIO AUTOENCODER OUTPUT_DIRECTORY

Each subdirectory of AUDIO is an origin, which the captions name. The text encoder keeps its random weights.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import (
    AutoencoderOobleck,
    CosineDPMSolverMultistepScheduler,
    StableAudioDiTModel,
    StableAudioPipeline,
    StableAudioProjectionModel,
)
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from small_waveform_autoencoder import RATE, load_clips
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from tqdm import tqdm, trange
from transformers import PreTrainedTokenizerFast, T5Config, T5EncoderModel

CAPTION = "This is a {} music piece"
FRAME_COUNT, TEXT_WIDTH, BATCH_SIZE = 112, 64, 8


def create_pipeline(vae: AutoencoderOobleck, origins: Sequence[str]) -> StableAudioPipeline:
    """Return a pipeline with an untrained transformer of about a million parameters, for clips of 5.2 s."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", *origins])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    text_config = T5Config(vocab_size=len(vocabulary), d_model=TEXT_WIDTH, d_kv=16, d_ff=64, num_layers=1, num_heads=4)
    transformer = StableAudioDiTModel(
        sample_size=FRAME_COUNT,
        in_channels=vae.config.decoder_input_channels,
        out_channels=vae.config.decoder_input_channels,
        num_layers=3,
        attention_head_dim=32,
        num_attention_heads=4,
        num_key_value_attention_heads=2,
        cross_attention_dim=TEXT_WIDTH,
        cross_attention_input_dim=TEXT_WIDTH,
        time_proj_dim=32,
        global_states_input_dim=2 * TEXT_WIDTH,
    )
    return StableAudioPipeline(
        vae=vae,
        text_encoder=T5EncoderModel(text_config).eval(),
        projection_model=StableAudioProjectionModel(TEXT_WIDTH, TEXT_WIDTH, min_value=0, max_value=512),
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", model_max_length=8),
        transformer=transformer,
        scheduler=CosineDPMSolverMultistepScheduler(),
    )


@torch.no_grad()
def encode_clips(vae: AutoencoderOobleck, clips: Tensor) -> Tensor:
    """Return the latents of mono clips."""
    return torch.cat([vae.encode(clip.expand(1, 2, -1)).latent_dist.mode() for clip in tqdm(clips, mininterval=30)])


@torch.no_grad()
def encode_captions(pipe: StableAudioPipeline, captions: list[str]) -> tuple[Tensor, Tensor]:
    """Return the inputs of the cross-attention, and the global token, as the pipeline computes them."""
    seconds = FRAME_COUNT * pipe.vae.hop_length / RATE
    start, end = pipe.encode_duration(0.0, seconds, pipe.device, False, len(captions))
    return torch.cat([pipe.encode_prompt(captions, pipe.device, False), start, end], dim=1), torch.cat([start, end], 2)


def fit_transformer(pipe: StableAudioPipeline, latents: Tensor, captions: list[str], step_count: int) -> None:
    """Train on random crops of `latents` with v-prediction, dropping a tenth of the captions."""
    text, duration = encode_captions(pipe, captions)
    rotary = get_1d_rotary_pos_embed(
        pipe.rotary_embed_dim, FRAME_COUNT + 1, use_real=True, repeat_interleave_real=False
    )
    optimizer = torch.optim.AdamW(pipe.transformer.parameters(), 2e-3, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(i / 50, 1, 2 * (1 - i / step_count)))
    for _ in (progress := trange(step_count, mininterval=30)):
        rows = torch.randint(len(latents), (BATCH_SIZE,))
        clean = latents.unfold(2, FRAME_COUNT, 1)[rows, :, torch.randint(latents.shape[2] - FRAME_COUNT, rows.shape)]
        timesteps, noise = 0.15 + 0.85 * torch.rand(BATCH_SIZE), torch.randn_like(clean)
        alpha, sigma = (function(timesteps * math.pi / 2)[:, None, None] for function in (torch.cos, torch.sin))
        context = text[rows] * (torch.rand(BATCH_SIZE, 1, 1) > 0.1)
        output = pipe.transformer(alpha * clean + sigma * noise, timesteps, context, duration[rows], rotary).sample
        (loss := F.mse_loss(output, alpha * noise - sigma * clean)).backward()
        torch.nn.utils.clip_grad_norm_(pipe.transformer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio")
    parser.add_argument("autoencoder", help="from small_waveform_autoencoder.py")
    parser.add_argument("output_directory")
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    origins = [path.parent.name for path in sorted(Path(arguments.audio).glob("*/*"))]
    pipe = create_pipeline(AutoencoderOobleck.from_pretrained(arguments.autoencoder), sorted(set(origins)))
    latents = encode_clips(pipe.vae, load_clips(arguments.audio))
    fit_transformer(pipe, latents, [*map(CAPTION.format, origins)], arguments.steps)
    pipe.save_pretrained(arguments.output_directory)


if __name__ == "__main__":
    main()
