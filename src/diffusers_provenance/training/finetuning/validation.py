"""Samples a model during or after fine-tuning, and measures its watermarks and their agreement with the content."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...core import Attribution, Label, ProvenanceError, get_concept_names, track_progress
from ...evaluation import quality, sampling
from ...evaluation.agreement import Agreement, measure_agreement
from ...evaluation.classifier import ContentClassifier, extract_reference_features
from ...evaluation.criteria import MIN_SAMPLES_PER_CONCEPT, WatermarkCheck, get_required_kappa
from ...evaluation.handlers import EVALUATION_HANDLERS
from ...evaluation.sampling import SAMPLE_FPR, Sample
from ...media.dataset import ConceptDataset
from ...pipelines.base import ProvenancePipeline
from ...registry import Registry

logger = logging.getLogger(__name__)

SAMPLE_DIRECTORIES = "samples", "generic_samples"
QUALITY_SAMPLE_COUNT = 256
_SAMPLES_PER_GENERIC_PROMPT, _FEATURE_BATCH_SIZE = 5, 16


@dataclass(frozen=True)
class Validation:
    """The measurements of a model after `step_count` steps.

    Attributes:
        step_count: The number of optimizer steps so far.
        directory: Contains the `SAMPLE_DIRECTORIES`.
        results: The attribution of each sample, except those of generic prompts.
        blocked_count: The number of samples that the safety checker blocked.
        check: The attribution counts.
        agreement: Whether the credited concepts match the content, if that could be measured.
        agreement_note: Why `agreement` is missing or has no `required_kappa`.
        required_kappa: The kappa that the model must reach, if any.
        kid: The KID entries of report.json, if it could be measured.
    """

    step_count: int
    directory: Path
    results: dict[Sample, Attribution]
    blocked_count: int
    check: WatermarkCheck
    agreement: Agreement | None
    agreement_note: str | None
    required_kappa: float | None
    kid: dict[str, Any]

    @property
    def has_content_mismatch(self) -> bool:
        """Whether the kappa is under the required one."""
        return bool(self.agreement and self.required_kappa and self.agreement.kappa < self.required_kappa)

    @property
    def has_passed(self) -> bool:
        """Whether the model meets every criterion."""
        return not (self.check.reason or self.has_content_mismatch)

    @property
    def score(self) -> float:
        """A measure of progress that rises with each criterion. A kappa counts for the attributed samples only."""
        kappa = max(self.agreement.kappa, 0) if self.agreement and self.required_kappa else 0
        model_rate = sum(result.verdict != "not-found" for result in self.results.values()) / len(self.results)
        generic_rate = self.check.generic.model_rate if self.check.generic else 0
        return model_rate + generic_rate + self.check.overall.attribution_rate * (1 + kappa)


@dataclass
class ModelValidator:
    """Measures the current weights of `pipeline`. The features of the training data are computed once.

    Attributes:
        pipeline: The model, with its `marks`.
        registry: Attributes the samples.
        dataset: The unmarked training data.
        sample_shape: The channels and the size at which `dataset` is compared with the samples.
        directory: A temporary directory for the samples.
        sample_count: The number of samples, which is raised if a concept would have too few.
        feature_model: The name of the features of the KID and of the classifier, or `"none"`.
        sampling_options: Options of `generate_samples`.
    """

    pipeline: ProvenancePipeline
    registry: Registry
    dataset: ConceptDataset
    sample_shape: tuple[int, ...]
    directory: Path
    sample_count: int
    feature_model: str
    sampling_options: dict[str, Any]

    def validate_model(self, step_count: int) -> Validation:
        """Generate samples from pure noise, with the same seeds in each call, and measure them.

        Raises:
            AllSamplesBlocked: The safety checker blocked every sample.
        """
        pipeline, directory = self.pipeline, self.directory / str(step_count)
        count = max(self.sample_count, MIN_SAMPLES_PER_CONCEPT * len(get_concept_names(pipeline.conditioning_labels)))
        generic_count = -(-self.sample_count // _SAMPLES_PER_GENERIC_PROMPT) if pipeline.is_text_conditioned else 0
        logger.info(f"Generating {count + generic_count:,} samples to check the watermarks.")
        requests = sampling.build_dataset_requests(pipeline, count, self.dataset)
        results = self._attribute_samples(directory / SAMPLE_DIRECTORIES[0], requests, 0)
        generic_requests = sampling.build_generic_requests(pipeline.modality, generic_count)
        try:
            generic = [*self._attribute_samples(directory / SAMPLE_DIRECTORIES[1], generic_requests, count).values()]
        except sampling.AllSamplesBlocked:
            generic = []
        check = WatermarkCheck.from_outcomes(
            [(sample.label, result) for sample, result in results.items()],
            (request.label for request in requests),
            generic if generic_count else None,
            expects_one_concept=not pipeline.conditioning_labels and max(map(len, self.dataset.combinations)) == 1,
        )
        features, blocked_count = self._extract_sample_features(list(results)), count - len(results)
        blocked_count += generic_count - len(generic)
        agreement = self._measure_agreement(features, list(results.values()))
        return Validation(step_count, directory, results, blocked_count, check, *agreement, self._measure_kid(features))

    def _attribute_samples(
        self, directory: Path, requests: Sequence[sampling.Request], seed: int
    ) -> dict[Sample, Attribution]:
        if not requests:
            return {}
        options = self.sampling_options
        samples = sampling.generate_samples(
            self.pipeline, directory, requests, seed=seed, show_progress=True, **options
        )
        return {x: self.registry.attribute(x.path, SAMPLE_FPR) for x in track_progress(samples, "Attributing")}

    @cached_property
    def _extract_features(self) -> quality.FeatureFunction | None:
        if self.feature_model.lower() == "none":
            return None
        try:
            return quality.load_feature_extractor(self.feature_model, self.pipeline.denoiser.device)
        except ProvenanceError as error:  # a finished run must get its status even if the Hub is unreachable
            logger.warning(f"KID was not measured: {error}")
            return None

    @cached_property
    def _reference(self) -> tuple[Tensor, list[Label]]:
        assert self._extract_features
        return extract_reference_features(self.dataset, self._extract_features, self.sample_shape)

    def _extract_sample_features(self, samples: list[Sample]) -> Tensor | None:
        if not self._extract_features:
            return None
        batches = track_progress(list(batched(samples, _FEATURE_BATCH_SIZE, strict=False)), "Measuring the samples")
        return torch.cat([self._extract_features([sample.load() for sample in batch]) for batch in batches])

    def _measure_agreement(
        self, features: Tensor | None, results: list[Attribution]
    ) -> tuple[Agreement | None, str | None, float | None]:
        """Return a `Validation`'s `agreement`, `agreement_note` and `required_kappa`."""
        if features is None:
            is_disabled = self.feature_model.lower() == "none"
            return None, "--quality_model is none" if is_disabled else f"{self.feature_model} could not be loaded", None
        try:
            agreement = measure_agreement(ContentClassifier(*self._reference), features, results)
        except ProvenanceError as error:
            return None, str(error), None
        if EVALUATION_HANDLERS[self.pipeline.modality].feature_model:
            return agreement, f"the watermark itself changes the features ({self.feature_model})", None
        try:
            return agreement, None, get_required_kappa(agreement)
        except ProvenanceError as error:
            return agreement, str(error), None

    def _measure_kid(self, features: Tensor | None) -> dict[str, Any]:
        if features is None:
            return {}
        try:
            kid, jackknife = quality.compute_kid(*(x[:QUALITY_SAMPLE_COUNT] for x in (features, self._reference[0])))
        except ProvenanceError as error:
            logger.warning(f"KID was not measured: {error}")
            return {}
        return {"kid": kid, "kid_error": quality.compute_standard_error(jackknife), "kid_features": self.feature_model}
