"""The families of `DualMarkAudioPipeline` whose autoencoder decodes a waveform. They use Diffusers' sampling loops."""

import math
from collections.abc import Mapping
from typing import Any, override

from ..core import ProvenanceError
from .call_defaults import SAMPLE_SHAPE_KEY
from .dualmark import DualMarkAudioPipeline

_ACE_STEP_STOCK_SECONDS = 60


class _WaveformPipeline(DualMarkAudioPipeline):
    """`sample_shape` is the default number of samples, and the unit of `set_sample_size` is a latent frame."""

    @property
    @override
    def sampling_rate(self) -> int:
        return int(self.vae.config.sampling_rate)

    @property
    @override
    def default_duration(self) -> float:
        return self.sample_shape[0] / self.sampling_rate

    @override
    def get_sample_size(self) -> int:
        return int(self.sample_shape[0] // self.vae.hop_length)


class StableAudioMixin(_WaveformPipeline):
    """Stable Audio always generates a window of `sample_shape`, and crops it to `audio_end_in_s`."""

    @property
    @override
    def sample_shape(self) -> tuple[int]:
        return (int(self.denoiser.config.sample_size) * self.vae.hop_length,)  # the public config has a float

    @override
    def _get_duration_kwargs(self, seconds: float) -> dict[str, float]:
        if seconds > self.default_duration:
            limit = math.floor(100 * self.default_duration) / 100
            raise ProvenanceError(f"this model generates at most {limit:g} seconds, got {seconds:g}")
        return {"audio_end_in_s": seconds}


class AceStepMixin(_WaveformPipeline):
    """ACE-Step generates any duration, and by default the one that it was fine-tuned on."""

    @property
    @override
    def sample_shape(self) -> tuple[int]:
        (sample_count,) = self.denoiser.config.get(SAMPLE_SHAPE_KEY, [_ACE_STEP_STOCK_SECONDS * self.sampling_rate])
        return (sample_count,)

    @override
    def set_sample_size(self, size: int | tuple[int, int]) -> None:
        self.denoiser.register_to_config(**{SAMPLE_SHAPE_KEY: [size * self.vae.hop_length]})

    @override
    def _get_duration_kwargs(self, seconds: float) -> dict[str, float]:
        # The stock call fails for fractions such as 2.2, from which it computes two different frame counts.
        return {"audio_duration": math.ceil(seconds)}

    @override
    def get_prompt_kwargs(self, prompts: list[str]) -> dict[str, Any]:
        return {"prompt": prompts, "lyrics": [""] * len(prompts)}  # the stock default fits only one prompt

    @override
    def get_guidance_kwargs(self, guidance_scale: float | None, batch_size: int) -> dict[str, Any]:
        # A turbo model ignores the stock default, with a warning at every call.
        scale = 1.0 if guidance_scale is None and self.is_turbo else guidance_scale
        return super().get_guidance_kwargs(scale, batch_size)

    @override
    def _get_call_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        has_length = any(arguments.get(name) is not None for name in ("src_audio", "audio_codes"))
        defaults = self.get_prompt_kwargs(prompts) if isinstance(prompts := arguments.get("prompt"), list) else {}
        return defaults if has_length else defaults | {"audio_duration": self.default_duration}
