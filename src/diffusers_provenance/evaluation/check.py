"""Checks whether any Diffusers pipeline has learned its watermarks, for a user's own training loop."""

import inspect
import tempfile
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline

from ..core import Label, ProvenanceError, format_items
from ..registry import Registry
from .criteria import MIN_SAMPLES_PER_CONCEPT, WatermarkCheck
from .handlers import EVALUATION_HANDLERS
from .sampling import SAMPLE_FPR, Request, Sample, plan_samples, run_pipeline

__all__ = ["WatermarkCheck", "check_watermarks"]

# They would replace the noise, the number of outputs or their format.
_RESERVED_ARGUMENTS = (
    "prompt",
    "prompt_embeds",
    "generator",
    "latents",
    "image",
    "output_type",
    "num_images_per_prompt",
    "num_waveforms_per_prompt",
)


def check_watermarks(
    pipeline: DiffusionPipeline,
    registry: Registry,
    prompts: Mapping[str | Label, Sequence[str]],
    *,
    generic_prompts: Sequence[str] | None = None,
    num_samples: int = 40,
    batch_size: int = 1,
    seed: int = 0,
    **call_kwargs: Any,
) -> WatermarkCheck:
    """Generate samples from pure noise, attribute them, and apply the training report's criteria.

    Each sample passes through a temporary 8-bit image file or 16-bit audio file, and is attributed at a false-positive
    rate of 1e-3. The scheduler and the modules' training mode are unchanged afterwards, so training can continue.

    Args:
        pipeline: Any Diffusers pipeline that generates images or audio from noise. It may have a LoRA.
        registry: The registry that the model was trained with.
        prompts: For each concept, or tuple of concepts, complete prompts whose samples should credit it. For a
            pipeline that takes no prompt, its one concept with an empty list.
        generic_prompts: Prompts that name no concept. Each is sampled once, and should show the model. By default
            a built-in list, if the pipeline takes prompts.
        num_samples: The number of samples of `prompts`. It is raised to 4 for each entry if it is lower.
        batch_size: The number of samples in each call of `pipeline`.
        seed: The seed of the first sample.
        **call_kwargs: Arguments of `pipeline`, such as `num_inference_steps`, `guidance_scale` or `height`.

    Returns:
        The counts, a `status` of `"learned"` or `"not-learned"`, and the `reason` for the latter.

    Raises:
        ProvenanceError: A concept is not in `registry`, an argument is invalid, or a safety checker blocked every
            sample.

    Example:
        ```python
        prompts = {"ana": ["ana, a red fox", "a boat by ana"], "bo": ["bo, a red fox"]}
        check = check_watermarks(pipeline, registry, prompts, num_inference_steps=20)
        print(check.status, check.reason)
        ```
    """
    if reserved := [name for name in _RESERVED_ARGUMENTS if name in call_kwargs]:
        raise ProvenanceError(f"call_kwargs must not contain {format_items(reserved)}: the check controls them")
    if min(num_samples, batch_size) < 1:
        raise ProvenanceError(f"num_samples and batch_size must be at least 1, got {num_samples} and {batch_size}")
    modality, parameters = registry.codebook.modality, inspect.signature(pipeline.__call__).parameters
    handler, takes_prompts = EVALUATION_HANDLERS[modality], "prompt" in parameters
    requests = _build_requests(registry, prompts, num_samples, takes_prompts)
    if generic_prompts is None:
        generic_prompts = handler.generic_prompts if takes_prompts else ()
    if isinstance(generic_prompts, str) or (generic_prompts and not takes_prompts):
        raise ProvenanceError("generic_prompts must be a list of strings, for a pipeline that takes prompts")
    requests += [Request((), prompt) for prompt in generic_prompts]

    def get_inputs(indices: Sequence[int]) -> dict[str, Any]:
        if takes_prompts:
            return call_kwargs | {"prompt": [requests[index].prompt for index in indices]}
        return call_kwargs | ({"batch_size": len(indices)} if "batch_size" in parameters else {})

    def save_output(output: Any, sample: Sample) -> None:
        handler.save_sample(output, sample.path)

    with tempfile.TemporaryDirectory() as directory:
        samples = plan_samples(Path(directory), requests, modality, seed)
        samples = run_pipeline(pipeline, samples, get_inputs, save_output, batch_size, show_progress=False)
        outcomes = [(sample.label, registry.attribute(sample.path, SAMPLE_FPR)) for sample in samples]
    generic_results = [result for label, result in outcomes if not label] if generic_prompts else None
    labels = (request.label for request in requests)
    return WatermarkCheck.from_outcomes([outcome for outcome in outcomes if outcome[0]], labels, generic_results)


def _build_requests(
    registry: Registry, prompts: Mapping[str | Label, Sequence[str]], count: int, takes_prompts: bool
) -> list[Request]:
    if not (isinstance(prompts, Mapping) and prompts and all(prompts)):
        raise ProvenanceError("prompts must map at least one concept to its prompts, as in {'ana': ['a fox by ana']}")
    if not takes_prompts and (len(prompts) > 1 or any(prompts.values())):
        raise ProvenanceError("this pipeline takes no prompt: pass its one concept as prompts={name: []}")
    entries, codebook = [], registry.codebook
    for key, texts in prompts.items():
        if isinstance(texts, str) or (takes_prompts and not texts):
            raise ProvenanceError(f"prompts[{key!r}] must be a non-empty list of strings, got {texts!r}")
        label = tuple(codebook.concepts[codebook.index(name)].name for name in ([key] if isinstance(key, str) else key))
        entries.append((label, cycle(texts)))
    count = max(count, MIN_SAMPLES_PER_CONCEPT * len(entries))
    return [Request(label, next(iterator, None)) for label, iterator in islice(cycle(entries), count)]
