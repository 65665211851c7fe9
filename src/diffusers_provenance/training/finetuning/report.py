"""The report on generated samples that ends fine-tuning."""

import logging
import shutil
from collections import Counter
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ...core import DEFAULT_FPR, format_items
from ...evaluation.agreement import Agreement
from ...evaluation.counts import AttributionCounts, ModelCounts
from ...evaluation.criteria import WatermarkCheck
from ...evaluation.handlers import EVALUATION_HANDLERS
from ...evaluation.sampling import SAMPLE_FPR, Sample, group_by_concept
from ...media.dataset import ConceptDataset
from ...objective import WatermarkConfig
from ...pipelines.base import ProvenancePipeline
from ...reporting.agreement import format_agreement
from ...reporting.contact_sheets import MAX_COLUMNS, MAX_ROWS, save_contact_sheet
from ...reporting.counts import format_counts
from ...reporting.tables import format_table
from ..outputs import save_report
from ..trainer import STAGE_FACTORS
from .validation import QUALITY_SAMPLE_COUNT, SAMPLE_DIRECTORIES, Validation

logger = logging.getLogger(__name__)

type ReportStatus = Literal["learned", "content-mismatch", "not-learned", "absent"]
type StopReason = Literal["configured", "passed", "no-improvement", "limit"]

_CONTINUING = "To continue, pass --resume_from_checkpoint latest and a higher --max_train_steps."
_STOP_MESSAGES = {
    "no-improvement": "Training stopped because doubling it to {steps:,} steps did not improve the samples. "
    + _CONTINUING,
    "limit": "Training stopped at its limit of {steps:,} steps, {factor} times the default length. " + _CONTINUING,
}


class TrainingSummary(NamedTuple):
    """What the report states about training. `distortion` is that of the watermarked training data, in dB.

    `stop_reason` is `"configured"` for an explicit length. Otherwise it is `"passed"`, `"no-improvement"` or `"limit"`.
    """

    dataset: ConceptDataset
    step_count: int
    minutes: float
    loss_config: WatermarkConfig
    probe_weight: float
    loss_weight_flag: str
    distortion: dict[str, float]
    stop_reason: StopReason

    def to_dict(self) -> dict[str, object]:
        """Return the `training` entry of `report.json`."""
        config = self.loss_config
        weights = {"alpha": config.loss_weight, "withheld": config.input_attenuation, "probe": self.probe_weight}
        loss = {"strength": config.strength, **weights}
        length = {"steps": self.step_count, "stop_reason": self.stop_reason, "minutes": self.minutes}
        return {**length, "teaching": loss, **self.distortion}


@dataclass(frozen=True)
class Report:
    """How well a fine-tuned model's samples are attributed, at a false-positive rate of 1e-3.

    Attributes:
        status: `"learned"`; `"not-learned"`; `"content-mismatch"` if the watermarks were learned but the credited
            concepts do not match the content; or `"absent"` for an unmarked control.
        reason: Why the status is `"not-learned"` or `"content-mismatch"`, and what to change.
        overall: The attribution counts of all samples, except those of generic prompts.
        concepts: The counts of each concept that the model is conditioned on.
        quality: Statistics of the `samples` and of the `data`, and the `kid` between them if it was measured.
        agreement: The kappa between the credited concepts and a classifier of the content, if it was measured.
        generic: For a text-conditioned model, how many samples of prompts that name no concept show the model.
    """

    status: ReportStatus
    reason: str | None
    overall: AttributionCounts
    concepts: dict[str, AttributionCounts]
    quality: dict[str, Any]
    agreement: Agreement | None = None
    generic: ModelCounts | None = None

    def get_summary_metrics(self) -> dict[str, float]:
        """Return the metrics for the model card."""
        metrics = self.overall.get_summary_metrics(SAMPLE_FPR)
        metrics |= self.agreement.get_summary_metrics() if self.agreement else {}
        metrics |= {"share of generic prompts that show the model": self.generic.model_rate} if self.generic else {}
        return metrics | ({"KID": self.quality["kid"]} if "kid" in self.quality else {})


