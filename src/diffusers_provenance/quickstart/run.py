"""The quickstart: create data, train a watermarked model, generate samples and attribute them."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from ..core import ProvenanceError, require_extra
from ..evaluation.counts import AttributionCounts
from ..evaluation.sampling import SAMPLE_FPR, build_requests, count_attributions, generate_samples, group_by_concept
from ..media.audio.spectrograms import MEL_BAND_COUNT
from ..media.dataset import load_concept_dataset
from ..pipelines.auto import load_pipeline
from ..pipelines.base import DEFAULT_STEPS, ProvenancePipeline
from ..registry import Registry
from ..reporting.contact_sheets import MAX_COLUMNS, save_contact_sheet
from ..runtime import get_default_device
from ..training.dualmark import DualMarkConfig
from ..training.finetuning import FinetuningConfig, run_finetuning
from ..training.promark import ProMarkConfig
from .image_model import create_image_pipeline, load_pretrained_pipeline
from .synthetic_audio import write_synthetic_audio
from .synthetic_images import write_synthetic_images
lazy from .audio_model import create_audio_pipeline, fit_autoencoder, load_pretrained_autoencoder

logger = logging.getLogger(__name__)

ALL_CONCEPTS = "(all)"
_SAMPLE_COUNTS = {"image": 60, "audio": 24}
_SAMPLE_SEED = 10_000  # differs from the seeds of the training report

type _Recipe = tuple[ProvenancePipeline, Callable[..., FinetuningConfig]]


def _prepare_image_recipe(data_directory: Path, is_synthetic: bool, steps: int | None) -> _Recipe:
    count = _SAMPLE_COUNTS["image"]
    config = partial(ProMarkConfig, withheld=0.0, guidance_scale=1.0, num_validation_images=count, quality_model="none")
    if is_synthetic:
        logger.info(f"Writing synthetic images in three styles into {data_directory}")
        write_synthetic_images(data_directory, 300)
        config = partial(config, max_train_steps=steps or 350, train_batch_size=4, learning_rate=1e-3, alpha=0.3)
        return load_pretrained_pipeline(), config
    # On real images, so small a network has a high diffusion loss, which the watermark loss must outweigh.
    config = partial(config, max_train_steps=steps or 1500, train_batch_size=8, learning_rate=2e-3, alpha=2.0)
    return create_image_pipeline(), config


def _prepare_audio_recipe(data_directory: Path, is_synthetic: bool, steps: int | None) -> _Recipe:
    require_extra("train", "matplotlib")  # for the spectrograms of the contact sheets
    steps = steps or 600
    if is_synthetic:
        logger.info(f"Writing synthetic audio in three styles into {data_directory}")
        write_synthetic_audio(data_directory, 20)
    dataset, vae = load_concept_dataset(str(data_directory), "audio"), load_pretrained_autoencoder()
    torch.manual_seed(0)
    if not is_synthetic:
        dataset.check_readable((128, MEL_BAND_COUNT))
        logger.info("Fitting a small autoencoder to the spectrograms")
        fit_autoencoder(vae, dataset, steps, None)
    create_config = partial(DualMarkConfig, max_train_steps=steps, learning_rate=2e-3, lambda_wcl=2.0, withheld=0.3)
    pipeline = create_audio_pipeline(vae, dataset.concepts, (32, 32, 32))
    return pipeline, partial(create_config, num_validation_samples=20)  # and 4 of generic prompts


_RECIPES = {"image": _prepare_image_recipe, "audio": _prepare_audio_recipe}


def _train_model(directory: Path, data: Path | None, steps: int | None, modality: str) -> None:
    pipeline, create_config = _RECIPES[modality](data or directory / "data", data is None, steps)
    logger.info("Training a small diffusion model on the data, watermarked with its concepts")
    with tempfile.TemporaryDirectory() as base_directory:
        pipeline.save_pretrained(base_directory)
        config = create_config(
            pretrained_model_name_or_path=base_directory,
            train_data_dir=str(data or directory / "data"),
            output_dir=str(directory / "model"),
            registry=str(directory / "registry"),
            model_id=None if (directory / "registry").exists() else "quickstart",
            conditioning="class",
            mark_strength=1.0,  # the full strength is learned in the fewest steps
            checkpoints_total_limit=1,
        )
        run_finetuning(config)


def run_quickstart(
    directory: Path, data: Path | None = None, steps: int | None = None, modality: str = "image"
) -> dict[str, AttributionCounts]:
    """Train a model, and attribute new samples of the saved model with the saved registry.

    Args:
        directory: Receives `registry`, `model`, `samples` and `samples.png`. An existing registry is used.
        data: A directory with a subdirectory for each concept. By default, synthetic data in `directory/data`.
        steps: The number of training steps; by default 350 for images, 1,500 for those of `data`, and 600 for audio.
        modality: `"image"` or `"audio"`.

    Returns:
        The attribution counts of each concept, of `ALL_CONCEPTS`, and of a wrong key.

    Raises:
        ProvenanceError: An output exists, or the data cannot be used.
        MarksNotLearned: The training report found too few samples attributed.
    """
    for name in ("model", "samples", *(() if data else ("data",))):
        if (directory / name).exists():
            raise ProvenanceError(f"{directory / name} already exists: choose another --output")
    _train_model(directory, data, steps, modality)
    logger.info("\nGenerating with the saved model, which contains no secret, and attributing with the saved registry")
    pipeline = load_pipeline(directory / "model").to(get_default_device())
    requests = build_requests(pipeline, max(_SAMPLE_COUNTS[modality], 2 * len(pipeline.labels)))
    samples = generate_samples(pipeline, directory / "samples", requests, steps=DEFAULT_STEPS, seed=_SAMPLE_SEED)
    registry = Registry.from_pretrained(directory / "registry")
    overall_counts, counts = count_attributions(registry, samples, SAMPLE_FPR)
    control_counts, _ = count_attributions(registry.with_random_key(), samples, SAMPLE_FPR)
    groups = group_by_concept(samples)
    captions = {name: f"{name}\n{counts[name].correct_count} of {counts[name].total} attributed" for name in groups}
    rows = [(captions[name], [sample.load() for sample in group[:MAX_COLUMNS]]) for name, group in groups.items()]
    save_contact_sheet(rows, directory / "samples.png", modality)
    return counts | {ALL_CONCEPTS: overall_counts, "(wrong key)": control_counts}
