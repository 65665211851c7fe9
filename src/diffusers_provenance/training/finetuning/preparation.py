"""Everything that can fail before the first step: loading, checking the input and choosing the hyperparameters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import Accelerator
from peft import LoraModel

from ...codecs import compute_weight_fingerprint
from ...core import Codebook, ProvenanceError, require_extra
from ...media.dataset import ConceptDataset, check_dataset_dependencies, load_concept_dataset
from ...models.backbones import Backbone, create_backbone
from ...models.backbones.transformer import TransformerBackbone
from ...objective import Layout, WatermarkConfig, WatermarkObjective
from ...registry import Registry
from ..distributed import broadcast_json, check_data_agrees, check_ranks_agree, propagate_errors
from ..latent_cache import LatentCache
from ..prompt_cache import PromptCache
from ..registries import RECIPE_KEY_FIELD, broadcast_registry, load_or_create_registry, save_registry, select_run_key
from ..stream import PositionStream, SampleStream
from ..trainer import TrainingTask
from .conditioning import Conditioning, create_conditioning
from .config import FinetuningConfig
from .examples import STREAM_VERSION_KEY, caches_latents, create_stream, get_stream_version, should_use_buckets
from .loss import FinetuningLoss
from .model import create_teacher, load_base_pipeline, prepare_denoiser, release_text_encoders, restore_text_encoders
from .strength import choose_strength

_MIN_EXAMPLE_COUNT, _CALIBRATION_SAMPLE_COUNT, _PROBE_WEIGHT = 4000, 16, 0.05
# For each concept. A watermark that no label identifies is learned more slowly.
_LABELLED_EXAMPLE_COUNT, _UNLABELLED_EXAMPLE_COUNT = 400, 2400
_TILE_STRENGTHS = (1.0, 1.4, 2.0, 2.8, 4.0)  # calibration fits a strength of 1 to photos of the training size


class PreparedRun(NamedTuple):
    """The `task` to train, its `loss`, the training data's `distortion`, and the LoRA to merge afterwards."""

    task: TrainingTask
    loss: FinetuningLoss
    distortion: dict[str, float]
    lora_to_merge: LoraModel | None


def prepare_run(config: FinetuningConfig, accelerator: Accelerator) -> PreparedRun:
    """Load and check the inputs on every rank, save the registry, and build the training task."""
    options, precision = config.method_options, accelerator.mixed_precision
    backbone, dataset, registry = _load_inputs(config, accelerator)
    stream_version = get_stream_version(config, accelerator)
    has_image_extensions = stream_version > 1 and dataset.modality == "image"
    with propagate_errors(accelerator):
        torch.manual_seed(config.seed)
        if options.resolution:
            backbone.set_resolution(options.resolution)
        conditioning = create_conditioning(
            config, backbone, registry.codebook, dataset.combinations, with_unrelated_text=has_image_extensions
        )
        allows_tile = has_image_extensions or stream_version > 2
        loss_config = _choose_loss_config(config, backbone, conditioning, allows_tile=allows_tile)
        use_buckets = should_use_buckets(config, backbone, stream_version)
        backbone.pipeline.to(accelerator.device)
    sampling = {"balance_labels": conditioning.names_concepts, "use_buckets": use_buckets}
    stream = create_stream(config, accelerator, backbone, dataset, **sampling)
    strength, distortion = 0.0, dict[str, float]()
    with propagate_errors(accelerator):
        latents, prompts = _create_caches(config, backbone, stream, accelerator)
        if accelerator.is_main_process:
            objective = _create_objective(registry, backbone, dataset, loss_config, latents)
            if not config.unmarked:
                fixed = config.mark_strength or (1.0 if config.recipe == "paper" else None)
                strengths = _TILE_STRENGTHS if objective.uses_tile else config.defaults.strengths
                strengths, error = (fixed,) if fixed else strengths, config.defaults.capacity_error
                encode = latents.encode if latents else objective.encode_samples
                strength, distortion = choose_strength(objective, backbone, dataset, encode, strengths, error)
            save_registry(registry, config.registry_dir)
    # The calibrated decoder and the strength depend on a device's rounding, so only the main process computes them.
    registry, strength = broadcast_registry(accelerator, registry), broadcast_json(accelerator, strength)
    with propagate_errors(accelerator):
        if not accelerator.is_main_process:
            objective = _create_objective(registry, backbone, dataset, loss_config, latents)
    check_ranks_agree(accelerator, {"latent decoders": registry.codebook.readers})
    objective.config = replace(objective.config, strength=strength)

    teacher = (
        create_teacher(backbone.denoiser, precision, use_lora=config.use_lora) if conditioning.replay_labels else None
    )
    probe_weight = _PROBE_WEIGHT if conditioning.infers_concepts and config.recipe != "paper" else 0.0
    reshapes_latents = objective.uses_tile and isinstance(backbone, TransformerBackbone)
    encodes_sizes = has_image_extensions or dataset.modality == "audio"
    shape_options = {"encodes_sizes": encodes_sizes, "reshapes_latents": reshapes_latents}
    loss = FinetuningLoss(
        objective, backbone, stream, conditioning, latents, prompts, teacher, probe_weight, **shape_options
    )
    rates, lora_to_merge = prepare_denoiser(
        config, backbone, config.learning_rate, precision, uses_tile=objective.uses_tile
    )
    per_concept = _UNLABELLED_EXAMPLE_COUNT if conditioning.infers_concepts else _LABELLED_EXAMPLE_COUNT
    per_concept = max(per_concept, config.defaults.latent_examples_per_concept if backbone.autoencoder else 0)
    example_count = max(_MIN_EXAMPLE_COUNT, per_concept * len(dataset.concepts))
    key = registry.codebook.key_fingerprint
    identity = {RECIPE_KEY_FIELD: key, "data fingerprint": dataset.hash_labels(), "strength": strength}
    identity[STREAM_VERSION_KEY] = stream_version
    examples = PositionStream() if latents else stream
    task = TrainingTask(
        backbone.denoiser, rates, examples, loss, len(dataset), example_count, identity, loss.fill_caches, ("position",)
    )
    return PreparedRun(task, loss, distortion, lora_to_merge)


