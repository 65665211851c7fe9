"""A fine-tuning run: prepare, train, save and report."""

import logging
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from accelerate import Accelerator

from ...core import MarksNotLearned
from ...core.cpu_contention import limit_spin_waiting
from ...evaluation.sampling import AllSamplesBlocked
from ...models.backbones import UNet2DBackbone
from ...pipelines.watermark_metadata import WatermarkMetadata
from ..checkpoints import load_resumed_recipe
from ..distributed import broadcast_json, propagate_errors
from ..outputs import translate_write_errors
from ..publishing import publish_result
from ..tensor_cache import clear_cache
from ..trainer import TrainingTask, create_accelerator, train_model
from .config import FinetuningConfig
from .label_initialization import initialize_labels
from .loss import FinetuningLoss
from .model import get_adapter_base, release_text_encoders, restore_text_encoders, save_pipeline, use_sampling_precision
from .preparation import prepare_run
from .report import Report, StopReason, TrainingSummary, write_report
from .validation import ModelValidator, Validation

logger = logging.getLogger(__name__)

_CLASS_GUIDANCE_SCALE = 5.0
_LABEL_INITIALIZATION_KEY = "label initialization"  # in a checkpoint's recipe


@publish_result
@limit_spin_waiting()
def run_finetuning(config: FinetuningConfig) -> Report | None:
    """Fine-tune a model on watermarked data, save it, and check that its samples are attributed.

    `train_promark` and `train_dualmark` document the result and the errors.
    """
    accelerator, directory = create_accelerator(config), Path(config.output_dir)
    task, loss, distortion, lora_to_merge = prepare_run(config, accelerator)
    task, pipeline = _prepare_class_labels(config, task, loss, accelerator), loss.backbone.pipeline
    _set_metadata(config, loss)
    with tempfile.TemporaryDirectory() as sample_directory:
        validator = _RunValidator(config, loss, accelerator, _create_validator(config, loss, Path(sample_directory)))
        start_time = time.monotonic()
        step_count = train_model(config, task, accelerator, None if config.unmarked else validator.score_stage)
        minutes = (time.monotonic() - start_time - validator.elapsed_seconds) / 60
        if not config.latent_cache_dir:
            clear_cache(config.latents_dir)
        if not accelerator.is_main_process:
            return None

        if lora_to_merge:
            lora_to_merge.merge_and_unload(safe_merge=True)
        with translate_write_errors(directory):
            save_pipeline(pipeline, directory, config)
        with translate_write_errors(f"the report of the saved model in {directory}"):
            validation, stop_reason = validator.validate_final_model(step_count)
            loss_summary = loss.objective.config, loss.probe_weight, config.defaults.loss_weight_flag
            summary = TrainingSummary(loss.stream.dataset, step_count, minutes, *loss_summary, distortion, stop_reason)
            report = write_report(pipeline, validation, summary, directory / "report")
            pipeline.card_metadata.with_metrics(report.get_summary_metrics()).save(directory)
            # This status states only whether samples carry their watermarks.
            status = "learned" if report.status == "content-mismatch" else report.status
            pipeline.marks.model_copy(update={"status": status}).save(directory)
    if report.status == "not-learned":
        raise MarksNotLearned(f"The watermarks were not learned: {report.reason}\nThe model is in {directory}.")
    if report.status == "content-mismatch":
        finding = "The watermarks were learned, but the credited concepts do not match the content"
        raise MarksNotLearned(f"{finding}: {report.reason}\nThe model is in {directory}.")
    outcome = "This is a control without watermarks" if config.unmarked else "The watermarks were learned"
    logger.info(f"{outcome}. The model is in {directory}.")
    return report


