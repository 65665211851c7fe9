"""Caches the latents of each crop on disk, so that a training step needs neither the sample nor the autoencoder."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from ..core import ProvenanceError, UnreadableFile, track_progress
from ..media.dataset import ConceptDataset
from ..models.autoencoders import AutoencoderAdapter
from ..runtime import map_ordered
from .stream import Example, SampleStream
from .tensor_cache import TensorCache, hash_tensors


def hash_samples(dataset: ConceptDataset) -> list[str]:
    """Return the digest of each file, or an empty string if it is unreadable. Call this before any file is decoded."""

    def hash_sample(index: int) -> str:
        with suppress(OSError, UnreadableFile):
            return dataset.hash_sample(index)
        return ""

    return [*track_progress(map_ordered(hash_sample, range(len(dataset))), f"Hashing {dataset.plural}", len(dataset))]


def _describe_encoder(autoencoder: AutoencoderAdapter) -> str:
    """Covers every weight: `AutoencoderAdapter.fingerprint` rounds a few of them, and can miss a fine-tune."""
    model = autoencoder.model
    # Unset values are omitted, since pipelines store the absence of a shift as `None` or as 0.
    config = {name: value for name, value in model.config.items() if value and not name.startswith("_")}
    weights = hash_tensors(tensor for name, tensor in model.state_dict().items() if not name.startswith("decoder."))
    types = [type(autoencoder).__name__, type(model).__name__]
    return json.dumps(
        [*types, autoencoder.fingerprint, autoencoder.describe_precision(), config, weights], sort_keys=True
    )


class LatentCache:
    """Encodes one sample at a time: a batch would round differently, and a resumed run must be exact.

    An example's key is the digest of its file's bytes when the run started, and the geometry of its crop.

    Args:
        autoencoder: On the device and in the precision that it keeps for the cache's lifetime.
        directory: May be shared with other runs, data sets and autoencoders.
        stream: The source of the examples. It needs `source_sizes` and `source_digests`.
    """

    def __init__(self, autoencoder: AutoencoderAdapter, directory: Path, stream: SampleStream) -> None:
        self._autoencoder, self._stream = autoencoder, stream
        self._files = TensorCache(directory, _describe_encoder(autoencoder))

    def fill(self, examples: Iterable[Example]) -> None:
        """Encode the crops of `examples` that are not cached.

        Raises:
            ProvenanceError: The file of such a crop has changed since the run started.
        """
        crops = {self._get_key(example): example for example in examples}
        self._encode_crops([example for key, example in crops.items() if key not in self._files])

    def load(self, examples: Sequence[Example]) -> Tensor:
        """Return the latents of `examples` on the CPU, and encode any whose cache file is missing or corrupt."""
        entries = [self._files.load(self._get_key(example)) for example in examples]
        if missing := {example for example, entry in zip(examples, entries, strict=True) if not entry}:
            self._encode_crops(missing)
            return self.load(examples)
        return torch.cat([entry["latent"] for entry in entries if entry])

    def encode(self, samples: Tensor) -> Tensor:
        """Encode a batch that is not part of the stream. Its keys are digests of its values."""
        latents = []
        for sample in track_progress(samples, "Encoding", len(samples)):
            key = f"{sample.dtype} {tuple(sample.shape)} {hash_tensors([sample])}"
            latents.append((self._files.load(key) or self._files.save(key, self._encode_sample(sample)))["latent"])
        return torch.cat(latents).to(samples.device)

    def _get_key(self, example: Example) -> str:
        corner = " ".join(map(str, self._stream.get_crop_corner(example)))
        return f"{self._stream.source_digests[example.sample_index]} {example.size} {corner} {example.is_flipped}"

    def _encode_crops(self, examples: Iterable[Example]) -> None:
        stream, ordered = self._stream, sorted(examples)
        crops = zip(ordered, map_ordered(stream.load_sample, ordered), strict=True)
        progress = track_progress(crops, "Caching latents", len(ordered))
        for index, group in groupby(progress, lambda crop: crop[0].sample_index):
            entries = {self._get_key(example): self._encode_sample(sample) for example, sample in group}
            # Otherwise the latents of one version of the file could be stored under the digest of another.
            if stream.dataset.hash_sample(index) != stream.source_digests[index]:
                source, name = stream.dataset.locate(int(stream.dataset.rows[index]))
                raise ProvenanceError(f"{name or source!s} changed during training: start or resume the run again")
            for key, entry in entries.items():
                self._files.save(key, entry)

    @torch.no_grad()
    def _encode_sample(self, sample: Tensor) -> dict[str, Tensor]:
        return {"latent": self._autoencoder.encode(sample[None].to(self._autoencoder.model.device)).cpu()}
