"""Generates samples from pure noise, and saves them as 8-bit images or 16-bit audio."""

import copy
import inspect
import itertools
import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..core import (
    Label,
    ProvenanceError,
    compute_concept_code,
    create_temporary_path,
    format_label,
    replace_atomically,
    track_progress,
)
from ..media.dataset import ConceptDataset
from ..media.files import encode_directory_name
from ..pipelines.base import ProvenancePipeline
from ..pipelines.safety import get_flagged_indices
from ..pipelines.watermark_metadata import fill_template
from ..registry import Registry
from .counts import AttributionCounts, count_by_concept
from .handlers import EVALUATION_HANDLERS

logger = logging.getLogger(__name__)

SAMPLE_FPR = 1e-3  # the false-positive rate at which a model's samples are measured
_MAX_BATCH_PIXEL_COUNT, _MAX_BATCH_SIZE = 1 << 20, 16


class AllSamplesBlocked(ProvenanceError):
    """The pipeline's safety checker blocked every sample, so there is nothing to save or measure."""

    exit_status = 1  # not a usage error, unlike other instances of `ProvenanceError`


@dataclass(frozen=True)
class Request:
    """The conditioning of one sample. `label` has the concepts that it should be attributed to, if they are known."""

    label: Label
    prompt: str | None


@dataclass(frozen=True)
class Sample:
    """A generated file. `spectrogram` is the vocoder's input if it was recorded, and otherwise empty."""

    path: Path
    label: Label
    modality: str
    seed: int
    spectrogram: Tensor = field(default=torch.empty(0), compare=False)

    def load(self) -> Tensor:
        """Read the file in the representation in which it is measured: pixels, or a log-mel spectrogram."""
        return EVALUATION_HANDLERS[self.modality].load_sample(self.path)


