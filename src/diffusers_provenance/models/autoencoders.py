"""A common interface to Diffusers' autoencoders. A new one needs a `LatentSpace` and an entry in `LATENT_SPACES`."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar, Self, override

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from diffusers.utils.torch_utils import unwrap_module

from ..core import ProvenanceError, format_items
from ..runtime import get_default_device, has_native_bf16


class LatentSpace:
    """Everything that depends on an autoencoder's class: its calls, its latent shape and its normalisation.

    This base class describes `AutoencoderKL`. Latents are `(batch, channels, *spatial)`, so a subclass adds or removes
    any further axis in `encode` and `decode`.

    Args:
        model: The Diffusers autoencoder.

    Attributes:
        memory_format: The fastest memory format that the model's weights can have.
        takes_waveforms: Whether the inputs are `(batch, channels, samples)`, as opposed to images or spectrograms.

    Example:
        ```python
        class AsymmetricLatentSpace(LatentSpace):
            def get_stride(self):
                return 2 ** (len(self.model.config.down_block_out_channels) - 1)


        LATENT_SPACES["AsymmetricAutoencoderKL"] = AsymmetricLatentSpace
        ```
    """

    memory_format: ClassVar[torch.memory_format] = torch.channels_last
    takes_waveforms: ClassVar[bool] = False

    def __init__(self, model: Any) -> None:
        self.model = model

    def get_stride(self) -> int:
        """Return the number of input positions for each latent position, along one axis."""
        return 2 ** (len(self.model.config.block_out_channels) - 1)

    def get_channel_counts(self) -> tuple[int, int]:
        """Return the number of channels of the inputs and of the latents."""
        return self.model.config.in_channels, self.model.config.latent_channels

    def get_normalization(self) -> tuple[Any, Any]:
        """Return `scale` and `shift`, as numbers or broadcastable tensors: the denoiser sees `(z - shift) * scale`."""
        config = self.model.config
        if config.get("latents_mean") is None or config.get("latents_std") is None:
            return config.scaling_factor, config.get("shift_factor") or 0
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (config.latents_mean, config.latents_std))
        return config.get("scaling_factor", 1.0) / std, mean

    def describe_normalization(self) -> list[Any]:
        """Return numbers that identify the normalisation, and do not depend on the model's dtype."""
        return [x.tolist() if isinstance(x, Tensor) else x for x in self.get_normalization()]

    def encode(self, inputs: Tensor) -> Tensor:
        """Return unnormalised latents. It is the posterior's mode, so that a cached latent equals a new one."""
        return self.model.encode(inputs).latent_dist.mode()

    def decode(self, latents: Tensor) -> Tensor:
        """Decode unnormalised latents."""
        return self.model.decode(latents).sample


class VQLatentSpace(LatentSpace):
    """An autoencoder without a posterior distribution. `VQModel` quantises its latents when it decodes them."""

    @override
    def get_channel_counts(self) -> tuple[int, int]:
        return self.model.config.in_channels, self.model.config.get("vq_embed_dim") or self.model.config.latent_channels

    @override
    def encode(self, inputs: Tensor) -> Tensor:
        return self.model.encode(inputs).latents


class DCLatentSpace(LatentSpace):
    """Sana's deep-compression autoencoder, which has no posterior distribution."""

    @override
    def get_stride(self) -> int:
        return self.model.spatial_compression_ratio

    @override
    def encode(self, inputs: Tensor) -> Tensor:
        return self.model.encode(inputs).latent


