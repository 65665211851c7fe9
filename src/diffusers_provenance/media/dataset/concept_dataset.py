"""Images or audio, each with its concepts and caption, loaded as tensors of a model's input size."""

import hashlib
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast, override

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ...core import Label, UnreadableFile, get_concept_names, track_progress
from ...runtime import map_ordered
from ..audio import blocks, spectrograms
from ..audio.reading import AudioStream, Samples, load_audio
from ..image.reading import DecodedImage, load_image
from ..inputs import open_input
from ..tables.categorical import log_counts

logger = logging.getLogger(__name__)

_MAX_CACHE_BYTES = 1 << 30
_QUANTIZED_CROP_STRIDE = 128  # in spectrogram frames

Size = tuple[int, ...]  # `(height, width)`, `(frames, mels)` or `(samples,)`
Locator = Callable[[int], tuple[Path | bytes, str | None]]  # a row's file, and its name in error messages


@dataclass(frozen=True)
class ConceptDataset(ABC):
    """Samples that are decoded on demand.

    Attributes:
        combinations: The distinct labels. Sample `i` has the concepts `combinations[labels[i]]`.
        labels: Each sample's index into `combinations`.
        rows: Each sample's row in the data source.
        locate: Returns a row's encoded file.
        captions: Each row's caption, if there are any.
    """

    modality: ClassVar[str]
    plural: ClassVar[str]
    decode: ClassVar[Callable[..., DecodedImage | AudioStream]]

    combinations: list[Label]
    labels: NDArray[np.int64]
    rows: NDArray[np.int64]
    locate: Locator
    captions: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def concepts(self) -> list[str]:
        """The name of every concept."""
        return get_concept_names(self.combinations)

    def get_label(self, index: int) -> Label:
        """Return the concepts of a sample."""
        return self.combinations[self.labels[index]]

    def get_caption(self, index: int) -> str:
        """Return the caption of a sample, which may be empty."""
        return self.captions[self.rows[index]] if self.captions else ""

    @cached_property
    def groups(self) -> list[NDArray[np.intp]]:
        """The sample indices of each combination."""
        counts = np.bincount(self.labels, minlength=len(self.combinations))
        return np.split(np.argsort(self.labels, kind="stable"), np.cumsum(counts)[:-1])

    @cached_property
    def pooled(self) -> list[NDArray[np.intp]]:
        """All sample indices as one group, for an unconditional model."""
        return [np.arange(len(self))]

    def count_by_concept(self) -> dict[str, int]:
        """Return the number of samples that have each concept."""
        counts = dict.fromkeys(self.concepts, 0)
        for label, group in zip(self.combinations, self.groups, strict=True):
            for name in label:
                counts[name] += len(group)
        return counts

    def log_concept_counts(self) -> None:
        """Log the size of the data set and of each concept."""
        logger.info(f"{len(self):,} {self.plural} of {len(self.concepts):,} concept{'s' * (len(self.concepts) > 1)}:")
        log_counts(self.count_by_concept())

    def hash_labels(self) -> str:
        """Return a digest of the labels and captions. Checkpoints store it."""
        data = repr([self.combinations, self.captions]).encode() + self.labels.tobytes()
        return hashlib.sha256(data).hexdigest()[:16]

    def hash_sample(self, index: int) -> str:
        """Return a digest of a sample's encoded file, independent of its path."""
        with open_input(self.locate(int(self.rows[index]))[0]) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def hash_contents(self) -> str:
        """Return a digest of the encoded files in order, independent of their paths. Unreadable files are skipped."""
        digest = hashlib.sha256()
        for index in track_progress(range(len(self)), f"Hashing {self.plural}"):
            with suppress(OSError, UnreadableFile):
                digest.update(self.hash_sample(index).encode())
        return digest.hexdigest()[:16]

    def sample_stratified(self, count: int) -> list[int]:
        """Return up to `count` sample indices, deterministically, spread over the labels as evenly as possible."""
        random, ranks = np.random.default_rng(0), np.empty(len(self))
        for group in self.groups:
            ranks[group] = random.permutation(len(group))
        return np.argsort(ranks, kind="stable")[:count].tolist()

    def load_sample(self, index: int) -> Any:
        """Decode a sample at its original size, as a `DecodedImage` or an `AudioStream`."""
        source, name = self.locate(int(self.rows[index]))
        return type(self).decode(source, name=name)

    @abstractmethod
    def measure_sample(self, index: int, size: Size) -> Size:
        """Decode a sample for crops of `size`, and return its size before any resizing, or raise `UnreadableFile`."""

    @abstractmethod
    def get_crop_margins(self, source_size: Size, size: Size) -> Size:
        """Return how much a preprocessed sample of `source_size` exceeds `size` along each axis."""

    @abstractmethod
    def get_crop_corner(self, margins: Size, crop_offset: float, quantize_offset: bool) -> Size:
        """Return the first index of a crop along each axis. The other arguments are those of `load_tensor`."""

    @abstractmethod
    def load_tensor(
        self, index: int, size: Size, channels: int = 3, crop_offset: float = 0.5, *, quantize_offset: bool = False
    ) -> Tensor:
        """Return a sample as `(channels, *size)`.

        Args:
            index: The sample.
            size: The size of the crop.
            channels: 1 or 3 for an image, and any number for a waveform. A spectrogram always has 1.
            crop_offset: The position of the crop, from 0 to 1.
            quantize_offset: Round the position to a few values, so that cached latents are reused.
        """

    def load_batch(self, indices: Sequence[int], size: Size, channels: int = 3) -> Tensor:
        """Return the centre crops of several samples as `(len(indices), channels, *size)`."""
        return torch.stack([self.load_tensor(index, size, channels) for index in indices])

    def load_references(self, indices: Sequence[int], size: Size, channels: int) -> Tensor:
        """Like `load_batch`, in the representation in which generated files are measured."""
        return self.load_batch(indices, size, channels)

    def check_readable(self, size: Size) -> list[Size]:
        """Decode every sample before a long job starts, and return the size of each before any resizing.

        Raises:
            UnreadableFile: It names the samples that cannot be decoded.
        """

        def measure_sample(index: int) -> Size | str:
            try:
                return self.measure_sample(index, size)
            except UnreadableFile as error:
                return str(error)

        results = [*track_progress(map_ordered(measure_sample, range(len(self))), f"Checking {self.plural}", len(self))]
        if errors := [result for result in results if isinstance(result, str)]:
            summary = f"{len(errors):,} of {len(self):,} {self.plural} are unreadable:"
            raise UnreadableFile("\n  ".join([summary, *errors[:50]]))
        return cast(list[Size], results)


