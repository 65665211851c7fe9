"""What the families of `DualMarkAudioPipeline` that generate a log-mel spectrogram share: the vocoder."""

import math
from types import SimpleNamespace
from typing import Any, ClassVar, override

import torch
from torch import Tensor

from ..media.audio.spectrograms import HOP_LENGTH, MEL_BAND_COUNT, SAMPLING_RATE, invert_log_mel
from ..models.audio_autoencoders import MelAutoencoderAdapter, create_audio_autoencoder
from .base import format_instruction
from .dualmark import DualMarkAudioPipeline
from .families import AUDIO


class GriffinLim:
    """A vocoder without weights that replaces `SpeechT5HifiGan`, also in stock pipelines, at lower audio quality."""

    config = SimpleNamespace(sampling_rate=SAMPLING_RATE, upsample_rates=(HOP_LENGTH,), model_in_dim=MEL_BAND_COUNT)

    def __call__(self, mels: Tensor) -> Tensor:
        """Convert log-mel spectrograms `(batch, frames, bands)` to waveforms `(batch, samples)`."""
        with torch.autocast(mels.device.type, enabled=False):
            return torch.stack([invert_log_mel(mel, len(mel) * HOP_LENGTH) for mel in mels.float()])


class MelPipeline(DualMarkAudioPipeline):
    """AudioLDM and AudioLDM 2. `sample_shape` is the default number of frames, and the number of bands."""

    _optional_components: ClassVar[list[str]] = ["vocoder"]

    @override
    def register_modules(self, **components: Any) -> None:
        if isinstance(components.get("vocoder"), GriffinLim):
            components["vocoder"] = None
        super().register_modules(**components)
        if "vocoder" in components and self.vocoder is None:
            object.__setattr__(self, "vocoder", GriffinLim())  # `setattr` would register it as a component to save
        if components.get("vae") is not None:
            create_audio_autoencoder(self.vae)  # raises for an image model's

    @override
    def _update_index(self, index: dict[str, Any]) -> dict[str, Any]:
        if isinstance(self.vocoder, GriffinLim):
            # Diffusers skips the lookup of this class in its module `audioldm2` if the caller passes `vocoder`.
            index["vocoder"] = ["audioldm2", format_instruction("GriffinLim", AUDIO)]
        return super()._update_index(index)

    @property
    @override
    def sampling_rate(self) -> int:
        return int(self.vocoder.config.sampling_rate)

    @property
    @override
    def sample_shape(self) -> tuple[int, int]:
        return self.denoiser.config.sample_size * MelAutoencoderAdapter(self.vae).stride, MEL_BAND_COUNT

    @property
    @override
    def default_duration(self) -> float:
        return self.sample_shape[0] * math.prod(self.vocoder.config.upsample_rates) / self.sampling_rate

    @override
    def _get_duration_kwargs(self, seconds: float) -> dict[str, float]:
        return {"audio_length_in_s": seconds}