class Flux2LatentSpace(LatentSpace):
    """FLUX.2's autoencoder. Each 2 x 2 patch is merged into one position before its batch-norm statistics apply."""

    _PATCH_SIZE = 2

    @override
    def get_stride(self) -> int:
        return self._PATCH_SIZE * super().get_stride()

    @override
    def get_channel_counts(self) -> tuple[int, int]:
        return self.model.config.in_channels, self._PATCH_SIZE**2 * self.model.config.latent_channels

    @override
    def get_normalization(self) -> tuple[Tensor, Tensor]:
        mean, variance = (x.float().view(-1, 1, 1) for x in (self.model.bn.running_mean, self.model.bn.running_var))
        return (variance + self.model.config.batch_norm_eps).rsqrt(), mean

    @override
    def describe_normalization(self) -> list[Any]:
        return [x.bfloat16().tolist() for x in (self.model.bn.running_mean, self.model.bn.running_var)]

    @override
    def encode(self, inputs: Tensor) -> Tensor:
        return F.pixel_unshuffle(super().encode(inputs), self._PATCH_SIZE)

    @override
    def decode(self, latents: Tensor) -> Tensor:
        return super().decode(F.pixel_shuffle(latents, self._PATCH_SIZE))


class QwenImageLatentSpace(LatentSpace):
    """Qwen-Image's autoencoder, which takes an image as a video of one frame."""

    memory_format = torch.preserve_format  # `channels_last` rejects the weights of a 3D convolution

    @override
    def get_stride(self) -> int:
        return self.model.spatial_compression_ratio

    @override
    def get_channel_counts(self) -> tuple[int, int]:
        return self.model.config.input_channels, self.model.config.z_dim

    @override
    def encode(self, inputs: Tensor) -> Tensor:
        return super().encode(inputs.unsqueeze(2)).squeeze(2)

    @override
    def decode(self, latents: Tensor) -> Tensor:
        return super().decode(latents.unsqueeze(2)).squeeze(2)


class OobleckLatentSpace(LatentSpace):
    """The waveform autoencoder of Stable Audio and ACE-Step, whose latents have one axis and are not normalised."""

    memory_format, takes_waveforms = torch.preserve_format, True

    @override
    def get_stride(self) -> int:
        return self.model.hop_length

    @override
    def get_channel_counts(self) -> tuple[int, int]:
        return self.model.config.audio_channels, self.model.config.decoder_input_channels

    @override
    def get_normalization(self) -> tuple[float, float]:
        return 1.0, 0.0


# Keyed by the name of the autoencoder's class, or of one of its base classes.
LATENT_SPACES: dict[str, type[LatentSpace]] = {
    "AutoencoderDC": DCLatentSpace,
    "AutoencoderKL": LatentSpace,
    "AutoencoderKLFlux2": Flux2LatentSpace,
    "AutoencoderKLQwenImage": QwenImageLatentSpace,
    "AutoencoderOobleck": OobleckLatentSpace,
    "AutoencoderTiny": VQLatentSpace,
    "VQModel": VQLatentSpace,
}


def find_latent_space(model: Any) -> type[LatentSpace]:
    """Return the entry of `LATENT_SPACES` for `model`, or raise `ProvenanceError` if there is none."""
    names = [cls.__name__ for cls in type(unwrap_module(model)).__mro__]
    if (name := next(filter(LATENT_SPACES.__contains__, names), None)) is None:
        raise ProvenanceError(f"the autoencoder must be one of {format_items([*LATENT_SPACES])}, got {names[0]}")
    return LATENT_SPACES[name]


