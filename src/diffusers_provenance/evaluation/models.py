"""The evaluation protocol for a model: attribution and quality of samples from pure noise, against controls."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor

from ..core import ProvenanceError, format_items, format_label, track_progress
from ..media.dataset import ConceptDataset
from ..media.image.reading import DecodedImage
from ..pipelines.base import ProvenancePipeline
from ..pipelines.mel_models import MelPipeline
from ..registry import Registry
from .agreement import Agreement, measure_agreement
from .classifier import ContentClassifier, extract_reference_features
from .counts import AttributionCounts, count_by_concept
from .dual_attribution import BenchmarkScores, run_dual_benchmark
from .files import WRONG_KEY_CONTROL
from .handlers import EVALUATION_HANDLERS
from .quality import MIN_KID_SAMPLE_COUNT, FeatureFunction, compute_kid, compute_standard_error
from .sampling import (
    Sample,
    build_dataset_requests,
    build_requests,
    count_attributions,
    generate_samples,
    supports_guidance,
)

logger = logging.getLogger(__name__)

MODEL, UNMARKED_CONTROL, BASE_CONTROL, ABLATION_CONTROL = "model", "unmarked", "base", "without WCL"
_REFERENCE_COUNT = 1000
_SCHEDULE_SETTINGS = ("prediction_type", "num_train_timesteps", "beta_schedule", "beta_start", "beta_end")


@dataclass
class ModelReport:
    """The result of `evaluate_model`. A source is the model or one of its controls.

    Attributes:
        fpr: The false-positive rate for each sample.
        steps: The number of denoising steps.
        guidance_scale: The guidance scale, unless it was the pipeline's default.
        seeds: The seeds that every source was sampled with.
        samples: The loaded samples of each source, by seed. Blocked samples are absent.
        statistics: The summary statistics of each source's samples.
        counts: The outcomes of each source, and of the model with a wrong key.
        concept_counts: The model's outcomes for each concept.
        benchmark: For audio, the Dual Attribution Benchmark's scores for each condition.
        kid: The `value` and standard `error` of each source's KID, and of the difference to the unmarked control.
        reference_count: The number of reference samples of the KID.
        agreement: Whether the concepts that the model's samples credit match their content.
        paper_protocol: The outcomes of ProMark's protocol.
    """

    fpr: float
    steps: int
    guidance_scale: float | None
    seeds: range
    samples: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    statistics: dict[str, dict[str, float]] = field(default_factory=dict)
    counts: dict[str, AttributionCounts] = field(default_factory=dict)
    concept_counts: dict[str, AttributionCounts] = field(default_factory=dict)
    benchmark: dict[str, BenchmarkScores] | None = None
    kid: dict[str, dict[str, float]] | None = None
    reference_count: int = 0
    agreement: Agreement | None = None
    paper_protocol: AttributionCounts | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of report.json."""
        paper_protocol = self.paper_protocol and self.paper_protocol.to_dict()
        agreement = self.agreement and self.agreement.to_dict()
        optional = {
            "benchmark": self.benchmark,
            "kid": self.kid,
            "agreement": agreement,
            "paper_protocol": paper_protocol,
        }
        return {
            "format_version": 1,
            "fpr": self.fpr,
            "steps": self.steps,
            "guidance_scale": self.guidance_scale,
            "blocked": {source: len(self.seeds) - len(samples) for source, samples in self.samples.items()},
            "results": {source: counts.to_dict() for source, counts in self.counts.items()},
            "concepts": {name: counts.to_dict() for name, counts in self.concept_counts.items()},
            "appearance": self.statistics,
        } | {key: value for key, value in optional.items() if value is not None}


