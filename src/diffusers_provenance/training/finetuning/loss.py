"""Connects a batch of the training stream to the backbone and to `WatermarkObjective`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from ...models.backbones import Backbone
from ...objective import WatermarkObjective
from ...objective.probe import capture_inputs, compute_probe_loss
from ...objective.watermark import WatermarkBatch
from ...runtime import copy_to_device
from ..latent_cache import LatentCache
from ..prompt_cache import PromptCache
from ..stream import Example, SampleStream, get_low_discrepancy_values, sample_noise
from ..trainer import Batch
from .aspect_ratios import TIMESTEP_FRACTION, is_reshaped, reshape_latents
from .conditioning import Conditioning

_REPLAY_PERIOD = 2


class _CaptionedExample(NamedTuple):
    """An example with its index in the model's labels, whether that is a replay label, and its caption."""

    example: Example
    label_index: int
    is_replayed: bool
    caption: str


@dataclass(frozen=True)
class FinetuningLoss:
    """The `compute_losses` of a fine-tuning task.

    Attributes:
        objective: Watermarks the batch and scores the model's output.
        backbone: Conditions and calls the denoiser.
        stream: Describes the example at each position.
        conditioning: The run's labels and captions.
        latents: With this cache, a batch needs only its `position`. Without it, its `sample` is encoded.
        prompts: Without this cache, the captions are encoded at every step.
        teacher: A frozen copy of the base model. Up to half of the examples distill the replay labels from it.
        probe_weight: The weight of `compute_probe_loss` on the input of the denoiser's head.
        encodes_sizes: Whether to condition on each image's original size and crop, if the denoiser takes them.
        reshapes_latents: Whether some steps use `reshape_latents`. The stream must have buckets.
    """

    objective: WatermarkObjective
    backbone: Backbone
    stream: SampleStream
    conditioning: Conditioning
    latents: LatentCache | None = None
    prompts: PromptCache | None = None
    teacher: nn.Module | None = None
    probe_weight: float = 0.0
    encodes_sizes: bool = False
    reshapes_latents: bool = False

    def fill_caches(self, positions: range) -> None:
        """Encode the captions and crops of `positions` that are not cached, and release the text encoders."""
        if self.prompts:
            self.prompts.fill(self._get_captioned_example(position).caption for position in positions)
        if self.latents:
            self.latents.fill(map(self.stream.get_example, positions))

    def __call__(self, model: nn.Module, inputs: Batch) -> Batch:
        """Return each example's loss terms. With `position` on the CPU, nothing here waits for the model's device."""
        backbone, schedule, labels = self.backbone, self.objective.schedule, self.conditioning.labels
        positions, device = inputs["position"], next(model.parameters()).device
        examples, indices, is_replayed, captions = zip(
            *map(self._get_captioned_example, positions.tolist()), strict=True
        )
        label_indices = copy_to_device(torch.tensor(indices), device)
        conditioning = self._encode_captions(captions) | self._encode_sizes(examples)
        conditioning = {name: copy_to_device(x, device) for name, x in conditioning.items()}
        conditioning |= backbone.encode_labels(label_indices)
        # The watermark is embedded after cropping and flipping, either of which would distort an earlier one.
        latents, shape = self._select_latents(examples, inputs, device)
        uniform, buckets = get_low_discrepancy_values(positions), self.stream.buckets
        if self.reshapes_latents and buckets and is_reshaped(step := int(positions[0]) // buckets.batch_size):
            latents = reshape_latents(latents, step, self.stream.seed, backbone.size_multiple)
            shape, uniform = tuple(latents.shape[1:]), TIMESTEP_FRACTION * uniform
        noise = copy_to_device(sample_noise(positions, self.stream.seed, shape), device)
        timesteps = schedule.sample_timesteps(uniform, shift=backbone.get_timestep_shift(shape[1:]))
        batch = self.objective.prepare_batch(latents, [labels[index] for index in indices], noise, timesteps)
        if self.teacher and any(is_replayed):
            batch = self._distill_replayed(self.teacher, batch, conditioning, is_replayed)
        with self._capture_probe_inputs(model) as features:
            model_output = backbone.run_denoiser(model, batch.noisy_latents, batch.timesteps, conditioning)
        terms = self.objective.compute_loss_terms(model_output, batch)
        if self.probe_weight and "bce" in terms:
            probe_loss = compute_probe_loss(
                backbone.unpack_features(torch.cat(features), shape[1:]), label_indices, len(labels)
            )
            terms["probe"] = schedule.get_signal_fraction(batch.timesteps) * probe_loss
            terms["loss"] = terms["loss"] + self.probe_weight * terms["probe"]
        return terms

    @torch.no_grad()
    def _distill_replayed(
        self, teacher: nn.Module, batch: WatermarkBatch, conditioning: Batch, is_replayed: Sequence[bool]
    ) -> WatermarkBatch:
        """Replace the targets of the replayed examples by the teacher's outputs."""
        dtype, device = next(teacher.parameters()).dtype, batch.target.device
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            output = self.backbone.run_denoiser(teacher, batch.noisy_latents, batch.timesteps, conditioning)
        mask = copy_to_device(torch.tensor(is_replayed), device).view(-1, *[1] * (output.ndim - 1))
        return batch._replace(target=torch.where(mask, output, batch.target))

    def _capture_probe_inputs(self, model: nn.Module) -> AbstractContextManager[list[Tensor]]:
        """Hook the backbone's `probe_module` within `model`, which under FSDP is a copy of the denoiser."""
        if not self.probe_weight:
            return nullcontext([])
        denoiser = extract_model_from_parallel(model, keep_torch_compile=False)
        return capture_inputs(denoiser.get_submodule(self._probe_module_name))

    @cached_property
    def _probe_module_name(self) -> str:
        probe_module = self.backbone.probe_module
        return next(name for name, module in self.backbone.denoiser.named_modules() if module is probe_module)

    def _select_latents(
        self, examples: Sequence[Example], inputs: Batch, device: torch.device
    ) -> tuple[Tensor, tuple[int, ...]]:
        """Return the unmarked input of `prepare_batch`, and the shape of one sample's latents."""
        if self.latents:
            latents = copy_to_device(self.latents.load(examples), device)
            return latents, tuple(latents.shape[1:])
        return self.objective.encode_samples(inputs["sample"]), self.backbone.get_latent_shape(examples[0].size)

    def _get_captioned_example(self, position: int) -> _CaptionedExample:
        example, dataset, conditioning = self.stream.get_example(position), self.stream.dataset, self.conditioning
        replay_labels = conditioning.replay_labels
        is_replayed = position % _REPLAY_PERIOD == 0 and conditioning.can_replay(example.uniform)
        if is_replayed:
            label_index = replay_labels[position // _REPLAY_PERIOD % len(replay_labels)]
        else:
            label_index = conditioning.label_indices[dataset.labels[example.sample_index]]
        caption = conditioning.format_caption(dataset.get_caption(example.sample_index), label_index, example.uniform)
        return _CaptionedExample(example, label_index, is_replayed, caption)

    def _encode_captions(self, captions: Sequence[str]) -> Batch:
        if self.prompts:
            return self.prompts.load(captions)
        # One at a time, as the cache does: a batch would round differently.
        return self.backbone.collate_conditioning([self.backbone.encode_prompts([caption]) for caption in captions])

    def _encode_sizes(self, examples: Sequence[Example]) -> Batch:
        if not self.encodes_sizes:
            return {}
        source_sizes = torch.tensor([self.stream.source_sizes[example.sample_index] for example in examples])
        return self.backbone.encode_sizes(source_sizes, torch.tensor([*map(self.stream.get_crop_corner, examples)]))
