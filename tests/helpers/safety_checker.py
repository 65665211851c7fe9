"""A Stable Diffusion model whose safety checker blocks the samples that a test selects."""

from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from diffusers_provenance.pipelines.auto import load_pipeline
from diffusers_provenance.pipelines.watermark_metadata import WatermarkMetadata

from .checkpoints import SD1, write_checkpoint
from .images import create_image_registry


def save_model_with_safety_checker(directory):
    pipeline = load_pipeline(write_checkpoint(SD1, directory / "base"))
    pipeline.set_sample_size(8)
    pipeline.codebook = create_image_registry().codebook
    labels = (("ana",), ("bo",))
    pipeline.marks = WatermarkMetadata(format_version=1, labels=labels, status="learned", template="{text} {concept}")
    pipeline.save_pretrained(directory / "model")
    return directory / "model"


def set_safety_flags(monkeypatch, *flags):
    """Make the safety checker block the images whose flag is true, in the order in which it receives them."""
    remaining_flags = map(bool, flags)

    def check_images(self, clip_input, images):
        batch_flags = [next(remaining_flags) for _ in images]
        images[batch_flags] = 0
        return images, batch_flags

    monkeypatch.setattr(StableDiffusionSafetyChecker, "forward", check_images)
