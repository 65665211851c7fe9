"""What the text-to-image transformers share: flow matching, patches, a head of one block, and LoRA files."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from diffusers.pipelines.flux.pipeline_flux import calculate_shift

from ...core import ProvenanceError
from ..schedules import FlowMatchingSchedule
from .base import Backbone, Tensors

_SHIFT_SETTINGS = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")


class TransformerBackbone(Backbone):
    """A diffusion transformer. Its head is the last block and the output projection.

    The head includes a block because the layers after it cannot distinguish positions. A LoRA adapts the attention
    layers and the head, and is saved as a file.

    Attributes:
        max_sequence_length: The number of text tokens, as in the stock pipeline's default call.
        packing_size: The side of the patches that the caller flattens into tokens, or `None` if the model does so.
    """

    saves_lora_file = True
    max_sequence_length: int
    packing_size: ClassVar[int | None] = None

    @abstractmethod
    def run_text_encoders(self, prompts: list[str], device: torch.device) -> Tensors:
        """Return the result of `encode_prompts`, keyed by the names of the transformer's arguments."""

    def get_forward_kwargs(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> dict[str, object]:
        """Return the transformer's arguments other than the latents and the text conditioning."""
        return {"timestep": timesteps}

    @override
    def check_pipeline(self) -> None:
        config, scheduler = self.denoiser.config, self.pipeline.scheduler
        if not FlowMatchingSchedule.matches_scheduler(scheduler):
            raise ProvenanceError(f"this model needs a flow-matching scheduler, got a {type(scheduler).__name__}")
        expected = self.autoencoder.latent_channels * (self.packing_size or 1) ** 2 if self.autoencoder else None
        if config.in_channels != expected:
            finding = f"the transformer's input must have {expected} channels, got {config.in_channels}"
            raise ProvenanceError(f"{finding}; inpainting and control models cannot be trained")

    @override
    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        device = self.pipeline.text_encoder.device
        with torch.autocast(device.type, torch.bfloat16, self.autocast):
            return self.run_text_encoders(list(prompts), device)

    @override
    def run_denoiser(self, model: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        dtype, size = next(model.parameters()).dtype, self.packing_size
        text_inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in conditioning.items()}
        inputs = F.pixel_unshuffle(noisy, size).flatten(2).transpose(1, 2) if size else noisy
        kwargs = self.get_forward_kwargs(noisy, timesteps.expand(len(noisy)), conditioning)
        output = model(hidden_states=inputs.to(dtype), **text_inputs, **kwargs, return_dict=False)[0].float()
        return F.pixel_shuffle(self.unpack_features(output, noisy.shape[-2:]), size) if size else output

    @override
    def unpack_features(self, features: Tensor, latent_size: Sequence[int]) -> Tensor:
        grid_size = self.get_grid_size(latent_size)
        return features[:, -math.prod(grid_size) :].transpose(1, 2).unflatten(2, grid_size)  # text tokens come first

    def get_grid_size(self, latent_size: Sequence[int]) -> tuple[int, int]:
        """Return the number of rows and columns of tokens."""
        height, width = latent_size
        return height // self.size_multiple, width // self.size_multiple

    def get_guidance(self, timesteps: Tensor) -> Tensor | None:
        """Return the guidance input for each sample, or `None` unless the model is guidance-distilled."""
        is_distilled = self.denoiser.config.guidance_embeds
        return torch.full(timesteps.shape, self.guidance_scale, device=timesteps.device) if is_distilled else None

    @override
    def get_timestep_shift(self, latent_size: Sequence[int]) -> float | None:
        config = self.pipeline.scheduler.config
        if not config.get("use_dynamic_shifting"):
            return None
        mu = self.compute_mu(math.prod(self.get_grid_size(latent_size)))
        return mu if config.get("time_shift_type") == "linear" else math.exp(mu)

    def compute_mu(self, token_count: int) -> float:
        """Return the `mu` that the stock pipeline passes to a scheduler with dynamic shifting."""
        config = self.pipeline.scheduler.config
        return calculate_shift(token_count, *(config[name] for name in _SHIFT_SETTINGS if name in config))

    @property
    @override
    def head_prefixes(self) -> tuple[str, ...]:
        has_single_blocks = bool(getattr(self.denoiser, "single_transformer_blocks", None))
        name = "single_transformer_blocks" if has_single_blocks else "transformer_blocks"
        return f"{name}.{len(getattr(self.denoiser, name)) - 1}.", "norm_out.", "proj_out."

    @property
    @override
    def size_multiple(self) -> int:
        return self.packing_size or int(self.denoiser.config.patch_size)

    @property
    @override
    def lora_target_modules(self) -> list[str]:
        head, unused = self.head_prefixes, self.unused_prefixes
        # PEFT matches suffixes, so the head's `proj_out` also selects that of each single-stream block of FLUX.1.
        return [
            name
            for name, module in self.denoiser.named_modules()
            if isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)
            if ".attn" in name or name.endswith("proj_out") or f"{name}.".startswith(head)
            if not f"{name}.".startswith(unused)
        ]
