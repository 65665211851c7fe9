"""Sana and Sana 1.5."""

import inspect
from typing import override

import torch
from torch import Tensor, nn
lazy from diffusers import SanaPipeline

from .base import Tensors
from .transformer import TransformerBackbone


class SanaBackbone(TransformerBackbone):
    """Sana. A prompt follows the stock pipeline's default instruction, unless it is the empty negative prompt."""

    max_sequence_length = 300

    @override
    def run_text_encoders(self, prompts: list[str], device: torch.device) -> Tensors:
        return self.collate_conditioning([self._encode_prompt(prompt, device) for prompt in prompts])

    def _encode_prompt(self, prompt: str, device: torch.device) -> Tensors:
        instruction = inspect.signature(SanaPipeline.__call__).parameters["complex_human_instruction"].default
        states, mask, _, _ = self.pipeline.encode_prompt(
            prompt,
            do_classifier_free_guidance=False,
            device=device,
            max_sequence_length=self.max_sequence_length,
            complex_human_instruction=instruction if prompt else None,
        )
        return {"encoder_hidden_states": states, "encoder_attention_mask": mask}

    @override
    def get_forward_kwargs(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> dict[str, object]:
        return {"timestep": timesteps * self.denoiser.config.timestep_scale}

    @override
    def run_denoiser(self, model: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        # A model with a learned variance has twice the output channels.
        return super().run_denoiser(model, noisy, timesteps, conditioning)[:, : noisy.shape[1]]
