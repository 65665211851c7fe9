"""Chooses the watermark's strength before training."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import mean, median

import torch
from torch import Tensor

from ...codecs import ImageScan
from ...core import DEFAULT_FPR, ProvenanceError, compute_concept_code, format_items, track_progress
from ...evaluation.counts import AttributionCounts
from ...evaluation.criteria import MIN_CONCEPT_RATE, MIN_OVERALL_RATE
from ...evaluation.handlers import EVALUATION_HANDLERS
from ...evaluation.sampling import SAMPLE_FPR
from ...media.dataset import ConceptDataset
from ...models.backbones import Backbone
from ...objective import WatermarkObjective
from ...registry.handlers.detection import detect_scan

_PIXEL_SAMPLE_COUNT, _LATENT_SAMPLE_COUNT = 256, 30


@torch.no_grad()
def choose_strength(
    objective: WatermarkObjective,
    backbone: Backbone,
    dataset: ConceptDataset,
    encode_samples: Callable[[Tensor], Tensor],
    strengths: Sequence[float],
    error_template: str,
) -> tuple[float, dict[str, float]]:
    """Return the first of `strengths` that is decoded reliably from a saved file, and its median distortion in dB.

    Any strength beyond that lowers the quality of the model's samples.

    Raises:
        ProvenanceError: The watermarks are lost at this size, or in the autoencoder or the vocoder, so they cannot be
            learned. The message is `error_template` with the fields `names`, `size`, `colour`, `counts` and `cause`.
    """
    indices = dataset.sample_stratified(_LATENT_SAMPLE_COUNT if backbone.autoencoder else _PIXEL_SAMPLE_COUNT)

    def simulate_output(index: int, strength: float) -> Tensor:
        sample = dataset.load_batch([index], backbone.size, backbone.channels).to(backbone.denoiser.device)
        embedding = objective.embed_watermark(encode_samples(sample), [dataset.get_label(index)], strength)
        return backbone.simulate_output_file(embedding.latents)

    for strength in strengths:
        concepts, strict, outputs = defaultdict[str, AttributionCounts](AttributionCounts), AttributionCounts(), {}
        for index in track_progress(indices, f"Checking watermarks at strength {strength:g}"):
            label, output = dataset.get_label(index), simulate_output(index, strength)
            scan, outputs[index] = ImageScan.from_scan(objective.decoder.scan(output)), output.cpu()
            # A centred tile may start at any offset.
            (detection,) = detect_scan(objective.registry.detector, scan, SAMPLE_FPR, is_searched=objective.uses_tile)
            result = detection.result
            for name, code in zip(label, map(compute_concept_code, label), strict=True):
                matches = [match for match in result.concepts if compute_concept_code(match.name) == code]
                concepts[name].add(name, replace(result, concepts=matches))
            strict.add(label, result.apply_threshold(DEFAULT_FPR))
            failure_count = strict.total - strict.correct_count
            if strength != strengths[-1] and failure_count > (1 - MIN_OVERALL_RATE) * len(indices) + 1e-9:
                break
        else:
            if not (weak_concepts := _find_weak_concepts(concepts)):
                handler = EVALUATION_HANDLERS[dataset.modality]
                pairs = track_progress(outputs.items(), "Measuring the distortion")
                distortions = [handler.compute_distortion(simulate_output(i, 0).cpu(), x) for i, x in pairs]
                return strength, {handler.distortion_name: median(distortions)}
    correct_count = sum(counts.correct_count for counts in concepts.values())
    summary = f"{correct_count} of {sum(counts.total for counts in concepts.values())} were decoded"
    cause = f"after this model's autoencoder, {summary}" if backbone.autoencoder else "they have too little detail"
    fields = {"names": format_items(weak_concepts), "size": backbone.size, "counts": summary, "cause": cause}
    raise ProvenanceError(error_template.format(colour="grey" if backbone.channels == 1 else "colour", **fields))


def _find_weak_concepts(concepts: dict[str, AttributionCounts]) -> list[str]:
    """A concept may have few samples in the check, so unless the mean rate is low, its whole interval must be."""
    if mean(counts.attribution_rate for counts in concepts.values()) < MIN_CONCEPT_RATE:
        return [name for name, counts in concepts.items() if counts.attribution_rate < MIN_CONCEPT_RATE]
    return [name for name, counts in concepts.items() if counts.confidence_interval[1] < MIN_CONCEPT_RATE]
