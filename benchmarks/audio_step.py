"""Times watermarked and unwatermarked training steps at AudioLDM-S's size, with random weights.

python benchmarks/audio_step.py AUDIO_DIRECTORY --mixed_precision bf16

Further flags are those of train_dualmark.py.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from transformers import ClapTextConfig, ClapTextModelWithProjection

from diffusers_provenance.pipelines.audioldm import DualMarkAudioLDMPipeline
from diffusers_provenance.quickstart.audio_model import create_text_encoder
from diffusers_provenance.training import trainer
from diffusers_provenance.training.arguments import parse_arguments
from diffusers_provenance.training.dualmark import DualMarkConfig
from diffusers_provenance.training.finetuning import preparation

WIDTHS = (128, 256, 384, 640)


def create_random_pipeline() -> DualMarkAudioLDMPipeline:
    """Create a pipeline with AudioLDM-S's architecture."""
    unet = UNet2DConditionModel(
        sample_size=256,
        in_channels=8,
        out_channels=8,
        block_out_channels=WIDTHS,
        cross_attention_dim=WIDTHS,
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 3),
        up_block_types=(*["CrossAttnUpBlock2D"] * 3, "UpBlock2D"),
        class_embed_type="simple_projection",
        projection_class_embeddings_input_dim=512,
        class_embeddings_concat=True,
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = AutoencoderKL(1, 1, block_out_channels=(128, 256, 512), latent_channels=8, layers_per_block=2, **blocks)
    scheduler = DDIMScheduler(beta_start=0.0015, beta_end=0.0195, beta_schedule="scaled_linear", clip_sample=False)
    text = {"text_encoder": ClapTextModelWithProjection(ClapTextConfig()), "tokenizer": create_text_encoder([])[1]}
    print(f"The UNet has {unet.num_parameters() / 1e6:.0f} million parameters.")
    return DualMarkAudioLDMPipeline(vae=vae, unet=unet, scheduler=scheduler, **text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio")
    arguments, training_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        create_random_pipeline().save_pretrained(Path(directory, "base"))
        paths = [
            f"--pretrained_model_name_or_path={directory}/base",
            f"--output_dir={directory}/model",
            f"--train_data_dir={arguments.audio}",
        ]
        config = parse_arguments(
            DualMarkConfig, ["--train_batch_size=1", "--max_train_steps=7", *paths, *training_flags]
        )
        accelerator = trainer.create_accelerator(config)
        with patch.object(preparation, "choose_strength", return_value=(1.0, {})):  # it rejects a random VAE
            task, loss, *_ = preparation.prepare_run(config, accelerator)
        start_times: list[float] = []

        def compute_losses(model: torch.nn.Module, batch: trainer.Batch) -> trainer.Batch:
            """Alternate between unwatermarked and watermarked steps."""
            loss.objective.config = replace(loss.objective.config, strength=len(start_times) % 2)
            start_times.append(time.perf_counter())
            return loss(model, batch)

        task = replace(task, examples=[task.examples[0]] * 7, compute_losses=compute_losses)
        trainer.train_model(config, task, accelerator)
        durations = torch.tensor([*start_times, time.perf_counter()], dtype=torch.float64).diff()
        watermarked, unwatermarked = durations[1::2].median(), durations[2::2].median()
        print(
            f"Seconds per step, with cached latents: watermarked {watermarked:.2f}, unwatermarked {unwatermarked:.2f}"
        )


if __name__ == "__main__":
    main()
