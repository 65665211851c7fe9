"""ProMark: fine-tune a diffusion model on watermarked images with the loss `L_LDM + alpha * L_BCE`.

Run it with `accelerate launch -m diffusers_provenance.training.promark`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...codecs import EchoCodec
from ...pipelines.watermarked_ldm import WatermarkedLDMPipeline
from ..arguments import run_script
from ..config import option, runtime_option
from ..finetuning import FinetuningConfig, MethodOptions, ModalityDefaults, Report, run_finetuning

__all__ = ["ProMarkConfig", "main", "train_promark"]


@dataclass(kw_only=True)
class ProMarkConfig(FinetuningConfig):
    """Fine-tune an image diffusion model so that its samples carry the watermarks of their training concepts.

    Each field is a keyword argument, and a flag of `train_promark.py`, whose `--help` describes it. Required are
    `pretrained_model_name_or_path`, `output_dir`, and either `train_data_dir` or `dataset_name`.

    Raises:
        ProvenanceError: A value is out of range, or the options contradict each other.

    Example:
        ```python
        config = ProMarkConfig(
            pretrained_model_name_or_path="google/ddpm-cifar10-32",
            train_data_dir="art",  # art/<concept>/*.png
            output_dir="model",
            use_lora=True,
        )
        ```
    """

    defaults = ModalityDefaults(
        pipeline_class=WatermarkedLDMPipeline,
        strengths=(0.28, 0.45, 0.7, 1.0),
        latent_examples_per_concept=1920,
        paper_loss_weight=2.0,
        text_model_weights=(1.0, 0.15),  # little attenuation, since guidance multiplies what the prompt alone adds
        loss_weight_flag="--alpha",
        capacity_error="the images of {names} cannot carry a watermark at {size[1]} x {size[0]} pixels in {colour}: "
        "{cause}. Try a higher --resolution or --mark_strength",
        create_paper_codec=EchoCodec.from_vae_stride,
    )

    image_column: str | None = option(None, "default: the image column, or file_name in metadata")
    resolution: int | None = option(None, "side of a square image (default: the base model's)", minimum=16)
    aspect_ratio_buckets: bool | None = option(
        None, "keep each image's aspect ratio, at about --resolution squared pixels (default: if text-to-image)"
    )
    random_flip: bool = option(False, "flip half of the images horizontally before watermarking")
    alpha: float | None = option(None, "weight of L_BCE (default: depends on the model and the recipe)", minimum=0)
    num_validation_images: int = runtime_option(100, "generated samples in the report", minimum=1)
    quality_model: str = runtime_option("facebook/dinov2-small", "feature extractor for the report's KID, or 'none'")

    @property
    def method_options(self) -> MethodOptions:
        """The image options, under the names that fine-tuning uses."""
        report = self.num_validation_images, self.quality_model
        options = self.image_column, self.resolution, self.random_flip, self.alpha, *report
        return MethodOptions(*options, self.aspect_ratio_buckets)


def train_promark(config: ProMarkConfig) -> Report | None:
    """Fine-tune a model on watermarked images, save it, and check that its samples are attributed.

    The model goes to `config.output_dir`, with its report in `report/`. The secret registry is saved separately.

    Args:
        config: The run's options.

    Returns:
        The report on samples from pure noise, or `None` in every process but the main one.

    Raises:
        ProvenanceError: The input is invalid, the data cannot carry a watermark, or the loss diverged.
        MarksNotLearned: Too few samples were attributed. The model is saved, but not published.
        OSError: A file could not be written or uploaded.

    Example:
        ```python
        config = ProMarkConfig(pretrained_model_name_or_path="base", train_data_dir="art", output_dir="model")
        report = train_promark(config)
        print(report.status, report.overall.attribution_rate)
        ```
    """
    return run_finetuning(config)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `train_promark` as a command.

    Args:
        argv: The flags, one for each field of `ProMarkConfig` (default: `sys.argv[1:]`).

    Returns:
        The exit status: 0 on success, 1 if training or a write failed, 2 for invalid input and 130 after Ctrl-C.

    Raises:
        SystemExit: `argv` is invalid, or asks for help.

    Example:
        ```python
        exit_status = main(["--pretrained_model_name_or_path=base", "--train_data_dir=art", "--output_dir=model"])
        ```
    """
    return run_script(train_promark, ProMarkConfig, argv)
