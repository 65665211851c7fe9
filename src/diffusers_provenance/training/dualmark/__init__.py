"""DualMark: fine-tune an audio diffusion model on watermarked audio with the loss `L_LDM + lambda * L_WCL`.

Run it with `accelerate launch -m diffusers_provenance.training.dualmark`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from accelerate.state import AcceleratorState

from ...core import ProvenanceError
from ...evaluation.quality import BAND_STATISTICS
from ...media.audio.blocks import FRAMES_PER_SECOND
from ...models.backbones import AceStepBackbone, Backbone
from ...models.backbones.waveform import WaveformBackbone
from ...objective.watermark import SPECTROGRAM_WEIGHTS
from ...pipelines.dualmark import DualMarkAudioPipeline
from ..arguments import run_script
from ..config import option, runtime_option
from ..finetuning import FinetuningConfig, MethodOptions, ModalityDefaults, Report, run_finetuning

__all__ = ["DualMarkConfig", "main", "train_dualmark"]


@dataclass(kw_only=True)
class DualMarkConfig(FinetuningConfig):
    """Fine-tune a text-to-audio diffusion model so that its samples identify the model and their training concepts.

    Each field is a keyword argument, and a flag of `train_dualmark.py`, whose `--help` describes it. Required are
    `pretrained_model_name_or_path`, `output_dir`, and either `train_data_dir` or `dataset_name`.

    Raises:
        ProvenanceError: A value is out of range, or the options contradict each other.

    Example:
        ```python
        config = DualMarkConfig(
            pretrained_model_name_or_path="stabilityai/stable-audio-open-1.0",
            train_data_dir="music",  # music/<concept>/*.wav
            output_dir="model",
            audio_length_in_s=10.24,
        )
        ```
    """

    defaults = ModalityDefaults(
        pipeline_class=DualMarkAudioPipeline,
        strengths=(1.0, 1.4, 2.0, 2.8),
        latent_examples_per_concept=1000,
        paper_loss_weight=0.1,
        text_model_weights=SPECTROGRAM_WEIGHTS,
        loss_weight_flag="--lambda_wcl",
        capacity_error="the audio of {names} cannot carry a watermark through this model's autoencoder and vocoder: "
        "{counts}. Try a higher --audio_length_in_s or --mark_strength",
        report_modules=("matplotlib",),  # for the contact sheet's colour map
    )

    audio_column: str | None = option(None, "default: the audio column, or file_name in metadata")
    audio_length_in_s: float | None = option(
        None, "length of a training excerpt and of the default output (default: the model's)", minimum=1
    )
    lambda_wcl: float | None = option(None, "weight of L_WCL (default: depends on the recipe)", minimum=0)
    num_validation_samples: int = runtime_option(64, "generated samples in the report", minimum=1)

    @override
    def check_backbone(self, backbone: Backbone) -> None:
        if self.recipe == "paper" and isinstance(backbone, WaveformBackbone):
            family = backbone.pipeline.stock_class
            raise ProvenanceError(f"--recipe paper watermarks spectrograms, and a {family} encodes waveforms")
        # In a float16 run, the condition encoder is in bfloat16, and the stock call passes it another dtype.
        if isinstance(backbone, AceStepBackbone) and AcceleratorState().mixed_precision == "fp16":
            raise ProvenanceError("ACE-Step cannot be trained with --mixed_precision fp16: use bf16")

    @property
    def method_options(self) -> MethodOptions:
        """The audio options, under the names that fine-tuning uses."""
        frame_count = round(self.audio_length_in_s * FRAMES_PER_SECOND) if self.audio_length_in_s else None
        report = self.num_validation_samples, BAND_STATISTICS
        return MethodOptions(self.audio_column, frame_count, False, self.lambda_wcl, *report)


def train_dualmark(config: DualMarkConfig) -> Report | None:
    """Fine-tune a model on watermarked audio, save it, and check that its samples are attributed.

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
        config = DualMarkConfig(pretrained_model_name_or_path="base", train_data_dir="music", output_dir="model")
        report = train_dualmark(config)
        print(report.status, report.overall.attribution_rate)
        ```
    """
    return run_finetuning(config)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `train_dualmark` as a command.

    Args:
        argv: The flags, one for each field of `DualMarkConfig` (default: `sys.argv[1:]`).

    Returns:
        The exit status: 0 on success, 1 if training or a write failed, 2 for invalid input and 130 after Ctrl-C.

    Raises:
        SystemExit: `argv` is invalid, or asks for help.

    Example:
        ```python
        exit_status = main(["--pretrained_model_name_or_path=base", "--train_data_dir=music", "--output_dir=model"])
        ```
    """
    return run_script(train_dualmark, DualMarkConfig, argv)
