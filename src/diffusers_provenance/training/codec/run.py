"""A run of codec training: check the input, train, save, and report on held-out files."""

import logging
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...codecs import CODEC_FILE
from ...core import DEFAULT_FPR, Key, MarksNotLearned, ProvenanceError
from ...core.cpu_contention import limit_spin_waiting
from ...evaluation.counts import AttributionCounts
from ...evaluation.files import evaluate_files
from ...evaluation.handlers import EVALUATION_HANDLERS
from ...media.dataset import ConceptDataset, DirectoryLayout, create_unlabelled_dataset
from ...media.files import list_files
from ...media.media_types import MEDIA_TYPES
from ...models.autoencoders import AutoencoderAdapter
from ...pipelines.loading import load_autoencoder
from ...registry import Registry
from ...registry.persistence import create_codebook
from ...reporting.evaluation import format_file_report
from ..distributed import check_data_agrees, propagate_errors
from ..outputs import save_report, translate_write_errors
from ..publishing import publish_result
from ..trainer import TrainingTask, create_accelerator, get_learning_rates, train_model
from .config import CodecConfig
from .modalities import SETUP_FACTORIES
from .task import CodecLoss, PayloadStream

logger = logging.getLogger(__name__)

_EXAMPLE_COUNT, _LEARNING_RATE = 2000, 1e-2
_REPORT_CONCEPT_COUNT, _MIN_ATTRIBUTION_RATE = 1000, 0.75


def _split_files(layout: DirectoryLayout, modality: str, held_out_count: int) -> tuple[list[Path], list[Path]]:
    """Return the training files, and the held-out files, which are evenly spaced among them."""
    directory, media_type = layout.root, MEDIA_TYPES[modality]
    files = list(filter(media_type.matches, list_files(directory))) if directory.is_dir() else []
    files = layout.select_training_files(files)
    if len(files) <= held_out_count:
        expected = f"a directory of more than {held_out_count} {media_type.plural}"
        raise ProvenanceError(f"{directory} must be {expected}, but has {len(files)}")
    held_out = [files[index] for index in np.linspace(0, len(files) - 1, held_out_count).astype(int)]
    return [file for file in files if file not in held_out], held_out


@torch.no_grad()
def _measure_unfitted_rate(
    registry: Registry, dataset: ConceptDataset, autoencoder: AutoencoderAdapter, size: tuple[int, int]
) -> float:
    """Test the watermark that models learn. A file's is optimised against the decoder, even an untrained one."""
    counts = AttributionCounts()
    for index, name in zip(range(len(dataset)), cycle(registry.codebook.names)):
        watermarked = registry.codec.embed_payload(dataset.load_batch([index], size), registry.get_payloads([name]))
        counts.add(name, registry.attribute_batch(autoencoder.round_trip(watermarked))[0])
    return counts.attribution_rate


@publish_result
@limit_spin_waiting()
def train_codec(config: CodecConfig) -> dict[str, Any] | None:
    """Train a learned codec whose watermark survives an autoencoder, and save it in `config.output_dir`.

    Args:
        config: The run's options.

    Returns:
        The contents of `report.json`, measured on held-out files, or `None` in every process but the main one.

    Raises:
        ProvenanceError: The input is invalid, or the loss diverged.
        MarksNotLearned: Under 75% of the held-out files were attributed after the autoencoder. The codec is saved.
        OSError: A file could not be written or uploaded.

    Example:
        ```python
        train_codec(CodecConfig(vae="stabilityai/sd-vae-ft-mse", train_data_dir="photos", output_dir="codec"))
        registry = Registry.create(model_id="acme/studio-v1", concepts=["ana", "bo"], codec="codec")
        ```
    """
    accelerator, output, modality = create_accelerator(config, CODEC_FILE), Path(config.output_dir), config.modality
    with propagate_errors(accelerator):
        layout = DirectoryLayout(Path(config.train_data_dir), config.literal_directory_names)
        training_files, held_out_files = _split_files(layout, modality, config.num_validation_images)
        dataset, held_out = (create_unlabelled_dataset(files, modality) for files in (training_files, held_out_files))
        vae = load_autoencoder(config.vae, cache_dir=config.cache_dir).requires_grad_(False)
        vae.to(accelerator.device, memory_format=torch.channels_last)
        autocast = accelerator.mixed_precision == "bf16"
        autoencoder = EVALUATION_HANDLERS[modality].autoencoder_class(vae, autocast=autocast)
        torch.manual_seed(config.seed)
        setup = SETUP_FACTORIES[modality](autoencoder, config.resolution, config.psnr)
        dataset.check_readable(setup.size)
        held_out.check_readable(setup.size)
    check_data_agrees(accelerator, dataset)

    loss = CodecLoss(setup.networks, autoencoder, setup.distortion_budget)
    stream = PayloadStream(dataset, setup.size, setup.networks.bit_count, config.seed)
    rates = get_learning_rates(loss, config.learning_rate, _LEARNING_RATE)
    identity = {"autoencoder": autoencoder.fingerprint, "images": len(dataset) + len(held_out)}
    task = TrainingTask(loss, rates, stream, lambda model, batch: model(batch), len(dataset), _EXAMPLE_COUNT, identity)
    train_model(config, task, accelerator)
    if not accelerator.is_main_process:
        return None
    with translate_write_errors(output):
        (codec := setup.create_codec()).save(output)

    # This registry is discarded, so its key need not be secret. A seeded one makes the outcome reproducible.
    key = Key(np.random.default_rng(config.seed).bytes(32))
    codebook = create_codebook("report", codec, key).with_concepts(map(str, range(_REPORT_CONCEPT_COUNT)))
    registry = Registry(codebook, key, codec)
    attacks = EVALUATION_HANDLERS[modality].create_autoencoder_attacks(autoencoder)
    report = evaluate_files(registry, held_out_files, attacks, DEFAULT_FPR, setup.report_size)
    logger.info(format_file_report(report))
    save_report(output, report.to_dict())
    rate = report.counts["autoencoder"].attribution_rate
    if setup.checks_unfitted_watermark:
        rate = min(rate, _measure_unfitted_rate(registry, held_out, autoencoder, setup.size))
    if rate < _MIN_ATTRIBUTION_RATE:
        finding = f"Only {rate:.0%} of the held-out {MEDIA_TYPES[modality].plural} were attributed"
        raise MarksNotLearned(f"{finding} after the autoencoder: {setup.advice}.\nThe codec is in {output}.")
    logger.info(f"Use it with: provenance init REGISTRY --modality {modality} --codec {output} ...")
    return report.to_dict()
