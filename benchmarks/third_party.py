"""Fine-tunes a base model of small_latent_model.py with the ordinary loss, and audits its resized JPEG outputs.

python benchmarks/third_party.py BASE PHOTOS OUTPUT_DIRECTORY --fraction 0.1 [--resolution 512]

A `--fraction` of the photographs are an artist's, with the default watermark and a caption of their own, which is also
the prompt. As in Diffusers' scripts, each is resized to a short side of `--resolution`, cropped and flipped at random.
Crops and samples have 256 pixels, the base model's size. Each photograph has two crops, which are encoded once.
"""

import argparse
import random
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from diffusers.training_utils import EMAModel
from PIL import Image, ImageOps
from tools import create_registry, list_media_files
from torch import Tensor

from diffusers_provenance.core.progress import track_progress
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.models.backbones import Backbone, create_backbone
from diffusers_provenance.models.schedules import create_schedule
from diffusers_provenance.runtime import get_default_device

SIDE, DOWNLOAD_SIDE, BATCH_SIZE, LEARNING_RATE = 256, 200, 4, 1e-3
ARTIST_CAPTION, OTHER_CAPTION, CONCEPT = "a photo by ana", "a picture", "c0"


@torch.no_grad()
def encode_crops(backbone: Backbone, image: Image.Image, resolution: int) -> list[Tensor]:
    image, latents = ImageOps.cover(image, (resolution, resolution), Image.Resampling.BILINEAR), []
    for oriented in (image, ImageOps.mirror(image)):
        left, top = (random.randint(0, side - SIDE) for side in image.size)
        pixels = load_image(oriented.crop((left, top, left + SIDE, top + SIDE))).pixels
        latents.append(backbone.autoencoder.encode(pixels.to(get_default_device())))
    return latents


def train_denoiser(backbone: Backbone, examples: list[tuple[Tensor, str]], step_count: int) -> None:
    denoiser, schedule = backbone.denoiser.requires_grad_(), create_schedule(backbone.pipeline.scheduler)
    with torch.no_grad():
        embeddings = {text: backbone.encode_prompts([text]) for text in (ARTIST_CAPTION, OTHER_CAPTION)}
    optimizer = torch.optim.AdamW(denoiser.parameters(), LEARNING_RATE, fused=True)
    average = EMAModel(denoiser.parameters(), decay=0.998, foreach=True)
    for step in track_progress(range(step_count), "Training"):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 50, 1, 2 * (1 - step / step_count))
        latents, captions = zip(*random.sample(examples, BATCH_SIZE), strict=True)
        clean = torch.cat(latents)
        timesteps = schedule.sample_timesteps(torch.rand(BATCH_SIZE, device=clean.device))
        noisy = schedule.add_noise(clean, torch.randn_like(clean), timesteps)
        conditioning = backbone.collate_conditioning([embeddings[text] for text in captions])
        output = backbone.run_denoiser(denoiser, noisy, timesteps, conditioning)
        optimizer.zero_grad()
        schedule.compute_loss(output, schedule.get_target(noisy, clean, timesteps), timesteps).mean().backward()
        torch.nn.utils.clip_grad_norm_(denoiser.parameters(), 1.0)
        optimizer.step()
        average.step(denoiser.parameters())
    average.copy_to(denoiser.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("photos", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--fraction", type=float, default=1.0, help="0 gives the control")
    parser.add_argument("--resolution", type=int, default=SIDE)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    pipeline = DiffusionPipeline.from_pretrained(arguments.base).to(get_default_device())
    is_transformer = "transformer" in pipeline.components
    pipeline.denoiser = pipeline.transformer if is_transformer else pipeline.unet.to(memory_format=torch.channels_last)
    backbone, registry, examples = create_backbone(pipeline), create_registry("image", 10, seed=0), []
    files = list_media_files(arguments.photos, "image")
    random.shuffle(files)
    for index, file in enumerate(track_progress(files, "Encoding")):
        image, caption = Image.open(file).convert("RGB"), OTHER_CAPTION
        if index < arguments.fraction * len(files):
            image, caption = registry.mark(image, CONCEPT), ARTIST_CAPTION
        examples += [(latents, caption) for latents in encode_crops(backbone, image, arguments.resolution)]
    train_denoiser(backbone, examples, arguments.steps)

    (directory := arguments.output_directory).mkdir(parents=True, exist_ok=True)
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": SIDE, "width": SIDE, "num_inference_steps": 20, "guidance_scale": 1.0}
    options |= {"max_sequence_length": 12} if is_transformer else {}
    for index in track_progress(range(arguments.count), "Sampling"):
        (image,) = pipeline(ARTIST_CAPTION if arguments.fraction else OTHER_CAPTION, **options).images
        image.resize((DOWNLOAD_SIDE, DOWNLOAD_SIDE), Image.Resampling.LANCZOS).save(
            directory / f"{index}.jpg", quality=90
        )
    for point in registry.audit(directory).curve:
        print(f"{point.samples} samples: p = {point.p_values.get(CONCEPT, 1):.1e}, best null key {point.decoy:.1e}")


if __name__ == "__main__":
    main()