def evaluate_model(
    registry: Registry,
    pipelines: Mapping[str, ProvenancePipeline],
    directory: Path,
    *,
    count: int,
    steps: int,
    seed: int,
    fpr: float,
    prompts: Sequence[str] = (),
    guidance_scale: float | None = None,
    seconds: float | None = None,
    dataset: ConceptDataset | None = None,
    extract_features: FeatureFunction | None = None,
    paper_protocol: bool = False,
) -> ModelReport:
    """Sample a model and its controls from the same noise, and measure attribution and quality.

    Args:
        registry: The registry that the model was trained with.
        pipelines: `MODEL`, and any of `UNMARKED_CONTROL`, `BASE_CONTROL` and `ABLATION_CONTROL`.
        directory: Receives a subdirectory of samples for each pipeline.
        count: The number of samples from each pipeline.
        steps: The number of denoising steps.
        seed: The seed of the first sample.
        fpr: The false-positive rate for each sample.
        prompts: For a text-conditioned model; by default, captions of `dataset`.
        guidance_scale: For a text-conditioned or class-conditional model; by default the pipeline's.
        seconds: The length of an audio sample; by default the model's, for its controls too.
        dataset: Training data without a watermark.
        extract_features: Computes the features of the KID to `dataset`, and of the classifier that is fitted on it.
        paper_protocol: Whether to run ProMark's protocol on `dataset` too.

    Raises:
        AllSamplesBlocked: The safety checker blocked every sample of a pipeline.
        ProvenanceError: A pipeline does not fit the registry or the options.
    """
    model, handler = pipelines[MODEL], EVALUATION_HANDLERS[registry.codebook.modality]
    if any(pipeline.modality != registry.codebook.modality for pipeline in pipelines.values()):
        raise ProvenanceError(f"the registry is for {registry.codebook.modality}, and a model is not")
    if any(getattr(pipeline, "is_tabular", False) for pipeline in pipelines.values()):
        raise ProvenanceError("a tabular model has no watermark; its training report has its distance to the data")
    registry.codebook.check_same_key(model.codebook)
    if paper_protocol and (getattr(model, "vae", ...) is not None or dataset is None):
        raise ProvenanceError("the paper's protocol needs data and a pixel-space model")
    if paper_protocol and dataset:
        registry.codebook.check_not_revoked(dataset.concepts)  # also raises for an unknown concept, before sampling
    if dataset and not prompts:
        model_requests = build_dataset_requests(model, count, dataset)
    else:
        model_requests = build_requests(model, count, texts=prompts)
    seconds = getattr(model, "default_duration", None) if seconds is None else seconds
    generate = partial(generate_samples, steps=steps, guidance_scale=guidance_scale, seconds=seconds, seed=seed)
    report, samples = ModelReport(fpr, steps, guidance_scale, range(seed, seed + count)), {}
    for source, pipeline in pipelines.items():
        config, model_config = pipeline.scheduler.config, model.scheduler.config
        if source == BASE_CONTROL and all(config.get(key) == model_config.get(key) for key in _SCHEDULE_SETTINGS):
            pipeline.scheduler = model.scheduler
        requests = model_requests if model.is_text_conditioned else build_requests(pipeline, count)
        scale = guidance_scale if source == MODEL or supports_guidance(pipeline) else None
        run = partial(generate, pipeline, directory / source, requests, guidance_scale=scale)
        samples[source] = _record_spectrograms(pipeline, run) if isinstance(pipeline, MelPipeline) else run()
        report.samples[source] = {sample.seed: sample.load() for sample in samples[source]}
        report.statistics[source] = handler.compute_statistics(list(report.samples[source].values()))
    results = [registry.attribute(sample.path, fpr) for sample in samples[MODEL]]
    outcomes = [(sample.label, result) for sample, result in zip(samples[MODEL], results, strict=True)]
    report.counts[MODEL], report.concept_counts = AttributionCounts.from_outcomes(outcomes), count_by_concept(outcomes)
    report.counts |= {f"control: {s}": count_attributions(registry, samples[s], fpr)[0] for s in samples if s != MODEL}
    report.counts[WRONG_KEY_CONTROL], _ = count_attributions(registry.with_random_key(), samples[MODEL], fpr)
    if handler.has_dual_benchmark:
        # The paper's pruning attack removes plug-in watermarks: it runs the weights in a stock Diffusers pipeline.
        stock_pipeline = getattr(diffusers, str(model.stock_class))(**model.components)
        variants = {"pruning": generate(model, directory / "pruned", model_requests, sampler=stock_pipeline)}
        variants |= {source: samples[source] for source in samples if source == ABLATION_CONTROL}
        negatives = samples.get(UNMARKED_CONTROL) or samples.get(BASE_CONTROL)
        report.benchmark = run_dual_benchmark(registry, samples[MODEL], negatives, variants, fpr)
    if dataset and extract_features:
        shape = samples[MODEL][0].load().shape
        reference, labels = extract_reference_features(dataset, extract_features, shape, _REFERENCE_COUNT)
        features = {s: dict(zip(x, extract_features([*x.values()]), strict=True)) for s, x in report.samples.items()}
        report.kid = _compute_kids(features, reference[:_REFERENCE_COUNT])
        report.reference_count = min(len(reference), _REFERENCE_COUNT)
        try:
            classifier = ContentClassifier(reference, labels)
            report.agreement = measure_agreement(classifier, torch.stack([*features[MODEL].values()]), results)
        except ProvenanceError as error:
            logger.info(f"The agreement with the content was not measured: {error}")
    if dataset and paper_protocol:
        report.paper_protocol = _run_paper_protocol(registry, model, dataset, count, steps, fpr)
    return report


