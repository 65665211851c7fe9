"""Stable Diffusion 3 and 3.5."""

from typing import override

import torch

from .base import Tensors
from .transformer import TransformerBackbone


class StableDiffusion3Backbone(TransformerBackbone):
    """Stable Diffusion 3 and 3.5, with or without the T5 encoder."""

    max_sequence_length = 256
    counts_from_center = True

    @override
    def run_text_encoders(self, prompts: list[str], device: torch.device) -> Tensors:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.max_sequence_length}
        states, _, pooled, _ = self.pipeline.encode_prompt(prompts, None, None, device, **options)
        return {"encoder_hidden_states": states, "pooled_projections": pooled}
