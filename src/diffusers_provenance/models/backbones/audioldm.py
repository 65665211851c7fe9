"""AudioLDM and AudioLDM 2, whose training samples are log-mel spectrograms."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import override

import torch
from torch import Tensor

from ...core import ProvenanceError
from ...media.audio import spectrograms
from ..audio_autoencoders import MelAutoencoderAdapter
from .base import Tensors
from .unet import UNetBackbone


class AudioLDMBackbone(UNetBackbone):
    """AudioLDM, whose UNet takes a CLAP embedding as its class label."""

    caption_template = "This is a {concept} music piece, {text}"  # from the DualMark paper
    autoencoder_class = MelAutoencoderAdapter

    @override
    def check_pipeline(self) -> None:
        # Watermarks are embedded and decoded in AudioLDM's spectrogram, so the model must generate that one.
        config = self.pipeline.vocoder.config
        actual = config.sampling_rate, math.prod(config.upsample_rates), config.model_in_dim
        if actual != (expected := (spectrograms.SAMPLING_RATE, spectrograms.HOP_LENGTH, spectrograms.MEL_BAND_COUNT)):
            raise ProvenanceError(f"the vocoder's rate, hop and bands must be AudioLDM's {expected}, got {actual}")
        super().check_pipeline()

    @override
    def set_resolution(self, resolution: int) -> None:
        """Set the length in frames, rounded up to one that the UNet can downsample."""
        multiple = self.size_multiple
        self.pipeline.set_sample_size(multiple * math.ceil(resolution / self.latent_transform.stride / multiple))

    @override
    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        return {"class_labels": self.pipeline.embed_prompts(prompts)}

    @override
    def get_forward_kwargs(self, conditioning: Tensors) -> dict[str, object]:
        return {"encoder_hidden_states": None, **conditioning}

    @override
    def simulate_output_file(self, latents: Tensor) -> Tensor:
        """Include the vocoder, which degrades the watermark most in the paper."""
        mel = self.latent_transform.decode(latents)
        spectrum = spectrograms.compute_stft(self.pipeline.mel_spectrogram_to_waveform(mel))
        return spectrograms.compute_log_mel(spectrum)[:, None, : mel.shape[2]].to(mel.device)


class AudioLDM2Backbone(AudioLDMBackbone):
    """AudioLDM 2, whose UNet attends to T5's states and to those that a language model generates."""

    @cached_property
    def _encode_prompt(self) -> Callable[[str, torch.device], tuple[Tensor, Tensor, Tensor]]:
        # A prompt takes eight passes through the language model, and most data sets have few distinct captions.
        return lru_cache(maxsize=1024)(lambda prompt, device: self.pipeline.encode_prompt(prompt, device, 1, False))

    @override
    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        names = "encoder_hidden_states_1", "encoder_attention_mask_1", "encoder_hidden_states"
        results = (self._encode_prompt(prompt, self.pipeline.text_encoder.device) for prompt in prompts)
        return self.collate_conditioning([dict(zip(names, result, strict=True)) for result in results])
