"""Trains the quickstart's base model, with class labels and without watermarks, on synthetic images.

python benchmarks/small_image_model.py src/diffusers_provenance/quickstart/unet
"""

import argparse
import tempfile
from pathlib import Path

from diffusers import UNet2DModel

from diffusers_provenance.quickstart.image_model import create_image_pipeline
from diffusers_provenance.quickstart.synthetic_images import write_synthetic_images
from diffusers_provenance.training.promark import ProMarkConfig, train_promark


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=3000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        create_image_pipeline().save_pretrained(f"{directory}/base")
        write_synthetic_images(Path(directory, "data"), 1000)
        config = ProMarkConfig(
            pretrained_model_name_or_path=f"{directory}/base",
            train_data_dir=f"{directory}/data",
            output_dir=f"{directory}/model",
            unmarked=True,
            conditioning="class",
            guidance_scale=1.0,
            random_flip=True,
            max_train_steps=arguments.steps,
            train_batch_size=8,
            learning_rate=2e-3,
            num_validation_images=1,
            quality_model="none",
        )
        train_promark(config)
        unet = UNet2DModel.from_pretrained(f"{directory}/model/unet")
        unet.register_to_config(_name_or_path="")
        unet.half().save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
