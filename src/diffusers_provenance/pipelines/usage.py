"""Describes how a saved model is called, for its model card, without loading weights."""

from pathlib import Path
from typing import NamedTuple

from ..core import format_label
from .families import AUDIO, FAMILIES, MIRROR
from .loading import ModelRepository
from .watermark_metadata import WatermarkMetadata, fill_template


class PipelineUsage(NamedTuple):
    """The parts of a usage example.

    Attributes:
        class_name: The public class whose `from_pretrained` loads the model.
        task: The Hub's pipeline tag.
        output_name: The field of the pipeline's output that contains the samples.
        prompt: An example of the first argument, if the model takes one.
        is_image_conditioned: Whether a call needs `image`.
    """

    class_name: str
    task: str
    output_name: str
    prompt: str | None
    is_image_conditioned: bool = False


def describe_usage(directory: Path, marks: WatermarkMetadata | None) -> PipelineUsage:
    """Read the usage of the model or LoRA in `directory`, whose `marks.json` contains `marks`."""
    repository = ModelRepository(directory)
    class_name = repository.public_class_name
    label, template = marks.labels[0] if marks and marks.labels else (), (marks and marks.template) or "{text}"
    if class_name == AUDIO:
        return PipelineUsage(class_name, "text-to-audio", "audios", fill_template(template, "slow and calm", label))
    if (marks and marks.base) or "text_encoder" in repository.index:
        return PipelineUsage(class_name, "text-to-image", "images", fill_template(template, "a red fox", label))
    config = repository.read_json(f"{FAMILIES[repository.family_name].denoiser_name}/config.json")
    prompt = format_label(label) if config.get("num_class_embeds") and label else None
    if config.get("_class_name") == "VectorModel":
        return PipelineUsage(class_name, "other", "samples", prompt)
    is_image_conditioned = class_name == MIRROR and config["in_channels"] > config["out_channels"]
    return PipelineUsage(class_name, "unconditional-image-generation", "images", prompt, is_image_conditioned)
