"""Saves a model in AudioLDM's layout that 2 cores can train: an autoencoder trained on AUDIO, and an untrained UNet.

python benchmarks/small_audio_model.py AUDIO OUTPUT_DIRECTORY
"""

import argparse

import torch

from diffusers_provenance.media.dataset.loading import load_concept_dataset
from diffusers_provenance.quickstart.audio_model import create_audio_pipeline, create_autoencoder, fit_autoencoder
from diffusers_provenance.reporting.console import log_to_console
from diffusers_provenance.runtime import get_default_device, has_native_bf16


@log_to_console()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio")
    parser.add_argument("output_directory")
    parser.add_argument("--steps", type=int, default=2500, help="the autoencoder's training steps")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    dataset = load_concept_dataset(arguments.audio, "audio")
    precision = "bf16" if has_native_bf16(get_default_device()) else None
    vae = fit_autoencoder(create_autoencoder(), dataset, arguments.steps, precision)
    create_audio_pipeline(vae, dataset.concepts, (64, 64, 96)).save_pretrained(arguments.output_directory)


if __name__ == "__main__":
    main()
