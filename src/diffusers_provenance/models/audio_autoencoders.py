"""A common interface to audio autoencoders, whether they encode a waveform or a log-mel spectrogram."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, override

import torch
from torch import Tensor

from ..core import ProvenanceError
from ..media.audio import spectrograms
from ..media.audio.spectrograms import HOP_LENGTH, SAMPLING_RATE
from ..runtime import get_default_device
from .autoencoders import AutoencoderAdapter, find_latent_space

# Flat up to the highest mel band, like the filter with which files are resampled.
_RESAMPLING_OPTIONS = {"lowpass_filter_width": 64, "rolloff": 0.95, "resampling_method": "sinc_interp_kaiser"}


class AudioAutoencoderAdapter(AutoencoderAdapter, ABC):
    """Converts between audio and normalised latents, whose third axis is time.

    `encode` and `decode` take and return the model's own representation, without changing its value range. The other
    methods are the same for every model. `create_audio_autoencoder` selects the subclass.

    Attributes:
        latent_ndim: The number of axes of a batch of latents.
    """

    latent_ndim: ClassVar[int]
    _gain, _offset = 1, 0

    @property
    @abstractmethod
    def sampling_rate(self) -> int:
        """The sampling rate of the model's waveforms, in Hz."""

    @property
    @abstractmethod
    def hop_length(self) -> int:
        """The number of waveform samples for each latent frame."""

    @property
    def frame_rate(self) -> float:
        """The number of latent frames per second."""
        return self.sampling_rate / self.hop_length

    @abstractmethod
    def encode_waveform(self, waveforms: Tensor) -> Tensor:
        """Encode `(batch, channels, samples)` at `sampling_rate`, mono or stereo. A last partial frame is dropped."""

    @abstractmethod
    def decode_waveform(self, latents: Tensor) -> Tensor:
        """Decode to `(batch, channels, samples)` at `sampling_rate`, without clipping."""

    @abstractmethod
    def convert_to_log_mel(self, samples: Tensor) -> Tensor:
        """Convert an input of `encode` differentiably to log-mel spectrograms `(batch, 1, frames, 64)` at 100 Hz."""

    def decode_log_mel(self, latents: Tensor) -> Tensor:
        """Decode differentiably to log-mel spectrograms `(batch, 1, frames, 64)` at 100 frames per second."""
        return self.convert_to_log_mel(self.decode(latents))

    def _crop_to_frames(self, waveforms: Tensor) -> Tensor:
        return waveforms[..., : waveforms.shape[-1] // self.hop_length * self.hop_length]


class MelAutoencoderAdapter(AudioAutoencoderAdapter):
    """AudioLDM's autoencoder: log-mel spectrograms `(batch, 1, frames, bands)` and latents with the same axes."""

    latent_ndim = 4

    @property
    @override
    def sampling_rate(self) -> int:
        return SAMPLING_RATE

    @property
    @override
    def hop_length(self) -> int:
        return HOP_LENGTH * self.stride

    @override
    def encode_waveform(self, waveforms: Tensor) -> Tensor:
        return self.encode(_compute_mixdown_log_mel(self._crop_to_frames(waveforms), SAMPLING_RATE))

    @override
    def decode_waveform(self, latents: Tensor) -> Tensor:
        """Use Griffin-Lim, since a vocoder is not part of the autoencoder."""
        mels = self.decode(latents)[:, 0]
        return torch.stack([spectrograms.invert_log_mel(mel, len(mel) * HOP_LENGTH) for mel in mels])[:, None]

    @override
    def convert_to_log_mel(self, samples: Tensor) -> Tensor:
        return samples


class WaveformAutoencoderAdapter(AudioAutoencoderAdapter):
    """An autoencoder of waveforms `(batch, channels, samples)`, with latents `(batch, channels, frames)`."""

    latent_ndim, _takes_waveforms = 3, True

    @classmethod
    @override
    def for_inference(cls, model: Any, device: torch.device | None = None) -> Self:
        """Keep float32: on a CPU, these long convolutions are far slower in bfloat16."""
        return cls(model.eval().float().to(device or get_default_device()))

    @property
    @override
    def sampling_rate(self) -> int:
        return int(self.model.config.sampling_rate)

    @property
    @override
    def hop_length(self) -> int:
        return self.stride

    @override
    def encode_waveform(self, waveforms: Tensor) -> Tensor:
        if waveforms.shape[1] != self.channels:
            waveforms = waveforms.mean(dim=1, keepdim=True).expand(-1, self.channels, -1)
        return self.encode(self._crop_to_frames(waveforms))

    @override
    def decode_waveform(self, latents: Tensor) -> Tensor:
        return self.decode(latents)

    @override
    def convert_to_log_mel(self, samples: Tensor) -> Tensor:
        return _compute_mixdown_log_mel(samples, self.sampling_rate)


def create_audio_autoencoder(model: Any, *, autocast: bool = False) -> AudioAutoencoderAdapter:
    """Wrap an audio model's `vae`. The arguments are those of `AutoencoderAdapter`.

    Raises:
        ProvenanceError: If `model` is not a supported autoencoder of waveforms or of spectrograms.
    """
    if find_latent_space(model).takes_waveforms:
        return WaveformAutoencoderAdapter(model, autocast=autocast)
    if (autoencoder := MelAutoencoderAdapter(model, autocast=autocast)).channels != 1:
        raise ProvenanceError("this is not an audio model: its autoencoder does not take spectrograms or waveforms")
    return autoencoder


def _compute_mixdown_log_mel(waveforms: Tensor, sampling_rate: int) -> Tensor:
    """Frame `i` is centred on `i / 100` seconds. The frame that is centred on the end is dropped."""
    resample = spectrograms.import_torchaudio_functional().resample
    with torch.autocast(waveforms.device.type, enabled=False):
        samples = resample(waveforms.mean(dim=1), sampling_rate, SAMPLING_RATE, **_RESAMPLING_OPTIONS)
        mel = spectrograms.compute_log_mel(spectrograms.compute_stft(samples) + 1e-12)  # a zero has no gradient
    return mel[:, None, : samples.shape[-1] // HOP_LENGTH]
