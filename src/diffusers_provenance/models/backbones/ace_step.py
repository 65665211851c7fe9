"""ACE-Step 1.5, trained on its text-to-music task without lyrics or a reference recording."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from statistics import median_low
from typing import override

import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from ...core import ProvenanceError, UnreadableFile
from ...media.audio.blocks import FRAMES_PER_SECOND
from ...media.dataset import ConceptDataset
from ...runtime import copy_to_device
from ..schedules import FlowMatchingSchedule
from .base import Tensors
from .waveform import WaveformBackbone

# As in the stock pipeline's default call.
_TIMESTEP_SHIFT, _TIMBRE_SECONDS = 3.0, 30
_MEASURED_SAMPLE_COUNT = 32


class AceStepBackbone(WaveformBackbone):
    """ACE-Step. A prompt's embedding includes the duration, so `set_resolution` must precede `encode_prompts`."""

    saves_lora_file = True
    blocks_name, output_names = "layers", ("norm_out", "proj_out_conv")

    def __init__(self, pipeline: DiffusionPipeline, *, autocast: bool = False) -> None:
        super().__init__(pipeline, autocast=autocast)
        # Every step needs it, also after the pipeline has released its condition encoder.
        self._silence = pipeline.condition_encoder.silence_latent[0]

    @override
    def check_pipeline(self) -> None:
        scheduler = self.pipeline.scheduler
        if not (FlowMatchingSchedule.matches_scheduler(scheduler) and scheduler.config.num_train_timesteps == 1):
            raise ProvenanceError("this model needs a flow-matching scheduler with num_train_timesteps=1")
        self.check_channel_count(self.denoiser.config.audio_acoustic_hidden_dim)

    @override
    def convert_dataset(self, dataset: ConceptDataset) -> ConceptDataset:
        """Also limit the default length to the data's median. Padding would teach the model to end in silence."""
        dataset, lengths = super().convert_dataset(dataset), list[int]()
        for index in dataset.sample_stratified(_MEASURED_SAMPLE_COUNT):
            with suppress(UnreadableFile):  # `check_readable` lists all such files
                lengths += dataset.measure_sample(index, self.size)
        if lengths and (length := median_low(lengths)) < self.size[0]:
            self.set_resolution(FRAMES_PER_SECOND * max(length // self.autoencoder.sampling_rate, 1))
        return dataset

    @override
    def set_resolution(self, resolution: int) -> None:
        """Set the length, in hundredths of a second. It is rounded up to the whole seconds that a prompt states."""
        super().set_resolution(FRAMES_PER_SECOND * math.ceil(resolution / FRAMES_PER_SECOND))

    @override
    def get_timestep_shift(self, latent_size: Sequence[int]) -> float:
        return _TIMESTEP_SHIFT

    @override
    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        device = self.pipeline.text_encoder.device
        with torch.autocast(device.type, torch.bfloat16, self.autocast):
            rows = [self._encode_prompt(prompt, device) for prompt in prompts]
        dtype = self.pipeline.condition_encoder.dtype
        items = [{"states": x.to(dtype), "mask": x.new_ones(x.shape[:2], dtype=torch.bool)} for x in rows]
        return self.collate_conditioning(items)

    def _encode_prompt(self, prompt: str, device: torch.device) -> Tensor:
        encoder = self.pipeline.condition_encoder
        if not prompt:  # the stock pipeline repeats this one token, which does not change the attention's result
            return encoder.null_condition_emb.detach().clone()
        text_inputs = self.pipeline.encode_prompt(prompt, "", device, audio_duration=self.pipeline.default_duration)
        timbre = encoder.silence_latent[:, : math.ceil(_TIMBRE_SECONDS * self.autoencoder.frame_rate)]
        return encoder(*text_inputs, timbre, torch.zeros(1, dtype=torch.long, device=device))[0]

    @override
    def run_denoiser(self, model: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        """Call `model` for each run of prompts of equal length: it takes no mask, so it would attend to padding."""
        dtype = next(model.parameters()).dtype
        latents, timesteps = noisy.mT.to(dtype), timesteps.expand(len(noisy)).to(dtype)
        # The source audio is silence, and a mask of ones selects every frame for generation.
        silence = self._silence[torch.arange(noisy.shape[2]) % len(self._silence)]
        silence = copy_to_device(silence, latents.device).to(dtype)
        context = torch.cat([silence, torch.ones_like(silence)], dim=1).expand(len(noisy), -1, -1)
        outputs, start = [], 0
        for token_count, group in groupby(conditioning["mask"].sum(dim=1).tolist()):
            rows = slice(start, start := start + len(list(group)))
            (output,) = model(
                hidden_states=latents[rows],
                timestep=timesteps[rows],
                timestep_r=timesteps[rows],
                encoder_hidden_states=conditioning["states"][rows, :token_count].to(dtype),
                context_latents=context[rows],
                return_dict=False,
            )
            outputs.append(output)
        return torch.cat(outputs).mT.float()

    @property
    @override
    def size_multiple(self) -> int:
        return int(self.denoiser.config.patch_size)  # the transformer pads other lengths
