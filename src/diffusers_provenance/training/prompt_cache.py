"""Caches the embedding of each caption on disk, so that the text encoders need no memory during training."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from ..core import ProvenanceError, track_progress
from ..models.backbones import Backbone
from ..models.backbones.base import Tensors
from .tensor_cache import TensorCache, hash_tensors

logger = logging.getLogger(__name__)

# Their embeddings depend on settings that the weights do not show, such as the precision, padding and templates.
_PROBE_CAPTIONS = ("", "A caption, 1")


def _hash_encoders(backbone: Backbone) -> str:
    pipeline, names = backbone.pipeline, backbone.text_encoder_names
    weights = [hash_tensors(getattr(pipeline, name).state_dict().values()) for name in names]
    tokenizers = [getattr(component, "tokenizer", component) for component in pipeline.components.values()]
    vocabularies = [(x.get_vocab(), x.model_max_length) for x in tokenizers if isinstance(x, PreTrainedTokenizerBase)]
    probes = [hash_tensors(backbone.encode_prompts([caption]).values()) for caption in _PROBE_CAPTIONS]
    settings = [type(backbone).__name__, getattr(backbone, "max_sequence_length", None)]
    return hashlib.sha256(json.dumps([settings, weights, vocabularies, probes], sort_keys=True).encode()).hexdigest()


class PromptCache:
    """Encodes one caption at a time, so that an embedding does not depend on its batch.

    Args:
        backbone: Its text encoders must be present, on the device and in the precision of the run.
        directory: May be shared with other runs and other models.
        restore_encoders: Loads the text encoders if they were released.
        release_encoders: Frees their memory.
    """

    def __init__(
        self,
        backbone: Backbone,
        directory: Path,
        restore_encoders: Callable[[], None],
        release_encoders: Callable[[], None],
    ) -> None:
        self._backbone, self._restore_encoders, self._release_encoders = backbone, restore_encoders, release_encoders
        self._files = TensorCache(directory, _hash_encoders(backbone))

    def fill(self, captions: Iterable[str]) -> None:
        """Encode the `captions` that are not cached, and release the text encoders.

        Raises:
            ProvenanceError: The embeddings would not fit on the disk.
        """
        self._encode_captions([caption for caption in dict.fromkeys(captions) if caption not in self._files])

    def load(self, captions: Sequence[str]) -> Tensors:
        """Return the conditioning of a batch on the CPU. A caption that is not cached reloads the text encoders."""
        entries = {caption: self._files.load(caption) for caption in set(captions)}
        if missing := [caption for caption, entry in entries.items() if entry is None]:
            self._encode_captions(missing)
            return self.load(captions)
        return self._backbone.collate_conditioning([entries[caption] or {} for caption in captions])

    def _encode_captions(self, captions: Sequence[str]) -> None:
        if captions:
            with torch.random.fork_rng(devices=[]):  # constructing a module advances the generator that dropout uses
                self._restore_encoders()
        for index, caption in enumerate(track_progress(captions, "Caching prompt embeddings")):
            entry = self._files.save(caption, self._backbone.encode_prompts([caption]))
            if index == 0:
                self._check_free_space(len(captions), sum(tensor.nbytes for tensor in entry.values()))
        self._release_encoders()

    def _check_free_space(self, caption_count: int, entry_bytes: int) -> None:
        directory, required_bytes = self._files.directory, caption_count * entry_bytes
        summary = f"{caption_count:,} prompt embeddings take about {required_bytes / 1e6:,.1f} MB"
        if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
            remedy = "pass another --latent_cache_dir, or --no-cache_prompt_embeddings"
            raise ProvenanceError(f"{summary}, but {directory} has {free_bytes / 1e6:,.1f} MB free: {remedy}")
        logger.info(f"{summary} in {directory}.")
