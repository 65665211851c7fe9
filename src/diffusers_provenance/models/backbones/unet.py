"""What all UNets share, and the backbone of a `UNet2DModel`."""

from collections.abc import Mapping, Sequence
from typing import override

import torch
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from ...core import Label, ProvenanceError, get_concept_names
from .base import Backbone, Tensors

_MAX_NEW_UNITS = 256
# Under Adam, the biases that a label sets learn this many times faster than the other weights.
_LABEL_SCALE = 32.0


def get_deep_resnets(unet: UNet2DModel) -> dict[str, ResnetBlock2D]:
    """Return, by name, the residual blocks at the coarser half of the resolutions. They determine the content."""
    level_count = len(unet.down_blocks)
    levels = range(max(level_count // 2, 1))
    prefixes = ("mid_block.", *(f"up_blocks.{level}." for level in levels))
    prefixes += tuple(f"down_blocks.{level_count - 1 - level}." for level in levels)
    return {name: x for name, x in unet.named_modules() if isinstance(x, ResnetBlock2D) and name.startswith(prefixes)}


class UNetBackbone(Backbone):
    """A UNet. Its head is the last up block and the output convolution."""

    head_weight_ndim = 4

    @override
    def check_pipeline(self) -> None:
        config, allowed = self.denoiser.config, [self.autoencoder.latent_channels] if self.autoencoder else [1, 3]
        if config.in_channels not in allowed or config.out_channels != config.in_channels:
            expected, actual = " or ".join(map(str, allowed)), f"{config.in_channels} and {config.out_channels}"
            finding = f"the UNet's input and output must have {expected} channels, got {actual}"
            raise ProvenanceError(f"{finding}; inpainting and upscaling models cannot be trained")
        if not hasattr(scheduler := self.pipeline.scheduler, "init_noise_sigma"):
            raise ProvenanceError(f"a UNet's pipeline cannot sample with a {type(scheduler).__name__}")

    @override
    def run_denoiser(self, model: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        return model(noisy, timesteps, **self.get_forward_kwargs(conditioning)).sample.float()

    def get_forward_kwargs(self, conditioning: Tensors) -> dict[str, object]:
        """Arrange the flat `conditioning` as the UNet's keyword arguments."""
        return dict(conditioning)

    @property
    @override
    def head_prefixes(self) -> tuple[str, ...]:
        return f"up_blocks.{len(self.denoiser.up_blocks) - 1}.", "conv_norm_out.", "conv_out."

    @property
    @override
    def size_multiple(self) -> int:
        return int(2 ** (len(self.denoiser.config.block_out_channels) - 1))


class UNet2DBackbone(UNetBackbone):
    """A `UNet2DModel`, with or without class labels.

    Attributes:
        new_unit_count: The number of units that `add_labels` appended to the time embedding.
    """

    new_unit_count = 0

    @override
    def check_pipeline(self) -> None:
        super().check_pipeline()
        if (embedding_type := self.denoiser.config.class_embed_type) is not None:
            raise ProvenanceError(f"cannot train a UNet whose class_embed_type is {embedding_type!r}")

    @property
    def label_count(self) -> int:
        """The number of class labels, which is 0 for an unconditional model."""
        return int(self.denoiser.config.num_class_embeds or 0)

    @override
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        return {}

    @override
    def encode_labels(self, label_indices: Tensor) -> Tensors:
        return {"class_labels": label_indices} if self.label_count else {}

    def add_labels(self, label_count: int, new_labels: Sequence[Label]) -> None:
        """Grow the class embedding to `label_count` rows, of which `new_labels` are the last. No output changes.

        A label added to the existing time embedding would perturb every layer before any had learned it. Instead the
        embedding gains one unit for each new concept, which only labels activate and whose outgoing weights are zero.
        """
        old_count, width = self.label_count, self.denoiser.time_embedding.linear_2.out_features
        names = get_concept_names(new_labels)
        unit_count = min(len(names), _MAX_NEW_UNITS)
        rows = torch.eye(unit_count) if len(names) == unit_count else torch.randn(len(names), unit_count).relu()
        codes = dict(zip(names, nn.functional.normalize(rows, dim=1), strict=True))
        old_table = self.denoiser.class_embedding.weight.detach() if old_count else torch.zeros(1, width)
        self._resize_unet(num_class_embeds=label_count, time_embedding_dim=width + unit_count)
        table = self.denoiser.class_embedding.weight.detach()
        table[old_count:, :width] = old_table.mean(dim=0)
        for row, label in enumerate(new_labels, start=label_count - len(new_labels)):
            table[row, width:] = _LABEL_SCALE * sum(codes[name] for name in label)
        self.new_unit_count = unit_count

    @torch.no_grad()
    def fit_label_biases(self, label_indices: Sequence[int], offsets: Mapping[str, Tensor]) -> None:
        """Fit the outgoing weights of the new units by least squares, so that each label adds its row of `offsets`.

        Args:
            label_indices: The class labels.
            offsets: For names from `get_deep_resnets`, tensors of shape `(len(label_indices), channels)`.
        """
        units = slice(self.denoiser.class_embedding.embedding_dim - self.new_unit_count, None)
        codes = nn.functional.silu(self.denoiser.class_embedding.weight[label_indices, units].float().cpu())
        inverse = torch.linalg.pinv(codes, rtol=1e-3)
        for name, values in offsets.items():
            self.denoiser.get_submodule(name).time_emb_proj.weight[:, units] = (inverse @ values.cpu()).T

    def add_input_channels(self, count: int) -> str:
        """Add `count` channels for a conditioning image, and return the name of the weight that was zero-padded."""
        self._resize_unet(in_channels=self.denoiser.config.in_channels + count)
        return "conv_in.weight"

    def _resize_unet(self, **changes: int) -> None:
        """Replace the UNet by one with a changed config and the same weights, zero-padded where a tensor grew."""
        # Diffusers ignores the values that `_use_default_values` lists.
        config = {name: value for name, value in self.denoiser.config.items() if not name.startswith("_")}
        unet, old_state = UNet2DModel.from_config(config | changes), self.denoiser.state_dict()
        for name, tensor in unet.state_dict().items():
            tensor.zero_()
            if name in old_state:
                tensor[tuple(map(slice, old_state[name].shape))] = old_state[name]
        self.pipeline.denoiser = unet