def _prepare_class_labels(
    config: FinetuningConfig, task: TrainingTask, loss: FinetuningLoss, accelerator: Accelerator
) -> TrainingTask:
    """Set a class-conditional model's default guidance, and initialise its new labels if it is guided."""
    if not (isinstance(backbone := loss.backbone, UNet2DBackbone) and backbone.label_count):
        return task
    scales = config.guidance_scale, backbone.pipeline.config.default_guidance_scale, _CLASS_GUIDANCE_SCALE
    scale = next(scale for scale in scales if scale is not None)
    backbone.pipeline.register_to_config(default_guidance_scale=scale)
    with propagate_errors(accelerator):
        recipe = load_resumed_recipe(config) if accelerator.is_main_process else None
    # A checkpoint omits frozen weights, so a resumed run must initialise those exactly if the first one did.
    is_initialized = scale > 1 if recipe is None else recipe.get(_LABEL_INITIALIZATION_KEY, False)
    is_restored = recipe is not None and not (config.use_lora or config.freeze_trunk)
    is_initialized, is_restored = broadcast_json(accelerator, [is_initialized, is_restored])
    if is_initialized and backbone.new_unit_count and not is_restored:
        labels = loss.conditioning.label_indices
        initialize_labels(backbone, loss.stream.dataset, labels, config.train_batch_size, accelerator)
    return replace(task, identity=task.identity | {_LABEL_INITIALIZATION_KEY: is_initialized})


def _set_metadata(config: FinetuningConfig, loss: FinetuningLoss) -> None:
    """Replace the base model's metadata by that of the model in training."""
    pipeline = loss.backbone.pipeline
    pipeline.codebook = loss.objective.registry.codebook
    pipeline.card_metadata = pipeline.card_metadata.derive_for_fine_tune()
    pipeline.marks = WatermarkMetadata(
        format_version=1,
        labels=tuple(loss.conditioning.labels),
        status="absent" if config.unmarked else "unchecked",
        template=loss.conditioning.template,
        base=get_adapter_base(config, loss.backbone),
    )


def _create_validator(config: FinetuningConfig, loss: FinetuningLoss, directory: Path) -> ModelValidator:
    backbone, options = loss.backbone, config.method_options
    return ModelValidator(
        pipeline=backbone.pipeline,
        registry=loss.objective.registry,
        dataset=loss.stream.dataset,
        sample_shape=(backbone.channels, *backbone.size),
        directory=directory,
        sample_count=options.sample_count,
        feature_model=options.quality_model,
        sampling_options={"steps": config.num_inference_steps, "guidance_scale": config.guidance_scale},
    )


@dataclass
class _RunValidator:
    """Validates after each stage of training. The validation that ends a run also serves as its report."""

    config: FinetuningConfig
    loss: FinetuningLoss
    accelerator: Accelerator
    validator: ModelValidator
    latest: Validation | None = None
    elapsed_seconds: float = 0.0

    def score_stage(self, step_count: int) -> float | None:
        """Return the model's score, or `None` if it meets every criterion or cannot be checked."""
        start_time = time.monotonic()
        try:
            self.latest = validation = self._validate_model(step_count)
        except AllSamplesBlocked:  # raised again after the model is saved
            return None
        finally:
            self.elapsed_seconds += time.monotonic() - start_time
        if self.loss.prompts:
            release_text_encoders(self.loss.backbone.pipeline)
        kappa = f", at a kappa of {validation.agreement.kappa:.2f} with the content" if validation.agreement else ""
        logger.info(
            f"After {step_count:,} steps, {validation.check.overall.attribution_rate:.0%} are attributed{kappa}."
        )
        return None if validation.has_passed else validation.score

    def validate_final_model(self, step_count: int) -> tuple[Validation, StopReason]:
        """Return the validation of the last step, and why training ended there."""
        if self.latest and self.latest.step_count == step_count:
            return self.latest, "passed" if self.latest.has_passed else "no-improvement"
        config = self.config
        try:
            validation = self._validate_model(step_count)
        except AllSamplesBlocked as error:
            message = f"The watermarks were not checked: {error}\nThe model is in {config.output_dir}."
            raise MarksNotLearned(message) from None
        if config.max_train_steps or config.num_train_epochs or config.unmarked:
            return validation, "configured"
        return validation, "passed" if validation.has_passed else "limit"

    def _validate_model(self, step_count: int) -> Validation:
        pipeline = self.loss.backbone.pipeline
        restore_text_encoders(pipeline, self.config, self.accelerator.mixed_precision)
        with use_sampling_precision(pipeline.denoiser, self.accelerator):
            return self.validator.validate_model(step_count)