def build_requests(
    pipeline: ProvenancePipeline, count: int, concepts: Sequence[str] | None = None, texts: Sequence[str] = ()
) -> list[Request]:
    """Pair concepts with texts. The concepts cycle, and no pair repeats until every pair has occurred.

    Args:
        pipeline: The pipeline that will generate the samples.
        count: The number of requests.
        concepts: By default, all that the pipeline is conditioned on. If empty, each text is the entire prompt.
        texts: Texts for the pipeline's prompt template.

    Raises:
        ProvenanceError: A concept is unknown, or `texts` are passed for a pipeline without a text encoder.
    """
    if texts and not pipeline.is_text_conditioned:
        raise ProvenanceError("this model has no text encoder, so it takes a concept and no prompt")
    all_labels, template = pipeline.conditioning_labels, (pipeline.marks and pipeline.marks.template) or "{text}"
    selected_labels = [all_labels[pipeline.get_label_index(name)] for name in concepts or ()]
    labels, texts = (_order_by_coverage(all_labels) if concepts is None else selected_labels) or [()], texts or [""]
    requests, period = [], math.lcm(len(labels), len(texts))
    for index in range(count):
        # The two cycles would repeat their pairs after each period, so the texts then advance by one more.
        label, text = labels[index % len(labels)], texts[(index + index // period) % len(texts)]
        text = text if "{concept}" in template and not label else fill_template(template, text, label)
        prompt = text if pipeline.is_text_conditioned else format_label(label) or None
        requests.append(Request(label if all_labels else pipeline.default_label, prompt))
    return requests


def build_dataset_requests(pipeline: ProvenancePipeline, count: int, dataset: ConceptDataset) -> list[Request]:
    """Like `build_requests`, with the captions of each label's own training examples.

    Another concept's caption would ask for that concept's content. A label without examples gets captions of any.
    """
    texts = select_captions(dataset, count) if pipeline.is_text_conditioned else []
    requests = build_requests(pipeline, count, texts=texts)
    if not (texts and pipeline.marks and pipeline.conditioning_labels):
        return requests
    generator, template = np.random.default_rng(0), pipeline.marks.template or ""
    examples = {
        frozenset(map(compute_concept_code, label)): cycle(generator.permutation(group).tolist())
        for label, group in zip(dataset.combinations, dataset.groups, strict=True)
    }
    for index, label in enumerate(request.label for request in requests):
        if indices := examples.get(frozenset(map(compute_concept_code, label))):
            requests[index] = Request(label, fill_template(template, dataset.get_caption(next(indices)), label))
    return requests


def build_generic_requests(modality: str, count: int) -> list[Request]:
    """Return `count` requests whose prompts name no concept."""
    return [Request((), prompt) for prompt in islice(cycle(EVALUATION_HANDLERS[modality].generic_prompts), count)]


def select_captions(dataset: ConceptDataset, count: int) -> list[str]:
    """Return up to `count` captions of `dataset`, in a fixed random order that is independent of the concepts."""
    indices = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:count]
    return [dataset.get_caption(index) for index in indices.tolist()] if dataset.captions else []


def _order_by_coverage(labels: list[Label]) -> list[Label]:
    """Labels that add a concept come first, so that few samples cover every concept, however many labels there are."""
    first_labels = {name: label for label in reversed(labels) for name in label}
    return sorted(labels, key=lambda label: all(first_labels[name] != label for name in label))


def generate_samples(
    pipeline: ProvenancePipeline,
    directory: Path,
    requests: Sequence[Request],
    *,
    steps: int,
    guidance_scale: float | None = None,
    seconds: float | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    images: Sequence[Path | Tensor] = (),
    finalize_file: Callable[[Path, Sample], None] | None = None,
    sampler: DiffusionPipeline | None = None,
    show_progress: bool = False,
) -> list[Sample]:
    """Generate a sample for each request, and save it as `directory/<concept>/<seed>.png` or `.wav`.

    Args:
        pipeline: The model.
        directory: The output directory. No file in it is replaced.
        requests: The conditioning of each sample.
        steps: The number of denoising steps.
        guidance_scale: For a text-conditioned or class-conditional model; by default the pipeline's.
        seconds: The length of an audio sample; by default the pipeline's.
        seed: Sample `i` starts from the noise of `seed + i`, whatever the model and the batch size.
        batch_size: By default, as many samples as have a million pixels or values in all, up to 16.
        images: For an image-conditioned model, one input for each request.
        finalize_file: Adds metadata to a sample's temporary file, before that gets the sample's path.
        sampler: A pipeline to call instead of `pipeline`.
        show_progress: Show the progress bar even if standard error is not a terminal.

    Returns:
        The saved samples. Those that the safety checker blocks are omitted, and a warning gives their number.

    Raises:
        AllSamplesBlocked: The safety checker blocked every sample.
        ProvenanceError: An output file exists, or the model does not take `guidance_scale` or `seconds`.
    """
    handler, sampler = EVALUATION_HANDLERS[pipeline.modality], sampler or pipeline
    call_kwargs: dict[str, Any] = {"num_inference_steps": steps}
    if guidance_scale is not None and not supports_guidance(pipeline):
        raise ProvenanceError("this model has no text encoder or guided class labels, so it takes no guidance scale")
    call_kwargs |= {} if seconds is None else pipeline.get_duration_kwargs(seconds)
    batch_size = batch_size or min(max(_MAX_BATCH_PIXEL_COUNT // math.prod(pipeline.sample_shape), 1), _MAX_BATCH_SIZE)

    def get_inputs(indices: Sequence[int]) -> dict[str, Any]:
        prompts = [prompt for index in indices if (prompt := requests[index].prompt) is not None]
        inputs = pipeline.get_prompt_kwargs(prompts) if len(prompts) == len(indices) else {"batch_size": len(indices)}
        inputs = {"image": [images[index] for index in indices]} if images else inputs
        inputs |= pipeline.get_guidance_kwargs(guidance_scale, len(indices))
        return inputs | pipeline.get_concept_kwargs(requests[indices[0]].label) | call_kwargs

    def save_output(output: Any, sample: Sample) -> None:
        with create_temporary_path(sample.path, handler.suffix) as path:
            handler.save_sample(output, path)
            if finalize_file:
                finalize_file(path, sample)
            replace_atomically(path, sample.path)

    samples = plan_samples(directory, requests, pipeline.modality, seed)
    return run_pipeline(sampler, samples, get_inputs, save_output, batch_size, show_progress)


def supports_guidance(pipeline: ProvenancePipeline) -> bool:
    """Return whether a call of `pipeline` takes a guidance scale."""
    has_parameter = "guidance_scale" in inspect.signature(pipeline.__call__).parameters
    return pipeline.is_text_conditioned or (has_parameter and bool(pipeline.conditioning_labels))


def plan_samples(directory: Path, requests: Sequence[Request], modality: str, seed: int) -> list[Sample]:
    """Assign a path and a seed to each request. Raises `ProvenanceError` if a path exists."""
    samples, suffix = [], EVALUATION_HANDLERS[modality].suffix
    for sample_seed, request in enumerate(requests, start=seed):
        path = directory / encode_directory_name(format_label(request.label)) / f"{sample_seed:05d}{suffix}"
        if path.exists():
            raise ProvenanceError(f"{path} already exists: choose another directory or another seed")
        samples.append(Sample(path, request.label, modality, sample_seed))
    return samples


def run_pipeline(
    pipeline: DiffusionPipeline,
    samples: Sequence[Sample],
    get_inputs: Callable[[Sequence[int]], dict[str, Any]],
    save_output: Callable[[Any, Sample], None],
    batch_size: int,
    show_progress: bool,
) -> list[Sample]:
    """Generate `samples` from their seeds with any Diffusers pipeline, and return those that were not blocked.

    Args:
        pipeline: The model. Its state is the same afterwards, so it may be in the middle of training.
        samples: The result of `plan_samples`.
        get_inputs: Maps the indices of a batch of `samples` to the arguments of the call, except `generator`.
        save_output: Writes one output of `pipeline`, an image or an `AudioStream`, to its sample's path.
        batch_size: The number of samples in a call.
        show_progress: Show the progress bar even if standard error is not a terminal.

    Raises:
        AllSamplesBlocked: The safety checker blocked every sample.
    """
    saved_samples, is_hidden = [], False if show_progress else None
    progress = tqdm(None, "Sampling", len(samples), leave=show_progress, disable=is_hidden, unit="sample", miniters=0)
    with _use_inference_state(pipeline), progress, _show_denoiser_calls(pipeline, progress):
        for indices in batched(range(len(samples)), batch_size, strict=False):
            generators = [torch.Generator().manual_seed(samples[index].seed) for index in indices]
            outputs = pipeline(generator=generators, **get_inputs(indices))
            for batch_index, output in enumerate(outputs[0]):
                if batch_index not in get_flagged_indices(outputs):
                    saved_samples.append(sample := samples[indices[batch_index]])
                    save_output(EVALUATION_HANDLERS[sample.modality].convert_output(output, pipeline), sample)
            progress.update(len(indices))
    if blocked_count := len(samples) - len(saved_samples):
        message = f"safety checker blocked {blocked_count:,} of {len(samples):,} samples"
        if not saved_samples:
            raise AllSamplesBlocked(f"the {message}: use other prompts or seeds")
        logger.warning(f"The {message}. They are neither saved nor counted.")
    return saved_samples


def _show_denoiser_calls(pipeline: DiffusionPipeline, progress: tqdm) -> AbstractContextManager[object]:
    """Count the denoiser's calls beside `progress`, since one batch can take minutes on a CPU."""
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    call_counter = itertools.count(1)

    def update_progress(*_: object) -> None:
        progress.set_postfix_str(f"step {next(call_counter)}", refresh=False)
        progress.update(0)

    return denoiser.register_forward_hook(update_progress) if isinstance(denoiser, nn.Module) else nullcontext()


@contextmanager
def _use_inference_state(pipeline: DiffusionPipeline) -> Iterator[None]:
    """Disable dropout and the pipeline's progress bar, and sample with a copy of the scheduler.

    `set_timesteps` replaces the `sigmas` and `timesteps` that a training loop reads from the same scheduler.
    """
    models = [component for component in vars(pipeline).values() if isinstance(component, nn.Module)]
    training_modules = [module for model in models for module in model.modules() if module.training]
    scheduler, progress_config = pipeline.scheduler, getattr(pipeline, "_progress_bar_config", {})
    try:
        pipeline.scheduler = copy.deepcopy(scheduler)
        pipeline.set_progress_bar_config(disable=True)
        for module in training_modules:
            module.training = False
        with warnings.catch_warnings():
            # Stable Audio's scheduler always queries its Brownian motion just outside of that motion's interval.
            warnings.filterwarnings("ignore", "Should have t", module="torchsde")
            yield
    finally:
        pipeline.scheduler = scheduler
        pipeline.set_progress_bar_config(**progress_config)
        for module in training_modules:
            module.training = True


def group_by_concept(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Return the samples of each concept. A sample with several concepts is in each of their groups."""
    groups = defaultdict(list)
    for sample in samples:
        for name in sample.label:
            groups[name].append(sample)
    return dict(groups)


def count_attributions(
    registry: Registry, samples: Sequence[Sample], fpr: float
) -> tuple[AttributionCounts, dict[str, AttributionCounts]]:
    """Attribute the files of `samples`, and return the overall counts and those of each concept."""
    outcomes = [(x.label, registry.attribute(x.path, fpr)) for x in track_progress(samples, "Attributing")]
    return AttributionCounts.from_outcomes(outcomes), count_by_concept(outcomes)
