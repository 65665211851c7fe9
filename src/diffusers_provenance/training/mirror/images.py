"""Mirror Diffusion on images: in the cube of valid pixels, or in a watermark's polytope (MDM-dual)."""

import logging
import shutil
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from diffusers import DDIMScheduler
from torch import Tensor, nn

from ...codecs import PolytopeCodec
from ...core import DEFAULT_FPR, ProvenanceError
from ...evaluation.attacks.image import recompress
from ...evaluation.sampling import build_requests, count_attributions, generate_samples
from ...media.dataset import ConceptDataset, DirectoryLayout, create_unlabelled_dataset, load_concept_dataset
from ...media.files import list_files
from ...media.image.reading import DecodedImage, load_image
from ...media.media_types import MEDIA_TYPES
from ...mirror import Cube
from ...models.backbones import UNet2DBackbone
from ...models.schedules import create_schedule
from ...pipelines.base import DEFAULT_STEPS
from ...pipelines.mirror import MirrorDiffusionPipeline, MirrorSpaceConfig
from ...pipelines.watermarked_ldm import WatermarkedLDMPipeline
from ...registry import Registry
from ...reporting.contact_sheets import MAX_COLUMNS, save_contact_sheet
from ...reporting.counts import format_counts
from ...runtime import copy_to_device
from ..distributed import check_data_agrees, propagate_errors
from ..outputs import save_report, translate_write_errors
from ..registries import RECIPE_KEY_FIELD, broadcast_registry, load_or_create_registry, save_registry, select_run_key
from ..stream import SampleStream, get_low_discrepancy_values, sample_noise
from ..trainer import Batch, TrainingTask, get_learning_rates, train_model
from .config import MirrorConfig

logger = logging.getLogger(__name__)

_EXAMPLE_COUNT, _LEARNING_RATE, _NEW_CHANNEL_RATE_FACTOR = 4000, 5e-5, 20
_PIXEL_CUBE = Cube(-1, 1)


def _compress_jpeg(image: Tensor, quality: int) -> Tensor:
    return load_image(recompress(DecodedImage(image[None]).to_pil(), "JPEG", quality)).pixels[0, : len(image)]


@dataclass(frozen=True)
class _RestorationStream:
    """Adds each sample's JPEG copy, on which the model is conditioned."""

    stream: SampleStream
    jpeg_quality: int

    def __getitem__(self, position: int) -> Batch:
        example = self.stream[position]
        return example | {"degraded": _compress_jpeg(example["sample"], self.jpeg_quality)}


def _map_to_dual(images: Tensor, registry: Registry | None) -> Tensor:
    if registry is None:
        return _PIXEL_CUBE.to_dual(_PIXEL_CUBE.interior(images, 0.5 / 255))
    assert isinstance(registry.codec, PolytopeCodec)
    # Each image is clamped to the interior of the polytope, since the dual of a face is infinite. The dual points are
    # the same for every payload, so one model serves all concepts and contains no codeword.
    polytope = registry.codec.create_constraint(images.shape[1:], torch.zeros(registry.codec.bit_count), 2)
    rows, limit = images.flatten(1), 0.8 * polytope.half_width
    offsets = polytope.coefficients(rows).clamp(-limit, limit)
    return polytope.to_dual(polytope.with_coefficients(rows, offsets)).view(images.shape)


def _load_backbone(name_or_path: str, *, clips_samples: bool) -> UNet2DBackbone:
    base = WatermarkedLDMPipeline.from_pretrained(name_or_path, dtype=torch.float32)
    if base.is_text_conditioned or base.vae is not None or base.labels:
        raise ProvenanceError("the base must be an unconditional UNet2DModel on pixels; MDM-proj wraps any other model")
    base.scheduler = DDIMScheduler.from_config(base.scheduler.config, **{} if clips_samples else {"clip_sample": False})
    return UNet2DBackbone(base)


def _load_dataset(config: MirrorConfig, needs_concepts: bool) -> ConceptDataset:
    directory, is_image = Path(config.train_data), MEDIA_TYPES["image"].matches
    if directory.is_dir() and not needs_concepts and any(map(is_image, directory.iterdir())):
        layout = DirectoryLayout(directory, config.literal_directory_names)
        return create_unlabelled_dataset(layout.select_training_files(list(filter(is_image, list_files(directory)))))
    dataset = load_concept_dataset(
        config.train_data,
        concept_column=config.label_column,
        concept=config.concept,
        default_concept=None if needs_concepts else "unlabelled",
        literal_directory_names=config.literal_directory_names,
    )
    if config.conditioning == "class" and max(map(len, dataset.combinations)) > 1:
        raise ProvenanceError("--conditioning class takes one concept for each image")
    return dataset


def _create_registry(config: MirrorConfig, concepts: list[str]) -> Registry:
    """Open or create the registry, add `concepts` and save it. One without any gets its model id as a concept."""
    directory = config.registry_dir
    registry = load_or_create_registry(directory, Path(config.output_dir), "image", config.model_id, "polytope")
    registry = select_run_key(registry, config)
    if not isinstance(registry.codec, PolytopeCodec):
        raise ProvenanceError(f"{directory} was not made with --codec polytope")
    registry.add(concepts if concepts or registry.codebook.concepts else [registry.codebook.model_id])
    registry.codebook.check_not_revoked(concepts or registry.codebook.active_names[:1] or registry.codebook.names)
    save_registry(registry, directory)
    logger.info("Sampling needs the registry too: it defines the polytope.")
    return registry