class AutoencoderAdapter:
    """Converts between images in [0, 1] and latents that are normalised as the denoiser sees them, in float32.

    Args:
        model: An autoencoder whose class is in `LATENT_SPACES`. It may be compiled.
        autocast: Whether to compute in bfloat16. Float16 is not offered, because SDXL's autoencoder overflows in it.

    Attributes:
        stride: The number of pixels for each latent position, along one axis.
        channels: The number of channels of an image.
        latent_channels: The number of channels of the latents.
        memory_format: The fastest memory format that `model.to` accepts.

    Raises:
        ProvenanceError: If the class of `model` is not supported.
    """

    _gain, _offset = 2, -1  # from the caller's value range to the model's
    _takes_waveforms = False

    def __init__(self, model: Any, *, autocast: bool = False) -> None:
        self.model, self.autocast, self._space = model, autocast, find_latent_space(model)(model)
        if self._space.takes_waveforms != self._takes_waveforms:
            expected = "waveforms" if self._takes_waveforms else "images or spectrograms"
            raise ProvenanceError(f"the autoencoder must take {expected}, and a {type(model).__name__} does not")
        self.stride, (self.channels, self.latent_channels) = self._space.get_stride(), self._space.get_channel_counts()
        self._scale, self._shift = self._space.get_normalization()
        self.memory_format = self._space.memory_format

    @classmethod
    def for_inference(cls, model: Any, device: torch.device | None = None) -> Self:
        """Move `model` in place to `device` or the default device, in bfloat16 where that is native, and wrap it."""
        device = device or get_default_device()
        dtype = torch.bfloat16 if has_native_bf16(device) else torch.float32
        # Not `ModelMixin.to`, which warns of every dtype argument.
        return cls(torch.nn.Module.to(model.eval(), device, dtype, memory_format=cls(model).memory_format))  # type: ignore[call-overload]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the normalisation and of the first values of each parameter, in bfloat16. Registries store it."""
        normalization = self._space.describe_normalization()
        prefixes = [parameter.flatten()[:16].bfloat16().tolist() for parameter in self.model.parameters()]
        return hashlib.sha256(repr([*normalization, prefixes]).encode()).hexdigest()[:16]

    def describe_precision(self) -> str:
        """Describe the settings that change the latents of given pixels and weights, for use in a cache key."""
        device_type = self.model.device.type
        outer_autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        convolution, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
        tf32 = device_type == "cuda" and [convolution.fp32_precision, matmul.fp32_precision]
        tiling = getattr(self.model, "use_tiling", False)
        return repr([self.model.dtype, self.autocast, outer_autocast, device_type, tf32, tiling])

    def encode(self, images: Tensor) -> Tensor:
        """Encode `(batch, channels, height, width)` deterministically. The result is on the device of `images`."""
        with self._enter_autocast():
            latents = self._space.encode((self._gain * images + self._offset).to(self.model.device, self.model.dtype))
        scale, shift = self._get_normalization(latents.device)
        return ((latents.float() - shift) * scale).to(images.device)

    def decode(self, latents: Tensor) -> Tensor:
        """Decode differentiably, without clipping. The result is on the device of `latents`."""
        # With offloading, the model's current device is not its execution device.
        device = latents.device if hasattr(self.model, "_hf_hook") else self.model.device
        scale, shift = self._get_normalization(device)
        with self._enter_autocast():
            images = self._space.decode((latents.to(device) / scale + shift).to(self.model.dtype))
        return ((images.float() - self._offset) / self._gain).to(latents.device)

    def _get_normalization(self, device: torch.device) -> list[Any]:
        return [x.to(device) if isinstance(x, Tensor) else x for x in (self._scale, self._shift)]

    def _enter_autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.model.device.type, torch.bfloat16) if self.autocast else nullcontext()

    @torch.no_grad()
    def round_trip(self, images: Tensor) -> Tensor:
        """Crop `images` to a multiple of `stride`, then encode, decode and quantise them to 8 bits."""
        height, width = (side - side % self.stride for side in images.shape[-2:])
        cropped = images[..., :height, :width].expand(-1, self.channels, -1, -1)
        return quantize_to_8_bits(self.decode(self.encode(cropped)))


class PixelScaling:
    """Maps images in [0, 1] to the denoiser's range [-1, 1], through the interface of `AutoencoderAdapter`."""

    stride = 1

    def encode(self, images: Tensor) -> Tensor:
        """Map [0, 1] to [-1, 1]."""
        return 2 * images - 1

    def decode(self, latents: Tensor) -> Tensor:
        """Map [-1, 1] to [0, 1]."""
        return (latents + 1) / 2


def quantize_to_8_bits(images: Tensor) -> Tensor:
    """Round and clip values in [0, 1] as an 8-bit file does."""
    return (255 * images).round().clamp(0, 255) / 255
