"""Qwen-Image."""

from typing import override

import torch
from torch import Tensor

from .base import Tensors
from .transformer import TransformerBackbone


class QwenImageBackbone(TransformerBackbone):
    """Qwen-Image, whose prompt embeddings vary in length and have an attention mask."""

    packing_size = 2
    max_sequence_length = 512
    counts_from_center = True

    @override
    def run_text_encoders(self, prompts: list[str], device: torch.device) -> Tensors:
        states, mask = self.pipeline.encode_prompt(prompts, device, max_sequence_length=self.max_sequence_length)
        # The pipeline omits a mask of ones, but `collate_conditioning` may pad these states later.
        mask = torch.ones(states.shape[:2], dtype=torch.long, device=device) if mask is None else mask
        return {"encoder_hidden_states": states, "encoder_hidden_states_mask": mask}

    @override
    def get_forward_kwargs(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> dict[str, object]:
        shapes = [[(1, *self.get_grid_size(noisy.shape[-2:]))]] * len(noisy)
        return {"timestep": timesteps / 1000, "guidance": self.get_guidance(timesteps), "img_shapes": shapes}

    @property
    @override
    def unused_prefixes(self) -> tuple[str, ...]:
        # The last block updates the text tokens, which nothing reads.
        return tuple(self.head_prefixes[0] + name for name in ("attn.to_add_out.", "txt_mlp."))
