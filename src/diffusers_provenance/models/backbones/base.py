"""The interface between training and a model family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from diffusers import DiffusionPipeline, ModelMixin
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...core import ProvenanceError
from ...media.dataset import ConceptDataset
from ..autoencoders import AutoencoderAdapter, PixelScaling, quantize_to_8_bits

type Tensors = dict[str, Tensor]

_HEAD_RATE_FRACTION = 0.025  # of the RMS of the head's weights
# The components that only encode prompts. Audio models have the last three.
TEXT_ENCODER_NAMES = (
    "text_encoder",
    "text_encoder_2",
    "text_encoder_3",
    "projection_model",
    "language_model",
    "condition_encoder",
)


class Backbone(ABC):
    """Adapts a pipeline to training. Its denoiser is trained in place, and its other components stay frozen.

    Latents are always unpacked, `(batch, channels, *spatial)`, and normalised as the denoiser receives them.
    The head is the denoiser's last layers, which generate fine detail and thus the watermark.

    Args:
        pipeline: Any object with `denoiser`, `vae` (`None` for a pixel model), `scheduler`, `sample_shape` and
            `set_sample_size`, and the attributes that the subclass reads.
        autocast: Run the frozen components in bfloat16.

    Attributes:
        caption_template: The default caption of a text-conditioned model.
        autoencoder_class: The adapter for `pipeline.vae`.
        saves_lora_file: Whether a LoRA is saved as an adapter file. Otherwise it is merged into the weights.
        head_weight_ndim: The number of axes of the weights whose magnitude sets the head's learning rate.
        counts_from_center: Whether the denoiser's position embedding has its origin at the centre of the latents.
        text_encoder_names: The components that only `encode_prompts` uses, which can be released after it.
        guidance_scale: The guidance input of a guidance-distilled model. At 1, the default, such a model predicts
            the unguided velocity, which is the training target.

    Example:
        ```python
        backbone = create_backbone(pipeline)
        conditioning = backbone.encode_prompts(["a red fox"])
        model_output = backbone.run_denoiser(backbone.denoiser, noisy_latents, timesteps, conditioning)
        ```
    """

    caption_template: ClassVar[str] = "{concept}, {text}"
    autoencoder_class: ClassVar[type[AutoencoderAdapter]] = AutoencoderAdapter
    saves_lora_file: ClassVar[bool] = False
    head_weight_ndim: ClassVar[int] = 2
    counts_from_center: ClassVar[bool] = False

    def __init__(self, pipeline: DiffusionPipeline, *, autocast: bool = False) -> None:
        self.pipeline, self.autocast = pipeline, autocast
        self.autoencoder = None if pipeline.vae is None else self.autoencoder_class(pipeline.vae, autocast=autocast)
        self.latent_transform = self.autoencoder or PixelScaling()
        self.text_encoder_names = [name for name in TEXT_ENCODER_NAMES if getattr(pipeline, name, None) is not None]
        self.guidance_scale = 1.0
        self.check_pipeline()

    @abstractmethod
    def check_pipeline(self) -> None:
        """Raise `ProvenanceError` for a variant of the family that cannot be trained."""

    @abstractmethod
    def encode_prompts(self, prompts: Sequence[str]) -> Tensors:
        """Return the text conditioning, with one row for each prompt. The result can be cached."""

    @abstractmethod
    def run_denoiser(self, model: nn.Module, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        """Return the float32 output of `model`, which is the denoiser, a distributed wrapper of it or a copy."""

    @property
    @abstractmethod
    def head_prefixes(self) -> tuple[str, ...]:
        """The module names of the head in execution order, each followed by a dot."""

    @property
    @abstractmethod
    def size_multiple(self) -> int:
        """The number that must divide each spatial side of the latents."""

    @property
    def denoiser(self) -> ModelMixin:
        """The model that is trained."""
        return self.pipeline.denoiser

    @property
    def lora_target_modules(self) -> list[str]:
        """The names of the layers that a LoRA adapts: by default, every linear and convolutional layer."""
        return [name for name, module in self.denoiser.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]

    @property
    def unused_prefixes(self) -> tuple[str, ...]:
        """The module names, each followed by a dot, whose parameters get no gradient and must stay frozen for DDP."""
        return ()

    @property
    def probe_module(self) -> nn.Module:
        """The first module of the head. `unpack_features` takes its input."""
        return self.denoiser.get_submodule(self.head_prefixes[0].rstrip("."))

    @property
    def block_modules(self) -> list[str]:
        """The names of the linear and dense convolutional layers in all of the denoiser's blocks."""
        return [
            name
            for name, module in self.denoiser.named_modules()
            if isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)
            if "block" in name.partition(".")[0] and not f"{name}.".startswith(self.unused_prefixes)
        ]

    @property
    def channels(self) -> int:
        """The number of channels of a training image, spectrogram or waveform."""
        return self.autoencoder.channels if self.autoencoder else int(self.denoiser.config.in_channels)

    @property
    def size(self) -> tuple[int, ...]:
        """The size of a training sample: height and width in pixels, frames and mel bands, or a waveform's length."""
        return self.pipeline.sample_shape

    @property
    def latent_shape(self) -> tuple[int, ...]:
        """The shape of the latents of a sample of the default size."""
        return self.get_latent_shape(self.size)

    def convert_dataset(self, dataset: ConceptDataset) -> ConceptDataset:
        """Return the result of `load_concept_dataset` in the representation that the autoencoder takes."""
        return dataset

    def get_latent_shape(self, size: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the latents of one sample of `size`."""
        channels = self.autoencoder.latent_channels if self.autoencoder else self.channels
        return channels, *(side // self.latent_transform.stride for side in size)

    def get_timestep_shift(self, latent_size: Sequence[int]) -> float | None:
        """Return the `shift` of `sample_timesteps` for latents of this height and width, if it depends on them."""
        return None

    def unpack_features(self, features: Tensor, latent_size: Sequence[int]) -> Tensor:
        """Arrange the denoiser's hidden states as `(batch, channels, *spatial)`."""
        return features

    def collate_conditioning(self, items: Sequence[Tensors]) -> Tensors:
        """Concatenate results of `encode_prompts`. Shorter sequences, and their masks, are padded with zeros."""
        return {name: pad_sequence([row for item in items for row in item[name]], True) for name in items[0]}

    def encode_sizes(self, original_sizes: Tensor, crop_offsets: Tensor) -> Tensors:
        """Return the size conditioning, which is empty unless the denoiser takes one.

        Args:
            original_sizes: The size of each source, such as an image's height and width, of shape `(batch, axes)`.
            crop_offsets: The first index of each crop in its resized source, of shape `(batch, axes)`.
        """
        return {}

    def encode_labels(self, label_indices: Tensor) -> Tensors:
        """Return the class conditioning, which is empty unless the denoiser takes class labels."""
        return {}

    def set_resolution(self, resolution: int) -> None:
        """Set the side, in pixels, that the model is trained at and generates by default."""
        if resolution % (multiple := self.latent_transform.stride * self.size_multiple):
            raise ProvenanceError(f"--resolution must be a multiple of {multiple} for this model, got {resolution}")
        # FLUX.2's pipeline counts positions before they are merged into patches.
        stride = getattr(self.pipeline, "vae_scale_factor", self.latent_transform.stride)
        self.pipeline.set_sample_size(resolution // stride)

    def simulate_output_file(self, latents: Tensor) -> Tensor:
        """Return what attribution would read from the saved output of a model that generated `latents`."""
        return quantize_to_8_bits(self.latent_transform.decode(latents))

    def compute_head_learning_rate(self) -> float:
        """Scale the rate to the head's weights, which long training leaves ten times larger than initial ones."""
        head = [weight for name, weight in self.denoiser.named_parameters() if name.startswith(self.head_prefixes)]
        weights = torch.cat([weight.detach().flatten() for weight in head if weight.ndim == self.head_weight_ndim])
        return float(f"{_HEAD_RATE_FRACTION * weights.float().square().mean().sqrt():.2g}")