@dataclass(frozen=True)
class PreprocessedDataset(ConceptDataset):
    """Samples with two axes, which are cropped from a compact form that is kept in memory while there is space."""

    _cache: dict[tuple[int, Size], Tensor] = field(default_factory=dict, init=False, repr=False)
    _cached_bytes: list[int] = field(default_factory=lambda: [0], init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cache: each tensor that is sent to a data loader's worker would use a file descriptor."""
        return vars(self) | {"_cache": {}, "_cached_bytes": [0]}

    @abstractmethod
    def _preprocess(self, sample: Any, size: Size) -> Tensor:
        """Return a compact tensor that contains every crop of `size`."""

    @abstractmethod
    def _get_source_size(self, sample: Any, preprocessed: Tensor) -> Size:
        """Return the size of a sample before any resizing."""

    @abstractmethod
    def _convert(self, crop: Tensor, channels: int) -> Tensor:
        """Convert a crop of a result of `_preprocess` to a result of `load_tensor`."""

    def _store_preprocessed(self, index: int, size: Size, x: Tensor) -> Tensor:
        """Cache `x`, because decoding a file can take longer than a training step."""
        if self._cached_bytes[0] + x.nbytes < _MAX_CACHE_BYTES:
            self._cache[index, size] = x
            self._cached_bytes[0] += x.nbytes + 1024
        return x

    @override
    def measure_sample(self, index: int, size: Size) -> Size:
        x = self._preprocess(sample := self.load_sample(index), size)
        return self._get_source_size(sample, self._store_preprocessed(index, size, x))

    @override
    def load_tensor(
        self, index: int, size: Size, channels: int = 3, crop_offset: float = 0.5, *, quantize_offset: bool = False
    ) -> Tensor:
        if (x := self._cache.get((index, size))) is None:
            x = self._store_preprocessed(index, size, self._preprocess(self.load_sample(index), size))
        top, left = self.get_crop_corner((x.shape[-2] - size[0], x.shape[-1] - size[1]), crop_offset, quantize_offset)
        return self._convert(x[..., top : top + size[0], left : left + size[1]], channels)


class ImageDataset(PreprocessedDataset):
    """Images in [0, 1], resized to just cover the requested size and then cropped."""

    modality, plural, decode = "image", "images", load_image

    @override
    def _preprocess(self, sample: DecodedImage, size: Size) -> Tensor:
        x = sample.composited_pixels
        margins = self.get_crop_margins(self._get_source_size(sample, x), size)
        shape = [side + margin for side, margin in zip(size, margins, strict=True)]
        if list(x.shape[2:]) != shape:
            x = F.interpolate(x, shape, mode="bicubic", antialias=True).clamp(0, 1)
        return (255 * x[0]).round().byte()

    @override
    def _get_source_size(self, sample: DecodedImage, preprocessed: Tensor) -> Size:
        return sample.pixels.shape[2], sample.pixels.shape[3]

    @override
    def get_crop_margins(self, source_size: Size, size: Size) -> Size:
        scale = max(size[0] / source_size[0], size[1] / source_size[1])
        return max(round(source_size[0] * scale) - size[0], 0), max(round(source_size[1] * scale) - size[1], 0)

    @override
    def get_crop_corner(self, margins: Size, crop_offset: float, quantize_offset: bool) -> Size:
        crop_offset = round(2 * crop_offset) / 2 if quantize_offset else crop_offset
        return round(crop_offset * margins[0]), round(crop_offset * margins[1])

    @override
    def _convert(self, crop: Tensor, channels: int) -> Tensor:
        x = crop / 255
        return x.mean(dim=0, keepdim=True) if channels == 1 else x.expand(3, -1, -1).contiguous()


class AudioDataset(PreprocessedDataset):
    """Log-mel spectrograms of peak-normalised audio, padded with silence to the requested length."""

    modality, plural, decode = "audio", "audio files", load_audio

    @override
    def _preprocess(self, sample: AudioStream, size: Size) -> Tensor:
        peak = 0.0

        def iter_chunks() -> Iterator[Samples]:
            nonlocal peak
            for chunk in sample.iter_chunks():
                peak = max(peak, float(np.abs(chunk.mean(axis=0)).max(initial=0)))
                yield chunk

        mel = blocks.compute_stream_log_mel(replace(sample, iter_chunks=iter_chunks))
        if not peak:
            raise UnreadableFile(f"{sample.source if isinstance(sample.source, Path) else 'an audio file'} is silent")
        mel = spectrograms.apply_log_gain(mel, math.log(0.5 / peak))  # as AudioLDM does
        return F.pad(mel, (0, 0, 0, max(size[0] - len(mel), 0)), value=spectrograms.SILENCE).half()

    @override
    def _get_source_size(self, sample: AudioStream, preprocessed: Tensor) -> Size:
        return preprocessed.shape[0], preprocessed.shape[1]

    @override
    def get_crop_margins(self, source_size: Size, size: Size) -> Size:
        return max(source_size[0] - size[0], 0), 0

    @override
    def get_crop_corner(self, margins: Size, crop_offset: float, quantize_offset: bool) -> Size:
        stride = _QUANTIZED_CROP_STRIDE if quantize_offset else 1
        return stride * round(crop_offset * (margins[0] // stride)), 0

    @override
    def _convert(self, crop: Tensor, channels: int) -> Tensor:
        return crop[None].float()
