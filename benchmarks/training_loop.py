"""Times a training step with warm caches against a hand-written loop, in alternating windows of one process.

python benchmarks/training_loop.py [--size tiny|small|sd15] [--rounds 100] [--window 1] [any flags of train_promark.py]

The models are Stable Diffusion with random weights, and `sd15` has the size of version 1.5 at 512 px. The hand-written
loop has its latents and prompt embeddings on the device, and the same fused AdamW and gradient clipping. It has no
watermark and no moving average, and never reads the loss.
"""

import argparse
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from full_size_model import create_full_size_pipeline
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from diffusers_provenance.quickstart.synthetic_images import write_synthetic_images
from diffusers_provenance.runtime import get_default_device
from diffusers_provenance.training import trainer
from diffusers_provenance.training.arguments import parse_arguments
from diffusers_provenance.training.finetuning import preparation
from diffusers_provenance.training.promark import ProMarkConfig

UNET_WIDTHS = {"tiny": (32, 64), "small": (64, 128, 256)}
CACHED_EXAMPLE_COUNT = 64


def create_small_pipeline(widths: tuple[int, ...]) -> StableDiffusionPipeline:
    """Return a model of 128 px images and 16 x 16 latents."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    unet = UNet2DConditionModel(
        sample_size=16,
        block_out_channels=widths,
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * (len(widths) - 1)),
        up_block_types=(*["CrossAttnUpBlock2D"] * (len(widths) - 1), "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    return StableDiffusionPipeline(
        AutoencoderKL(block_out_channels=(4,) * 4, norm_num_groups=2, **blocks),
        CLIPTextModel(CLIPTextConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1)),
        CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[], model_max_length=77),
        unet,
        DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def write_inputs(directory: Path, size: str) -> list[str]:
    """Save a base model and training data, and return the flags that name them."""
    torch.manual_seed(0)
    with get_default_device():
        is_small = size in UNET_WIDTHS
        base = (
            create_small_pipeline(UNET_WIDTHS[size]) if is_small else create_full_size_pipeline(real_autoencoder=False)
        )
    base.save_pretrained(directory / "base")
    write_synthetic_images(directory / "data", 4, 128 if is_small else 512)
    return [f"--pretrained_model_name_or_path={directory / 'base'}", f"--train_data_dir={directory / 'data'}"]


def create_plain_step(run: preparation.PreparedRun, batch_size: int, device: torch.device) -> Callable[[], None]:
    """Return a function that takes one step of the hand-written loop, on the run's own UNet."""
    unet, backbone = run.task.model, run.loss.backbone
    latents = torch.randn(CACHED_EXAMPLE_COUNT, *backbone.latent_shape, device=device)
    embeddings = torch.randn(CACHED_EXAMPLE_COUNT, 77, unet.config.cross_attention_dim, device=device)
    scheduler = DDIMScheduler.from_config(backbone.pipeline.scheduler.config)
    parameters = [unet.get_parameter(name) for name in run.task.learning_rates]
    optimizer = torch.optim.AdamW(parameters, 1e-6, fused=True)

    def run_plain_step() -> None:
        indices = torch.randint(CACHED_EXAMPLE_COUNT, (batch_size,), device=device)
        timesteps, noise = torch.randint_like(indices, 1000), torch.randn_like(clean := latents[indices])
        output = unet(scheduler.add_noise(clean, noise, timesteps), timesteps, embeddings[indices]).sample
        F.mse_loss(output, noise).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_plain_step


def read_clock(device: torch.device) -> float:
    """Return a GPU's wall-clock time. On a CPU, return the process's time, which other processes disturb less."""
    if device.type != "cuda":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def measure_windows(config: ProMarkConfig, window_size: int) -> tuple[list[float], list[float], Counter[str]]:
    """Return the seconds per step in each window of the trainer and of the plain loop, and where the trainer waited."""
    accelerator = trainer.create_accelerator(config)
    with patch.object(preparation, "choose_strength", return_value=(1.0, {})):  # it rejects a random autoencoder
        run = preparation.prepare_run(config, accelerator)
    device, step_indices, times, synchronizations = accelerator.device, count(), [], Counter[str]()
    run_plain_step = create_plain_step(run, config.train_batch_size, device)

    def compute_losses(model: torch.nn.Module, batch: trainer.Batch) -> trainer.Batch:
        if next(step_indices) % window_size == 0:
            if len(times) > 2:  # after the first window, which uploads the constants
                synchronizations.update(f"{x.filename}:{x.lineno}" for x in caught if "synchroniz" in str(x.message))
            times.append(read_clock(device))
            for _ in range(window_size):
                run_plain_step()
            times.append(read_clock(device))
            caught.clear()
        return run.task.compute_losses(model, batch)

    with warnings.catch_warnings(record=True, action="always") as caught:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        trainer.train_model(config, replace(run.task, compute_losses=compute_losses), accelerator)
    seconds = (torch.tensor(times, dtype=torch.float64).diff()[2:-1] / window_size).tolist()
    return seconds[1::2], seconds[::2], synchronizations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=[*UNET_WIDTHS, "sd15"], default="tiny")
    parser.add_argument("--rounds", type=int, default=100, help="windows of each loop, after one that warms up")
    parser.add_argument("--window", type=int, default=1, help="steps in a window; a GPU needs about 10")
    arguments, training_flags = parser.parse_known_args()
    step_count = (arguments.rounds + 1) * arguments.window + 1
    with tempfile.TemporaryDirectory() as directory:
        flags = [*write_inputs(Path(directory), arguments.size), f"--output_dir={directory}/model"]
        flags += [f"--max_train_steps={step_count}", f"--checkpointing_steps={step_count + 1}", *training_flags]
        ours, plain, synchronizations = measure_windows(parse_arguments(ProMarkConfig, flags), arguments.window)
    ratios = [a / b for a, b in zip(ours, plain, strict=True)]
    print(f"A step takes {1000 * median(ours):.1f} ms, and {1000 * median(plain):.1f} ms in the hand-written loop.")
    print(f"Ratio: {median(ratios):.3f} (median of {len(ratios)} windows, from {min(ratios):.3f} to {max(ratios):.3f})")
    for location, total in synchronizations.items():
        print(f"{total / len(ours) / arguments.window:.2f} device synchronisations a step at {location}")


if __name__ == "__main__":
    main()
