"""Chooses how a run crops and orders its examples, and keeps that choice when the run is resumed."""

import logging

import numpy as np
from accelerate import Accelerator

from ...core import ProvenanceError
from ...media.dataset import ConceptDataset
from ...models.backbones import Backbone
from ..buckets import AspectRatioBuckets, list_bucket_sizes
from ..checkpoints import load_resumed_recipe
from ..distributed import broadcast_json, propagate_errors
from ..latent_cache import hash_samples
from ..stream import SampleStream
from .config import FinetuningConfig

logger = logging.getLogger(__name__)

# Version 2 adds aspect-ratio buckets, SDXL's size conditioning, and image captions with unrelated words.
# Version 3 gives an audio model a decoder that needs no autoencoder.
# A checkpoint's recipe stores the version. One without that key has version 1.
STREAM_VERSION_KEY, LATEST_STREAM_VERSION = "stream version", 3


def get_stream_version(config: FinetuningConfig, accelerator: Accelerator) -> int:
    """Return the version of the main process's checkpoint, or the latest one for a new run."""
    with propagate_errors(accelerator):
        recipe = load_resumed_recipe(config) if accelerator.is_main_process else None
        version = LATEST_STREAM_VERSION if recipe is None else recipe.get(STREAM_VERSION_KEY, 1)
        if version not in range(1, LATEST_STREAM_VERSION + 1):
            raise ProvenanceError(f"the checkpoint has the unknown stream version {version}: upgrade this package")
        if version == 1 and config.method_options.aspect_ratio_buckets:
            raise ProvenanceError("cannot resume with --aspect_ratio_buckets: the checkpoint was trained without them")
    return int(broadcast_json(accelerator, version))


def should_use_buckets(config: FinetuningConfig, backbone: Backbone, stream_version: int) -> bool:
    """Apply the default of `--aspect_ratio_buckets`, which is on for the models that generate at any size."""
    if (requested := config.method_options.aspect_ratio_buckets) is None:
        return stream_version > 1 and backbone.pipeline.is_text_conditioned and config.recipe != "paper"
    if requested and not backbone.autoencoder:
        raise ProvenanceError("--aspect_ratio_buckets needs a latent model, and the base model has no autoencoder")
    return requested


def create_stream(
    config: FinetuningConfig,
    accelerator: Accelerator,
    backbone: Backbone,
    dataset: ConceptDataset,
    *,
    balance_labels: bool,
    use_buckets: bool,
) -> SampleStream:
    """Decode every sample on the main process, and return the same stream on every rank."""
    with propagate_errors(accelerator):
        source_digests = hash_samples(dataset) if caches_latents(config, backbone) else ()
        source_sizes = dataset.check_readable(backbone.size) if accelerator.is_main_process else None
    source_sizes, buckets = broadcast_json(accelerator, source_sizes), None
    if use_buckets:
        sizes = list_bucket_sizes(backbone.size, backbone.latent_transform.stride * backbone.size_multiple)
        batch_size = config.train_batch_size * config.gradient_accumulation_steps * accelerator.num_processes
        buckets = AspectRatioBuckets(sizes, np.array(source_sizes), batch_size)
        if accelerator.is_main_process:
            counts = [f"{count:,} at {width} x {height}" for (height, width), count in buckets.count_by_size().items()]
            logger.info(f"Aspect-ratio buckets: {', '.join(counts)}.")
    return SampleStream(
        dataset,
        backbone.size,
        backbone.channels,
        config.seed,
        balance_labels,
        center_crop=config.center_crop,
        random_flip=config.method_options.random_flip,
        quantize_offset=caches_latents(config, backbone),
        source_sizes=source_sizes,
        buckets=buckets,
        source_digests=source_digests,
    )


def caches_latents(config: FinetuningConfig, backbone: Backbone) -> bool:
    """Return whether the run has latents to cache. The paper's recipe watermarks each sample before it is encoded."""
    return bool(backbone.autoencoder) and config.recipe != "paper"
