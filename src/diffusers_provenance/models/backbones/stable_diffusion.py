"""Stable Diffusion and SDXL. Their pipelines encode the prompts, so that training and sampling use the same code."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn

from ...runtime import copy_to_device
from .base import Tensors
from .unet import UNetBackbone

_ATTENTION_SUFFIXES = (".to_q", ".to_k", ".to_v", ".to_out.0")


class StableDiffusionBackbone(UNetBackbone):
    """Stable Diffusion 1 and 2. A LoRA adapts the attention layers and the head, and is saved as a file."""

    saves_lora_file = True

    @property
    @override
    def lora_target_modules(self) -> list[str]:
        names, head = super().lora_target_modules, self.head_prefixes
        return [name for name in names if name.endswith(_ATTENTION_SUFFIXES) or f"{name}.".startswith(head)]

    @override
    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        device = self.pipeline.text_encoder.device
        with torch.autocast(device.type, torch.bfloat16, self.autocast):
            states, _ = self.pipeline.encode_prompt(list(prompts), device, 1, do_classifier_free_guidance=False)
        return {"encoder_hidden_states": states}


class SDXLBackbone(StableDiffusionBackbone):
    """Stable Diffusion XL."""

    @override
    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        device = self.pipeline.text_encoder_2.device
        with torch.autocast(device.type, torch.bfloat16, self.autocast):
            states, _, pooled, _ = self.pipeline.encode_prompt(list(prompts), None, device, 1, False)
        if self.pipeline.config.force_zeros_for_empty_prompt:
            mask = torch.tensor([bool(prompt) for prompt in prompts], device=device)
            states, pooled = states * mask[:, None, None], pooled * mask[:, None]
        return {"encoder_hidden_states": states, "text_embeds": pooled}

    @override
    def encode_sizes(self, original_sizes: Tensor, crop_offsets: Tensor) -> Tensors:
        return {"source_ids": torch.cat([original_sizes, crop_offsets], dim=1)}

    @override
    def run_denoiser(self, model: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        size = [side * self.latent_transform.stride for side in noisy.shape[-2:]]
        # The pipeline's default is an uncropped image of the generated size. Bfloat16 would round these values.
        time_ids = copy_to_device(torch.tensor([[*size, 0, 0, *size]] * len(noisy)).float(), noisy.device)
        if "source_ids" in conditioning:
            time_ids[:, :4] = conditioning["source_ids"]
        return super().run_denoiser(model, noisy, timesteps, conditioning | {"time_ids": time_ids})

    @override
    def get_forward_kwargs(self, conditioning: Tensors) -> dict[str, object]:
        added = {name: conditioning[name] for name in ("text_embeds", "time_ids")}
        return {"encoder_hidden_states": conditioning["encoder_hidden_states"], "added_cond_kwargs": added}