def _load_inputs(config: FinetuningConfig, accelerator: Accelerator) -> tuple[Backbone, ConceptDataset, Registry]:
    defaults, source, registry = config.defaults, config.train_data_dir or config.dataset_name or "", None
    with propagate_errors(accelerator):
        require_extra("train", *defaults.report_modules)
        check_dataset_dependencies(source, defaults.pipeline_class.modality)
        base = load_base_pipeline(config, defaults, accelerator.mixed_precision)
        backbone = create_backbone(base, autocast=accelerator.mixed_precision == "bf16")
        config.check_backbone(backbone)
        dataset = load_concept_dataset(
            source,
            base.modality,
            config_name=config.dataset_config_name,
            column=config.method_options.column,
            concept_column=config.concept_column,
            caption_column=config.caption_column,
            with_captions=base.is_text_conditioned,
            only=[name for name in config.concepts.split(",") if name.strip()] if config.concepts else None,
            cache_dir=config.cache_dir,
            concept=config.concept,
            literal_directory_names=config.literal_directory_names,
        )
        dataset, autoencoder = backbone.convert_dataset(dataset), backbone.autoencoder
        if accelerator.is_main_process:
            dataset.log_concept_counts()
            codec = (
                defaults.create_paper_codec(autoencoder.stride) if autoencoder and config.recipe == "paper" else None
            )
            directories = config.registry_dir, Path(config.output_dir)
            registry = select_run_key(
                load_or_create_registry(*directories, base.modality, config.model_id, codec), config
            )
            if base.marks and base.marks.status != "absent":
                registry.codebook.check_same_key(base.codebook, " as --registry")
            registry.add(base.marks.concepts if base.marks else ())
            registry.add(dataset.concepts)
            _check_not_revoked(registry.codebook, dataset.concepts, base.marks.concepts if base.marks else ())
    check_data_agrees(accelerator, dataset)
    fingerprint = compute_weight_fingerprint(backbone.denoiser.parameters())
    check_ranks_agree(accelerator, {"base model": fingerprint, "autoencoder": autoencoder and autoencoder.fingerprint})
    return backbone, dataset, broadcast_registry(accelerator, registry)


def _check_not_revoked(codebook: Codebook, data_concepts: Sequence[str], base_concepts: Sequence[str]) -> None:
    """A base model's concepts count too, since training replays them and the new model generates them."""
    sources = (
        (data_concepts, "remove its samples from the training data, or select the other concepts with --concepts"),
        (base_concepts, "the base model was trained on it, so start from a model that was not"),
    )
    for names, remedy in sources:
        try:
            codebook.check_not_revoked(names)
        except ProvenanceError as error:
            raise ProvenanceError(f"{error}; {remedy}") from None


def _choose_loss_config(
    config: FinetuningConfig, backbone: Backbone, conditioning: Conditioning, *, allows_tile: bool
) -> WatermarkConfig:
    """Apply the defaults of the loss weight and the input attenuation. The strength is provisional."""
    weight: float | None
    attenuation: float | None
    if config.recipe == "paper":
        weight, attenuation = config.defaults.paper_loss_weight, 0.0
    elif allows_tile and backbone.autoencoder:
        weight, attenuation = None, 1.0 if conditioning.infers_concepts else None  # the objective's defaults
    elif conditioning.infers_concepts:
        weight, attenuation = 1.5, 1.0  # the input has no watermark, so only the content identifies the one to add
    elif backbone.pipeline.is_text_conditioned:
        weight, attenuation = config.defaults.text_model_weights
    else:
        weight, attenuation = 1.0 if backbone.autoencoder else 0.35, 0.5
    weight = weight if (requested := config.method_options.loss_weight) is None else requested
    attenuation = attenuation if config.withheld is None else config.withheld
    layout: Layout = ("centered-tile" if backbone.counts_from_center else "tile") if allows_tile else "echo"
    return WatermarkConfig(0.0 if config.unmarked else 1.0, weight, attenuation, config.recipe, layout)


def _create_caches(
    config: FinetuningConfig, backbone: Backbone, stream: SampleStream, accelerator: Accelerator
) -> tuple[LatentCache | None, PromptCache | None]:
    latents, prompts, pipeline = None, None, backbone.pipeline
    if backbone.autoencoder and caches_latents(config, backbone):
        latents = LatentCache(backbone.autoencoder, config.latents_dir, stream)
    if backbone.text_encoder_names and config.cache_prompt_embeddings:
        restore = partial(restore_text_encoders, pipeline, config, accelerator.mixed_precision, accelerator.device)
        prompts = PromptCache(backbone, config.latents_dir, restore, partial(release_text_encoders, pipeline))
    return latents, prompts


def _create_objective(
    registry: Registry, backbone: Backbone, dataset: ConceptDataset, config: WatermarkConfig, cache: LatentCache | None
) -> WatermarkObjective:
    """Return the calibrated objective."""
    vae, scheduler = backbone.pipeline.vae, backbone.pipeline.scheduler
    objective = WatermarkObjective(registry, vae=vae, scheduler=scheduler, config=config, autocast=backbone.autocast)
    if cache and config.strength:
        indices = dataset.sample_stratified(_CALIBRATION_SAMPLE_COUNT)
        objective.calibrate(cache.encode(dataset.load_batch(indices, backbone.size, backbone.channels).to(vae.device)))
    return objective
