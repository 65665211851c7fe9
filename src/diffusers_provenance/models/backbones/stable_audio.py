"""Stable Audio Open, whose transformer is conditioned on a prompt and on an excerpt's position in its recording."""

from collections.abc import Sequence
from typing import override

import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn
lazy from diffusers.models.embeddings import get_1d_rotary_pos_embed

from ...core import ProvenanceError
from ...runtime import copy_to_device
from ..schedules import EDMSchedule
from .base import Tensors
from .waveform import WaveformBackbone


class StableAudioBackbone(WaveformBackbone):
    """Stable Audio. `run_denoiser` needs the results of both `encode_prompts` and `encode_sizes`.

    A LoRA is merged, because the stock pipeline loads none.
    """

    blocks_name, output_names = "transformer_blocks", ("proj_out", "postprocess_conv")

    def __init__(self, pipeline: DiffusionPipeline, *, autocast: bool = False) -> None:
        super().__init__(pipeline, autocast=autocast)
        # It also encodes durations, so it is needed after the pipeline has released its text encoders.
        self._projection_model = pipeline.projection_model

    @override
    def check_pipeline(self) -> None:
        if not EDMSchedule.matches_scheduler(scheduler := self.pipeline.scheduler):
            raise ProvenanceError(f"this model needs an EDM scheduler, got a {type(scheduler).__name__}")
        self.check_channel_count(self.denoiser.config.in_channels)

    @override
    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        device = self.pipeline.text_encoder.device
        with torch.autocast(device.type, torch.bfloat16, self.autocast):
            states = self.pipeline.encode_prompt(list(prompts), device, do_classifier_free_guidance=False)
        return {"text_states": states, "has_prompt": torch.tensor([[bool(x)] for x in prompts], device=device)}

    @override
    @torch.no_grad()
    def encode_sizes(self, original_sizes: Tensor, crop_offsets: Tensor) -> Tensors:
        """Encode the second at which each excerpt starts and the length of its recording, rounded as in pretraining.

        The model thereby learns to generate silence after the end of a recording that is shorter than its window.
        """
        model, rate = self._projection_model, self.autoencoder.sampling_rate
        seconds = torch.stack([crop_offsets[:, 0] // rate, -(-original_sizes[:, 0] // rate)])
        start, total = copy_to_device(seconds.float(), model.device)
        output = model(start_seconds=start, end_seconds=total)
        return {"timing_states": torch.cat([output.seconds_start_hidden_states, output.seconds_end_hidden_states], 1)}

    @override
    def run_denoiser(self, model: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        dtype = next(model.parameters()).dtype
        text, timing = conditioning["text_states"].to(dtype), conditioning["timing_states"].to(dtype)
        # The first token is the global conditioning.
        rotary_embedding = get_1d_rotary_pos_embed(
            self.pipeline.rotary_embed_dim, noisy.shape[2] + 1, use_real=True, repeat_interleave_real=False
        )
        return model(
            hidden_states=noisy.to(dtype),
            timestep=timesteps.expand(len(noisy)),
            # The unconditional branch of guidance attends to zeros, also in place of the timing.
            encoder_hidden_states=torch.cat([text, timing], dim=1) * conditioning["has_prompt"][..., None],
            global_hidden_states=timing.flatten(1)[:, None],
            rotary_embedding=tuple(copy_to_device(x, noisy.device) for x in rotary_embedding),
            return_dict=False,
        )[0].float()

    @property
    @override
    def size_multiple(self) -> int:
        return 1

    @property
    @override
    def unused_prefixes(self) -> tuple[str, ...]:
        return ("time_proj.",)  # fixed random frequencies