def _load_inputs(
    config: MirrorConfig, accelerator: Accelerator
) -> tuple[UNet2DBackbone, ConceptDataset, Registry | None]:
    needs_concepts = config.conditioning == "class" or config.concept is not None
    registry, is_watermarked = None, config.constraint == "watermark"
    with propagate_errors(accelerator):
        dataset = _load_dataset(config, needs_concepts)
        # The cube's dual space extends far beyond [-1, 1].
        backbone = _load_backbone(config.pretrained_model_name_or_path or "", clips_samples=is_watermarked)
    check_data_agrees(accelerator, dataset)
    with propagate_errors(accelerator):
        if accelerator.is_main_process:
            if concepts := dataset.concepts if needs_concepts else []:
                dataset.log_concept_counts()
            else:
                logger.info(f"{len(dataset):,} images, without concept labels.")
            dataset.check_readable(backbone.size)
            if is_watermarked:
                registry = _create_registry(config, concepts)
    return backbone, dataset, broadcast_registry(accelerator, registry) if is_watermarked else None


def train_on_images(config: MirrorConfig, accelerator: Accelerator) -> dict[str, Any] | None:
    """Train, save and report. Only the main process returns the report."""
    backbone, dataset, registry = _load_inputs(config, accelerator)
    torch.manual_seed(config.seed)
    names = dataset.concepts if config.conditioning == "class" else []
    schedule = create_schedule(backbone.pipeline.scheduler, uniform_timesteps=True)
    stream = SampleStream(dataset, backbone.size, backbone.channels, config.seed, balance_labels=bool(names))
    if names:
        backbone.add_labels(len(names), dataset.combinations)
    rates = get_learning_rates(backbone.denoiser, config.learning_rate, _LEARNING_RATE)
    if is_restoration := config.conditioning == "jpeg":
        rates[backbone.add_input_channels(stream.channels)] *= _NEW_CHANNEL_RATE_FACTOR  # its new half starts at zero

    def compute_losses(model: nn.Module, batch: Batch) -> Batch:
        clean, positions = _map_to_dual(2 * batch["sample"] - 1, registry), batch["position"]
        timesteps = copy_to_device(schedule.sample_timesteps(get_low_discrepancy_values(positions)), clean.device)
        noise = copy_to_device(sample_noise(positions, config.seed, clean.shape[1:]), clean.device)
        noisy = schedule.add_noise(clean, noise, timesteps)
        inputs = torch.cat([noisy, 2 * batch["degraded"] - 1], dim=1) if is_restoration else noisy
        output = backbone.run_denoiser(model, inputs, timesteps, backbone.encode_labels(batch["label"]))
        return {"loss": schedule.compute_loss(output, schedule.get_target(noisy, clean, timesteps), timesteps)}

    denoiser = backbone.denoiser.to(memory_format=torch.channels_last)
    examples = _RestorationStream(stream, config.jpeg_quality) if is_restoration else stream
    identity = {RECIPE_KEY_FIELD: registry and registry.codebook.key_fingerprint, "images": len(dataset)}
    task = TrainingTask(
        denoiser, rates, examples, compute_losses, len(dataset), _EXAMPLE_COUNT, identity, host_keys=("position",)
    )
    train_model(config, task, accelerator)
    if not accelerator.is_main_process:
        return None
    denoiser.to(memory_format=torch.contiguous_format)
    constraint, space = None if registry else _PIXEL_CUBE, MirrorSpaceConfig(labels=tuple(names))
    pipeline = MirrorDiffusionPipeline(denoiser, schedule.scheduler, constraint, space, registry)
    pipeline.codebook = registry.codebook if registry else None
    pipeline.card_metadata = backbone.pipeline.card_metadata.derive_for_fine_tune()
    with translate_write_errors(config.output_dir):
        pipeline.save_pretrained(config.output_dir)
    with accelerator.autocast():
        return _write_report(config, pipeline, stream)


def _write_report(config: MirrorConfig, pipeline: MirrorDiffusionPipeline, stream: SampleStream) -> dict[str, Any]:
    """An unconditional model's samples carry `--concept`, or else the first concept that is not revoked."""
    output, count, quality = Path(config.output_dir), config.num_samples or 32, config.jpeg_quality
    directory, registry, dataset = output / "report", pipeline.registry, stream.dataset
    shutil.rmtree(directory / "samples", ignore_errors=True)
    originals = list(dataset.load_batch(dataset.sample_stratified(count), stream.size, stream.channels))
    inputs = [_compress_jpeg(image, quality) for image in originals] if pipeline.is_image_conditioned else []
    requests = build_requests(pipeline, len(inputs) or count)
    if registry and not pipeline.labels:
        names = dataset.concepts if config.concept else registry.codebook.active_names
        requests = [replace(request, label=(names[0],)) for request in requests]
    samples = generate_samples(pipeline, directory / "samples", requests, steps=DEFAULT_STEPS, images=inputs)
    generated = [sample.load() for sample in samples[: 3 * MAX_COLUMNS]]
    rows = [("training data", originals), *([("to restore", inputs)] if inputs else [])]
    rows += [("samples", list(row)) for row in batched(generated, MAX_COLUMNS, strict=False)]
    save_contact_sheet(rows, directory / "contact_sheet.png")
    report: dict[str, Any] = {"format_version": 1, "samples": len(samples)}
    if registry:
        counts, _ = count_attributions(registry, samples, DEFAULT_FPR)
        logger.info(format_counts(f"Saved samples, at fpr {DEFAULT_FPR:g}", "concept", {"(all)": counts}))
        pipeline.card_metadata.with_metrics(counts.get_summary_metrics(DEFAULT_FPR)).save(output)
        report |= {"fpr": DEFAULT_FPR, "overall": counts.to_dict()}
    save_report(directory, report)
    logger.info(f"Contact sheet: {directory / 'contact_sheet.png'}. The model is in {output}.")
    return report