def _record_spectrograms(pipeline: ProvenancePipeline, generate: Callable[[], list[Sample]]) -> list[Sample]:
    """Call `generate`, and attach to each sample the spectrogram that `pipeline`'s autoencoder decoded for it."""
    mels: list[Tensor] = []
    with pipeline.vae.decoder.register_forward_hook(lambda _, __, output: mels.extend(output[:, 0].float().cpu())):
        return [replace(sample, spectrogram=mel) for sample, mel in zip(generate(), mels, strict=True)]


def _compute_kids(features: dict[str, dict[int, Tensor]], reference_features: Tensor) -> dict[str, dict[str, float]]:
    """`features` are by source and seed. The difference to the unmarked control uses the seeds that both have."""

    def compute_source_kid(source: str, seeds: Collection[int]) -> tuple[float, Tensor]:
        return compute_kid(torch.stack([features[source][seed] for seed in seeds]), reference_features)

    kids = {s: compute_source_kid(s, seeds) for s, seeds in features.items() if len(seeds) >= MIN_KID_SAMPLE_COUNT}
    if omitted := [source for source in features if source not in kids]:
        logger.warning(f"KID was not measured for {format_items(omitted)}: it needs {MIN_KID_SAMPLE_COUNT} samples")
    shared_seeds = sorted(features[MODEL].keys() & features.get(UNMARKED_CONTROL, {}).keys())
    if len(shared_seeds) >= MIN_KID_SAMPLE_COUNT:
        model, control = compute_source_kid(MODEL, shared_seeds), compute_source_kid(UNMARKED_CONTROL, shared_seeds)
        kids[f"{MODEL} - {UNMARKED_CONTROL}"] = model[0] - control[0], model[1] - control[1]
    return {source: {"value": kid, "error": compute_standard_error(values)} for source, (kid, values) in kids.items()}


@torch.no_grad()
def _run_paper_protocol(
    registry: Registry, pipeline: ProvenancePipeline, dataset: ConceptDataset, count: int, steps: int, fpr: float
) -> AttributionCounts:
    """ProMark's protocol: watermark a real image, add noise up to a random timestep, denoise it, and attribute it."""
    scheduler, denoiser = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config), pipeline.denoiser
    scheduler.set_timesteps(steps)
    counts, generator, size = AttributionCounts(), torch.Generator(), pipeline.sample_shape
    for index in track_progress(dataset.sample_stratified(count), "The paper's protocol"):
        label, image = dataset.get_label(index), dataset.load_batch([index], size, denoiser.config.in_channels)
        x = 2 * registry.codec.embed_payload(image, registry.get_payloads([label])) - 1
        timesteps = scheduler.timesteps[int(torch.randint(steps, (), generator=generator)) :]
        noise = torch.randn(x.shape, generator=generator)
        x = scheduler.add_noise(x, noise, timesteps[:1]).to(denoiser.device, denoiser.dtype)
        class_indices = [pipeline.get_label_index(format_label(label))] if pipeline.labels else None
        class_labels = class_indices and torch.tensor(class_indices, device=denoiser.device)
        for timestep in timesteps:
            x = scheduler.step(denoiser(x, timestep, class_labels).sample, timestep, x).prev_sample
        counts.add(label, registry.attribute(DecodedImage((x.float().cpu() / 2 + 0.5).clamp(0, 1)).to_pil(), fpr))
    return counts
