"""`provenance generate`."""

import logging
import re
from argparse import Namespace
from functools import partial
from pathlib import Path

from ..core import Codebook, ProvenanceError, format_label, get_concept_names
from ..credentials import Signer
from ..evaluation.sampling import Request, Sample, build_requests, generate_samples
from ..media.xmp import insert_generated_xmp
from ..pipelines.base import DEFAULT_STEPS, ProvenancePipeline
from ..pipelines.mirror import MirrorDiffusionPipeline
from ..registry import Registry
from .arguments import load_current_codebook, load_model, load_signer
from .generate_table import generate_table
lazy from ..outputs import OutputLog

logger = logging.getLogger(__name__)


def _select_concepts(arguments: Namespace, pipeline: ProvenancePipeline, codebook: Codebook | None) -> list[str] | None:
    """Return `--concept`, or else the labels without a revoked concept, or `None` if those are all labels."""
    if arguments.concept or not codebook:
        return arguments.concept
    labels = pipeline.conditioning_labels
    active_labels = [label for label in labels if not any(x in codebook and codebook.is_revoked(x) for x in label)]
    # If all are revoked, `_check_not_revoked` reports them.
    return list(map(format_label, active_labels)) if 0 < len(active_labels) < len(labels) else None


def _check_not_revoked(pipeline: ProvenancePipeline, requests: list[Request], codebook: Codebook) -> None:
    """Refuse a revoked concept that a request selects, or that the model's conditioning cannot exclude."""
    names = [name for request in requests for name in request.label]
    trained_names = get_concept_names(pipeline.marks.labels) if pipeline.marks else []
    prompts = "\n".join({request.prompt or "" for request in requests}).casefold()
    for name in filter(codebook.is_revoked, filter(codebook.__contains__, trained_names)):
        if not pipeline.conditioning_labels or re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", prompts):
            names.append(name)
    codebook.check_not_revoked(filter(codebook.__contains__, names))


def _build_mirror_requests(
    arguments: Namespace, pipeline: MirrorDiffusionPipeline, count: int, concepts: list[str] | None
) -> list[Request]:
    if pipeline.constraint is None and pipeline.registry is None:
        raise ProvenanceError(f"{arguments.model} derives its watermark from secret tokens: pass --registry")
    if pipeline.labels or pipeline.constraint is not None:
        return build_requests(pipeline, count, concepts, arguments.prompt)
    return [Request(tuple(arguments.concept or pipeline.default_label), None)] * count


def _build_finetuned_requests(
    arguments: Namespace, pipeline: ProvenancePipeline, count: int, concepts: list[str] | None
) -> list[Request]:
    if (status := pipeline.marks.status if pipeline.marks else "absent") != "learned":
        raise ProvenanceError(f"{arguments.model} would generate unmarked samples: its watermark is {status}")
    names = [name.casefold() for name in get_concept_names(pipeline.conditioning_labels)]
    for prompt in arguments.prompt:
        if len(names) > 1 and not arguments.concept and not any(name in prompt.casefold() for name in names):
            logger.warning(f"{prompt!r} names no concept, so its samples may not be attributed: see --concept")
    # A prompt may name a concept itself, so none is inserted without --concept.
    is_prompt_only = arguments.prompt and not arguments.concept
    return build_requests(pipeline, count, () if is_prompt_only else concepts, arguments.prompt)


def _finalize_file(
    codebook: Codebook | None, output_log: OutputLog | None, signer: Signer | None, file: Path, sample: Sample
) -> None:
    """Record `file`, declare it AI-generated, and sign it."""
    record = output_log.record_output(file, codebook, sample.label) if output_log and codebook else None
    insert_generated_xmp(file, record.id if record else None)
    if signer:
        signer.sign(file, file, codebook, sample.label)


def run_command(arguments: Namespace) -> int:
    """Sample from a model, and save images, audio files or a table."""
    signer = load_signer(arguments)
    registry = Registry.from_pretrained(arguments.registry) if arguments.registry else None
    pipeline = load_model(arguments.model, arguments.dtype, registry)
    is_mdm_dual = registry and getattr(pipeline, "registry", None)
    if registry and not (is_mdm_dual or pipeline.codebook):
        raise ProvenanceError(f"{arguments.model} has no watermark, so it takes no --registry")
    codebook = load_current_codebook(arguments.model, pipeline.codebook, registry)
    codebook = registry.codebook if registry and is_mdm_dual else codebook  # it can mark concepts that were added later
    if arguments.image and not getattr(pipeline, "is_image_conditioned", False):
        raise ProvenanceError("--image is only for an image restoration model")
    if arguments.conditions and not getattr(pipeline, "is_tabular", False):
        raise ProvenanceError("--conditions is only for a tabular model")
    count = len(arguments.image) or arguments.num_images or 16
    concepts = _select_concepts(arguments, pipeline, codebook)
    if not isinstance(pipeline, MirrorDiffusionPipeline):
        requests = _build_finetuned_requests(arguments, pipeline, count, concepts)
    elif pipeline.is_tabular:
        return generate_table(arguments, pipeline)
    else:
        requests = _build_mirror_requests(arguments, pipeline, count, concepts)
    if codebook:
        _check_not_revoked(pipeline, requests, codebook)
    elif arguments.output_log:
        raise ProvenanceError(f"{arguments.model} has no watermark, so --output-log could not identify its samples")
    output_log = OutputLog(arguments.output_log) if arguments.output_log else None
    options = {name: getattr(arguments, name) for name in ("guidance_scale", "seconds", "seed")}
    options |= {"steps": arguments.steps or DEFAULT_STEPS, "batch_size": 1 if arguments.image else arguments.batch_size}
    options |= {"images": arguments.image, "finalize_file": partial(_finalize_file, codebook, output_log, signer)}
    samples = generate_samples(pipeline, arguments.output, requests, **options)
    print(f"Wrote {len(samples):,} samples into {arguments.output}")
    return int(len(samples) < count)