def write_report(
    pipeline: ProvenancePipeline, validation: Validation, training: TrainingSummary, directory: Path
) -> Report:
    """Save the samples of `validation`, `report.json` and a contact sheet in `directory`, and log the results."""
    for name in SAMPLE_DIRECTORIES:
        shutil.rmtree(directory / name, ignore_errors=True)
        if (validation.directory / name).exists():
            shutil.copytree(validation.directory / name, directory / name)
    check, results, samples = validation.check, validation.results, list(validation.results)
    strict = AttributionCounts.from_outcomes((x.label, results[x].apply_threshold(DEFAULT_FPR)) for x in samples)
    credited = Counter(name for result in results.values() for name in result.embedded_names)
    weakest = dict(sorted(check.concepts.items(), key=lambda item: item[1].attribution_rate)[:MAX_ROWS])
    totals = {"(all)": check.overall, f"(all, at fpr {DEFAULT_FPR:g})": strict}
    logger.info(format_counts(f"Samples from pure noise, at fpr {SAMPLE_FPR:g}", "concept", weakest | totals))
    groups, strength = group_by_concept(samples), training.loss_config.strength
    if not groups:
        logger.info(format_table(["concept", "samples that credit it"], credited.most_common(MAX_ROWS)))
    if check.generic:
        logger.info(
            f"Prompts that name no concept: {check.generic.model_count} of {check.generic.total} show the model."
        )
    if strength and len(training.dataset.combinations) > 1:
        _log_agreement(validation)

    generated = [sample.load() for sample in samples[:QUALITY_SAMPLE_COUNT]]
    indices = training.dataset.sample_stratified(QUALITY_SAMPLE_COUNT)
    reference = list(training.dataset.load_references(indices, pipeline.sample_shape, len(generated[0])))
    metrics = _measure_statistics(pipeline.modality, generated, reference) | validation.kid
    if validation.kid:
        logger.info(f"KID to the training data: {metrics['kid']:.3f} +- {metrics['kid_error']:.3f}")
    for name, value in training.distortion.items():
        logger.info(f"Watermarked training data: a median {name} of {value:.1f} dB, at --mark_strength {strength:g}")
    path = directory / "contact_sheet.png"
    save_contact_sheet(_select_sheet_rows(groups or {"samples": samples}, reference), path, pipeline.modality)
    logger.info(f"Contact sheet: {path}")

    status, reason = _get_status(validation, training) if strength else ("absent", None)
    document = {
        "format_version": 1,
        **check.to_dict(),
        "status": status,
        "reason": reason,
        "training": training.to_dict(),
        "fpr": SAMPLE_FPR,
        "blocked": validation.blocked_count,
        "at_default_fpr": strict.to_dict(),
        "credited": credited,
        "agreement": validation.agreement and validation.agreement.to_dict(),
        "agreement_note": validation.agreement_note,
        "required_kappa": validation.required_kappa,
        "quality": metrics,
    }
    save_report(directory, document)
    return Report(status, reason, check.overall, check.concepts, metrics, validation.agreement, check.generic)


def _log_agreement(validation: Validation) -> None:
    if validation.agreement:
        logger.info(format_agreement(validation.agreement))
    if validation.agreement_note:
        logger.info(f"The status does not show that the credit matches the content: {validation.agreement_note}.")


def _measure_statistics(modality: str, generated: list[Tensor], reference: list[Tensor]) -> dict[str, Any]:
    handler = EVALUATION_HANDLERS[modality]
    samples, data = handler.compute_statistics(generated), handler.compute_statistics(reference)
    rows = [[name, f"{value:.1f}", f"{data[name]:.1f}"] for name, value in samples.items()]
    logger.info(format_table([handler.statistics_unit, "samples", "training data"], rows, "Quality"))
    return {"samples": samples, "data": data}


def _select_sheet_rows(groups: dict[str, list[Sample]], reference: list[Tensor]) -> list[tuple[str, list[Tensor]]]:
    rows, samples_per_group = [("training data", reference[:MAX_COLUMNS])], max(1, 4 // len(groups)) * MAX_COLUMNS
    for name, group in list(groups.items())[:MAX_ROWS]:
        loaded = map(Sample.load, group[:samples_per_group])
        rows += [(name, list(row)) for row in batched(loaded, MAX_COLUMNS, strict=False)]
    return rows


def _get_status(validation: Validation, training: TrainingSummary) -> tuple[ReportStatus, str | None]:
    """Return the status of a watermarked model, and the reason for a failure."""
    stop = _STOP_MESSAGES.get(training.stop_reason, "").format(steps=training.step_count, factor=STAGE_FACTORS[-1])
    if finding := validation.check.reason:
        return "not-learned", " ".join(filter(None, [finding, _diagnose_failure(validation.check, training), stop]))
    if validation.agreement and validation.has_content_mismatch:
        kappas = f"{validation.agreement.kappa:.2f}, and {validation.required_kappa:.2f} is needed"
        advice = stop or "Raise --max_train_steps, or omit it to train until they agree."
        return "content-mismatch", f"they agree with a classifier of the content at a kappa of {kappas}. {advice}"
    return "learned", None


def _diagnose_failure(check: WatermarkCheck, training: TrainingSummary) -> str | None:
    """Return the likely cause of a failed `check`, or `None` if only the safety checker caused it."""
    steps, overall = f"{training.step_count:,} steps", check.overall
    if not (check.find_attribution_failure() or check.find_generic_failure()):
        return None
    trained = {name.casefold() for name in training.dataset.concepts}
    if forgotten := [name for name in check.weak_concepts if name.casefold() not in trained]:
        return f"{format_items(forgotten)} came with the base model and had no data in this run: add some."
    if not training.loss_config.loss_weight:
        return f"With {training.loss_weight_flag} 0, only the diffusion loss trains them, which can take far longer."
    if check.find_attribution_failure() and not check.concepts:
        return "Without labels, the model must infer the concepts from the content: try --conditioning class."
    if overall.model_only_count > overall.not_found_count / 2 and not check.find_generic_failure():
        return f"The model's watermark is present, but {steps} were too few to distinguish the concepts."
    return f"The watermarks are still too weak after {steps}: raise --max_train_steps or --mark_strength."
