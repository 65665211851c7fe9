"""The sampling loop of the families that Diffusers has no pipeline for, or only a deprecated one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..core import ProvenanceError
from .base import ProvenancePipeline

type Generators = torch.Generator | list[torch.Generator] | None
type Prompts = str | Sequence[str] | None
type ClassLabels = int | Sequence[int] | Tensor | None
type StepCallback = Callable[[Any, int, Tensor, dict[str, Tensor]], dict[str, Tensor]]


def denoise(
    pipeline: ProvenancePipeline,
    predict: Callable[..., Tensor],
    noise: Tensor,
    step_count: int,
    callback: StepCallback | None = None,
    tensor_inputs: Sequence[str] = ("latents",),
    conditioning: Mapping[str, Tensor | None] | None = None,
    **step_options: Any,
) -> Tensor:
    """Run the pipeline's scheduler from `noise`, and return the final latents.

    Args:
        pipeline: Provides the scheduler and the progress bar, and is the callback's first argument.
        predict: Maps the scaled latents, the timestep and `**conditioning` to the denoiser's output.
        noise: Standard normal noise.
        step_count: The number of inference steps.
        callback: Diffusers' `callback_on_step_end`. It may return new values of `latents` and `conditioning`.
        tensor_inputs: The tensors that `callback` receives: `latents`, `noise_pred` or keys of `conditioning`.
        conditioning: Keyword arguments of `predict`.
        **step_options: Arguments of the scheduler's `step`. Those that it does not accept are omitted.
    """
    if step_count < 1:
        raise ProvenanceError(f"num_inference_steps must be at least 1, got {step_count}")
    scheduler, conditioning = pipeline.scheduler, conditioning or {}
    tensor_inputs = getattr(callback, "tensor_inputs", tensor_inputs)  # Diffusers' `PipelineCallback` declares them
    if not set(tensor_inputs) <= set(names := ["latents", "noise_pred", *conditioning]):
        raise ProvenanceError(f"callback_on_step_end_tensor_inputs must be among {names}, got {tensor_inputs}")
    scheduler.set_timesteps(step_count, device=noise.device)
    parameters = inspect.signature(scheduler.step).parameters
    step_options = {name: value for name, value in step_options.items() if name in parameters}
    latents = noise * scheduler.init_noise_sigma
    for index, timestep in enumerate(pipeline.progress_bar(scheduler.timesteps)):
        model_output = predict(scheduler.scale_model_input(latents, timestep), timestep, **conditioning)
        latents = scheduler.step(model_output, timestep, latents, **step_options).prev_sample
        if callback:
            tensors: dict[str, Any] = {"latents": latents, "noise_pred": model_output, **conditioning}
            tensors |= callback(pipeline, index, timestep, {name: tensors[name] for name in tensor_inputs})
            latents, conditioning = tensors["latents"], {name: tensors[name] for name in conditioning}
    return latents


def prepare_class_labels(
    pipeline: ProvenancePipeline, prompt: Prompts, class_labels: ClassLabels, count: int, generator: Generators = None
) -> Tensor | None:
    """Return the class label of each sample, or `None` for an unconditional model.

    Each name in `prompt`, or index in `class_labels`, is repeated `count` times. With neither argument, there
    are `count` random labels.
    """
    class_count, device = pipeline.denoiser.config.num_class_embeds or 0, pipeline._execution_device
    if prompt is not None:
        if class_labels is not None:
            raise ProvenanceError("pass prompt or class_labels, not both")
        class_labels = [pipeline.get_label_index(name) for name in ([prompt] if isinstance(prompt, str) else prompt)]
    if class_labels is None:
        # The argmax of normal noise, because `randn_tensor` supports every form of `generator`.
        return randn_tensor((count, class_count), generator, device).argmax(dim=1) if class_count else None
    labels = torch.as_tensor(class_labels).reshape(-1)
    if labels.is_floating_point() or not ((labels >= 0) & (labels < class_count)).all():
        raise ProvenanceError(f"this model has {class_count} class labels, got {labels.tolist()}")
    return labels.repeat_interleave(count).to(device)


def check_finite(samples: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `samples`, or raise `ProvenanceError` if the denoiser overflowed in `dtype`."""
    if not samples.isfinite().all():
        raise ProvenanceError(f"the model generated NaN or infinite values in {dtype}")
    return samples
