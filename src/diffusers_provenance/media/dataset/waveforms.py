"""Audio as the training data of a model that encodes waveforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, override

import numpy as np
import torch
from torch import Tensor

from ...core import UnreadableFile
from ..audio.blocks import compute_stream_log_mel, resample
from ..audio.reading import AudioStream, Samples, load_audio
from .concept_dataset import ConceptDataset, Size


@dataclass(frozen=True)
class WaveformDataset(ConceptDataset):
    """Excerpts `(channels, samples)` at the recording's level, padded with silence. A size is `(samples,)`.

    A recording is decoded up to the end of each excerpt, and is never entirely in memory. Its channels are kept if the
    model has as many, and otherwise their mean is copied to each of the model's.

    Attributes:
        sampling_rate: The model's, to which every recording is resampled.
    """

    modality, plural, decode = "audio", "audio files", load_audio

    sampling_rate: int = field(kw_only=True)
    _source_sizes: dict[int, Size] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_dataset(cls, dataset: ConceptDataset, sampling_rate: int) -> Self:
        """Return the files and the annotations of an audio `dataset` as waveforms."""
        annotations = dataset.combinations, dataset.labels, dataset.rows, dataset.locate, dataset.captions
        return cls(*annotations, sampling_rate=sampling_rate)

    @override
    def measure_sample(self, index: int, size: Size) -> Size:
        if index not in self._source_sizes:
            audio, length, is_silent = self.load_sample(index), 0, True
            for chunk in audio.iter_chunks():
                length, is_silent = length + chunk.shape[1], is_silent and not chunk.any()
            if is_silent:
                raise UnreadableFile(f"{audio.source if isinstance(audio.source, Path) else 'an audio file'} is silent")
            self._source_sizes[index] = (length * self.sampling_rate // audio.rate,)
        return self._source_sizes[index]

    @override
    def get_crop_margins(self, source_size: Size, size: Size) -> Size:
        return (max(source_size[0] - size[0], 0),)

    @override
    def get_crop_corner(self, margins: Size, crop_offset: float, quantize_offset: bool) -> Size:
        stride = self.sampling_rate if quantize_offset else 1  # whole seconds, as a model's timing conditioning has
        return (stride * round(crop_offset * (margins[0] // stride)),)

    @override
    def load_tensor(
        self, index: int, size: Size, channels: int = 2, crop_offset: float = 0.5, *, quantize_offset: bool = False
    ) -> Tensor:
        margins = self.get_crop_margins(self.measure_sample(index, size), size)
        (start,), audio = self.get_crop_corner(margins, crop_offset, quantize_offset), self.load_sample(index)
        ratio = audio.rate / self.sampling_rate
        samples = _read_excerpt(audio, round(start * ratio), math.ceil(size[0] * ratio))
        samples = samples if len(samples) == channels else samples.mean(axis=0, keepdims=True)
        excerpt = torch.from_numpy(resample(samples, audio.rate, self.sampling_rate)[:, : size[0]])
        return excerpt.clamp(-1, 1).expand(channels, -1).contiguous()

    @override
    def load_references(self, indices: Sequence[int], size: Size, channels: int) -> Tensor:
        """Return log-mel spectrograms, as which generated audio is measured."""
        excerpts = (self.load_tensor(index, size, channels).numpy() for index in indices)
        streams = (AudioStream.from_samples(excerpt, self.sampling_rate) for excerpt in excerpts)
        return torch.stack([compute_stream_log_mel(stream)[None] for stream in streams])


def _read_excerpt(audio: AudioStream, start: int, length: int) -> Samples:
    """Return `length` samples from `start` on, with zeros after the end of `audio`."""
    excerpt, offset = np.zeros((audio.channels, length), np.float32), -start
    for chunk in audio.iter_chunks():
        if offset >= length:
            break
        part = chunk[:, max(-offset, 0) : length - offset]
        excerpt[:, max(offset, 0) : max(offset, 0) + part.shape[1]] = part
        offset += chunk.shape[1]
    return excerpt
