"""FLUX.1 and FLUX.2, whose rotary embeddings take an id for each token."""

from typing import override

import torch
from diffusers import DiffusionPipeline
from torch import Tensor
lazy from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

from ...core import ProvenanceError
from .base import Tensors
from .transformer import TransformerBackbone

_FLUX2_STEP_COUNT = 50  # the pipelines' default; FLUX.2's shift depends on it


def _create_ids(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the coordinates of each token in a row-major grid of shape `sizes`."""
    return torch.cartesian_prod(*(torch.arange(size, device=device) for size in sizes))


class FluxBackbone(TransformerBackbone):
    """FLUX.1 dev and schnell. The model attends to T5's padding, so `max_sequence_length` affects its output."""

    packing_size = 2

    def __init__(self, pipeline: DiffusionPipeline, *, autocast: bool = False) -> None:
        super().__init__(pipeline, autocast=autocast)
        self.max_sequence_length = min(512, pipeline.tokenizer_2.model_max_length)

    @override
    def check_pipeline(self) -> None:
        super().check_pipeline()
        if self.pipeline.vae.config.get("shift_factor") is None:
            raise ProvenanceError("FluxPipeline needs a number as the autoencoder's shift_factor: set it to 0.0")

    @override
    def run_text_encoders(self, prompts: list[str], device: torch.device) -> Tensors:
        length = self.max_sequence_length
        states, pooled, _ = self.pipeline.encode_prompt(prompts, device=device, max_sequence_length=length)
        return {"encoder_hidden_states": states, "pooled_projections": pooled}

    @override
    def get_forward_kwargs(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> dict[str, object]:
        return {
            "timestep": timesteps / 1000,
            "guidance": self.get_guidance(timesteps),
            "img_ids": _create_ids((1, *self.get_grid_size(noisy.shape[-2:])), noisy.device).float(),
            "txt_ids": torch.zeros(conditioning["encoder_hidden_states"].shape[1], 3, device=noisy.device),
        }


class Flux2Backbone(TransformerBackbone):
    """FLUX.2 dev and klein. The autoencoder's adapter has already merged each 2 x 2 patch into one position."""

    packing_size = 1
    max_sequence_length = 512

    @override
    def run_text_encoders(self, prompts: list[str], device: torch.device) -> Tensors:
        states, _ = self.pipeline.encode_prompt(prompts, device=device, max_sequence_length=self.max_sequence_length)
        return {"encoder_hidden_states": states}

    @override
    def get_forward_kwargs(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> dict[str, object]:
        image_ids = _create_ids((1, *noisy.shape[-2:], 1), noisy.device)
        text_ids = _create_ids((1, 1, 1, conditioning["encoder_hidden_states"].shape[1]), noisy.device)
        return {
            "timestep": timesteps / 1000,
            "guidance": self.get_guidance(timesteps),
            "img_ids": image_ids.expand(len(noisy), -1, -1),
            "txt_ids": text_ids.expand(len(noisy), -1, -1),
        }

    @override
    def compute_mu(self, token_count: int) -> float:
        return compute_empirical_mu(token_count, _FLUX2_STEP_COUNT)
