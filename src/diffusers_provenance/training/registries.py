"""Opens, saves and broadcasts the registry of a training run."""

import logging
from pathlib import Path

from accelerate import Accelerator

from ..codecs import Codec
from ..core import ProvenanceError
from ..pipelines.base import check_no_secret_key
from ..registry import Registry, persistence
from .checkpoints import load_resumed_recipe
from .config import Modality, TrainerConfig
from .distributed import broadcast_bytes, propagate_errors
from .outputs import translate_write_errors

logger = logging.getLogger(__name__)

RECIPE_KEY_FIELD = "key"  # the fingerprint, in a checkpoint's recipe


def load_or_create_registry(
    directory: Path, output_directory: Path, modality: Modality, model_id: str | None, codec: Codec | str | None
) -> Registry:
    """Return the registry in `directory`, or else an unsaved new one with `codec`."""
    check_no_secret_key(output_directory)
    if not persistence.is_registry_directory(directory):
        return Registry.create(modality=modality, model_id=model_id or output_directory.resolve().name, codec=codec)
    registry = Registry.from_pretrained(directory)
    if registry.codebook.modality != modality:
        raise ProvenanceError(f"{directory} is a registry for {registry.codebook.modality}, not {modality}")
    if model_id not in (None, registry.codebook.model_id):
        raise ProvenanceError(f"{directory} belongs to {registry.codebook.model_id}, not {model_id}")
    return registry


def select_run_key(registry: Registry, config: TrainerConfig) -> Registry:
    """Return a registry that embeds with the key of the resumed checkpoint, or `registry` for a new run."""
    fingerprint, codebook = (load_resumed_recipe(config) or {}).get(RECIPE_KEY_FIELD), registry.codebook
    if fingerprint == codebook.key_fingerprint or fingerprint not in codebook.key_fingerprints:
        return registry  # loading the checkpoint refuses another registry's key
    status = "compromised" if fingerprint in codebook.compromised_keys else "earlier"
    logger.warning(
        f"The run continues with its checkpoint's {status} key {fingerprint}; a new run uses the newest key."
    )
    return registry.with_key(fingerprint)


def save_registry(registry: Registry, directory: Path) -> None:
    """Save `registry`, and log that it is secret."""
    with translate_write_errors(directory):
        registry.save_pretrained(directory)
    logger.info(f"Keep {directory} secret.")


def broadcast_registry(accelerator: Accelerator, registry: Registry | None) -> Registry:
    """Return the main process's `registry`. The other ranks keep its key in memory only."""
    source = registry if accelerator.is_main_process else None
    with propagate_errors(accelerator):
        data = source.to_bytes() if source and accelerator.num_processes > 1 else b""
    data = broadcast_bytes(accelerator, data)
    with propagate_errors(accelerator):
        return source or Registry.from_bytes(data)
