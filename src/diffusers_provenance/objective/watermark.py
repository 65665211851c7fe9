"""The training objective `L_LDM + loss_weight * L_BCE`, for any denoiser and training loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import torch
from diffusers import SchedulerMixin
from torch import Tensor, nn

from ..codecs import CovarianceDecoder, Decoder, LatentDecoder, TileDecoder, TrainableCodec
from ..core import ProvenanceError
from ..models.audio_autoencoders import WaveformAutoencoderAdapter
from ..models.autoencoders import PixelScaling
from ..models.schedules import FlowMatchingSchedule, create_schedule
from ..registry import Registry
from ..runtime import copy_to_device
from .latent_watermarks import LATENT_WATERMARKS, Layout
from .losses import compute_hard_label_loss, compute_soft_label_loss, compute_tile_loss

type Concepts = Sequence[str | Sequence[str]]

# The default loss weight and input attenuation. Guidance multiplies the part of a tile that the prompt alone adds,
# so little is removed, except for transformers, which use flow matching and learn a tile more slowly.
_DEFAULT_WEIGHTS, _TILE_WEIGHTS, _FLOW_TILE_WEIGHTS = (1.0, 0.5), (1.0, 0.15), (1.5, 0.7)
_COVARIANCE_WEIGHTS, SPECTROGRAM_WEIGHTS = (2.5, 0.25), (1.4, 0.2)
_NOISE_OFFSET = 0.15


@dataclass(frozen=True)
class WatermarkConfig:
    """The hyperparameters of `WatermarkObjective`.

    Attributes:
        strength: The watermark's amplitude, relative to the calibrated one or to that in a watermarked file. 0 trains
            an unmarked control.
        loss_weight: The weight of the watermark loss (default: 1.5 for a latent image model with flow matching, 2.5
            for a waveform's latents, 1.4 for a spectrogram's, else 1).
        input_attenuation: The fraction of the watermark that is removed from the denoiser's input, so that the
            denoiser learns to add it (default: 0.7 for such an image model, 0.15 for another latent image model, 0.25
            for a waveform's latents, 0.2 for a spectrogram's, else 0.5).
        recipe: `"paper"` embeds before the autoencoder, decodes at every step, uses hard labels and weights all
            timesteps equally.
        layout: Of a latent image model's watermark. `"tile"` starts at the top left corner, and `"centered-tile"` at
            the centre, from which Stable Diffusion 3 and Qwen-Image count positions. An audio model treats both
            alike. `"echo"` is the latent echo as earlier versions decode it, by running the autoencoder.
    """

    strength: float = 1.0
    loss_weight: float | None = None
    input_attenuation: float | None = None
    recipe: Literal["default", "paper"] = "default"
    layout: Layout = "tile"

    def __post_init__(self) -> None:
        for name, maximum in (("strength", math.inf), ("loss_weight", math.inf), ("input_attenuation", 1)):
            if not 0 <= (getattr(self, name) or 0) <= maximum:
                raise ProvenanceError(f"{name} must lie between 0 and {maximum}, got {getattr(self, name)}")
        for name, choices in (("recipe", ("default", "paper")), ("layout", get_args(Layout.__value__))):
            if getattr(self, name) not in choices:
                raise ProvenanceError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")


class Embedding(NamedTuple):
    """Watermarked `latents`, the same samples in the codec's domain (`reference`), and their `payloads`."""

    latents: Tensor
    reference: Tensor
    payloads: Tensor


class WatermarkBatch(NamedTuple):
    """One training batch: the denoiser maps `noisy_latents` at `timesteps` to `target`."""

    noisy_latents: Tensor
    timesteps: Tensor
    target: Tensor
    embedding: Embedding

    @property
    def watermarked_latents(self) -> Tensor:
        """The clean samples that `target` encodes."""
        return self.embedding.latents


class WatermarkObjective:
    """Embeds each sample's watermark in the training target, and scores the denoiser's output in float32.

    Latents are unpacked, and normalised as the denoiser receives them. A pixel model's are images in [-1, 1].

    Args:
        registry: Provides the payloads. For a latent model it gains the decoder that attribution needs, so save it
            afterwards. A spectrogram model's decoder is added by `calibrate` or the first batch.
        vae: The model's frozen autoencoder, or `None` for a pixel model.
        scheduler: The model's Diffusers scheduler.
        config: The hyperparameters (default: `WatermarkConfig()`).
        autocast: Run the autoencoder in bfloat16.

    Attributes:
        decoder: The decoder that detects the watermark in the model's samples, once it is calibrated.
        uses_tile: Whether the watermark is the tile of a latent image model.

    Raises:
        ProvenanceError: The scheduler, its prediction type or the autoencoder is not supported.

    Example:
        ```python
        objective = WatermarkObjective(registry, vae=vae, scheduler=scheduler)
        batch = objective.prepare_batch(latents, ["ana", "bo"], noise, timesteps)
        loss = objective.compute_loss(denoiser(batch.noisy_latents, timesteps).sample, batch)
        ```
    """

    def __init__(
        self,
        registry: Registry,
        *,
        vae: nn.Module | None,
        scheduler: SchedulerMixin,
        config: WatermarkConfig | None = None,
        autocast: bool = False,
    ) -> None:
        self.registry, self.config, modality = registry, config or WatermarkConfig(), registry.codebook.modality
        self._follows_paper, self._latent_watermark = self.config.recipe == "paper", LATENT_WATERMARKS[modality]
        self.schedule = create_schedule(scheduler, uniform_timesteps=self._follows_paper)
        autoencoder = None if vae is None else self._latent_watermark.create_autoencoder(vae, autocast=autocast)
        if isinstance(autoencoder, WaveformAutoencoderAdapter) and (
            self._follows_paper or self.config.layout == "echo"
        ):
            raise ProvenanceError('recipe="paper" and layout="echo" need spectrograms, but vae encodes waveforms')
        self._latent_transform = autoencoder or PixelScaling()
        # Set only if the watermark is embedded in the latents. Otherwise the registry's codec embeds it in the media.
        self.watermarked_autoencoder = None if self._follows_paper else autoencoder
        self._codec: TrainableCodec = registry.codec
        self.decoder: Decoder = registry.codec
        is_decoded_from_media = bool(self.watermarked_autoencoder) and self.config.layout != "echo"
        self.uses_tile = is_decoded_from_media and modality == "image"
        decoder: LatentDecoder | None = None
        weight, attenuation = _DEFAULT_WEIGHTS
        if autoencoder and self.uses_tile:
            is_flow = isinstance(self.schedule, FlowMatchingSchedule)
            decoder = TileDecoder.from_stride(autoencoder.stride)
            weight, attenuation = _FLOW_TILE_WEIGHTS if is_flow else _TILE_WEIGHTS
        elif isinstance(autoencoder, WaveformAutoencoderAdapter):
            decoder, (weight, attenuation) = CovarianceDecoder.create(), _COVARIANCE_WEIGHTS
        elif is_decoded_from_media:
            weight, attenuation = SPECTROGRAM_WEIGHTS
        if decoder and self.config.strength:
            registry.add_decoder(decoder)
        if self.config.loss_weight is None:
            self.config = replace(self.config, loss_weight=weight)
        if self.config.input_attenuation is None:
            self.config = replace(self.config, input_attenuation=attenuation)

    def calibrate(self, latents: Tensor) -> None:
        """Fit a latent watermark to the autoencoder. Only a spectrogram's uses the values of `latents`.

        A tile uses their size. The first batch does this unless it was called before. It is the only use of the
        autoencoder, which can then be offloaded. It has no effect on a watermark in the media.
        """
        if autoencoder := self.watermarked_autoencoder:
            with torch.autocast(latents.device.type, enabled=False):
                self._codec, decoder = self._latent_watermark.calibrate(
                    autoencoder, latents, self.registry.latent_decoders, self.config.layout
                )
            self.registry.add_decoder(decoder)
            self.decoder = decoder

    def encode_samples(self, samples: Tensor) -> Tensor:
        """Convert images in [0, 1] or log-mel spectrograms to what `prepare_batch` takes."""
        return samples if self._follows_paper else self._latent_transform.encode(samples)

    @torch.no_grad()
    def embed_watermark(self, latents: Tensor, concepts: Concepts, strength: float) -> Embedding:
        """Embed the payloads at `strength`. The other arguments are those of `prepare_batch`."""
        in_latents = self.watermarked_autoencoder
        payloads = copy_to_device(self.registry.get_payloads(concepts), latents.device)
        if len(payloads) != len(latents):
            raise ProvenanceError(f"concepts needs one entry for each of {len(latents)} samples, got {len(payloads)}")
        reference = latents if in_latents or self._follows_paper else self._latent_transform.decode(latents)
        if strength:
            if in_latents and not isinstance(self.decoder, LatentDecoder):
                self.calibrate(latents)
            reference = self._codec.embed_payload(reference, payloads, strength=strength)
        return Embedding(reference if in_latents else self._latent_transform.encode(reference), reference, payloads)

    @torch.no_grad()
    def prepare_batch(self, latents: Tensor, concepts: Concepts, noise: Tensor, timesteps: Tensor) -> WatermarkBatch:
        """Watermark a batch and add noise to it.

        Args:
            latents: Unmarked samples of shape `(batch, channels, *spatial)`, already cropped and flipped. The paper's
                recipe embeds before encoding, so it takes images in [0, 1] or log-mel spectrograms instead.
            concepts: For each sample, a concept name or a list of names. An empty list marks only the model.
            noise: Standard normal noise in the shape of the latents.
            timesteps: Of shape `(batch,)`. On the CPU, they are checked without waiting for the latents' device.

        Raises:
            ProvenanceError: A concept is not in the registry, or `concepts` has the wrong length.
        """
        latents, config, schedule = latents.float(), self.config, self.schedule
        self._check_shapes(latents, noise, timesteps)
        schedule.check_timesteps(timesteps)
        timesteps = copy_to_device(timesteps, latents.device)
        with torch.autocast(latents.device.type, enabled=False):
            embedding = self.embed_watermark(latents, concepts, config.strength)
        clean = attenuated = embedding.latents
        if config.strength and config.input_attenuation and not self._follows_paper:
            attenuated = clean - schedule.clip_to_noise_level(config.input_attenuation * (clean - latents), timesteps)
        noisy = schedule.add_noise(attenuated, noise.float(), timesteps)
        return WatermarkBatch(noisy, timesteps, schedule.get_target(noisy, clean, timesteps), embedding)

    def compute_loss(self, model_output: Tensor, batch: WatermarkBatch) -> Tensor:
        """Return the scalar loss of the denoiser's output for `batch.noisy_latents`."""
        return self.compute_loss_terms(model_output, batch)["loss"].mean()

    def compute_loss_terms(self, model_output: Tensor, batch: WatermarkBatch) -> dict[str, Tensor]:
        """Return each sample's `loss` and, unless the watermark loss is disabled, its terms `ldm` and `bce`."""
        model_output, config, (_, reference, payloads) = model_output.float(), self.config, batch.embedding
        if model_output.shape != batch.target.shape:
            shapes = f"{tuple(batch.target.shape)}, got {tuple(model_output.shape)}"
            raise ProvenanceError(f"model_output must be unpacked, in the shape of the latents {shapes}")
        ldm = self.schedule.compute_loss(model_output, batch.target, batch.timesteps)
        if not (config.strength and config.loss_weight):
            return {"loss": ldm}
        estimate = self.schedule.predict_clean_sample(model_output, batch.noisy_latents, batch.timesteps)
        with torch.autocast(estimate.device.type, enabled=False):
            estimate = estimate if self.watermarked_autoencoder else self._latent_transform.decode(estimate)
            if self._follows_paper:
                bce = compute_hard_label_loss(self._codec, estimate, payloads)
            elif self.uses_tile:
                # The estimate's error at a high noise level is mostly content, which only adds noise to the gradient.
                noise_level = (1 - self.schedule.get_signal_fraction(batch.timesteps)).sqrt()
                logits = self._codec.decode_logits(estimate, reference=reference) / config.strength
                bce = compute_tile_loss(logits, payloads) / (noise_level + _NOISE_OFFSET)
            else:
                # The logits are normalised by the watermark's, so a weaker one would otherwise get larger gradients.
                weights = self.schedule.get_signal_fraction(batch.timesteps) * config.strength
                bce = weights * compute_soft_label_loss(self._codec, estimate, reference, payloads)
        return {"loss": ldm + config.loss_weight * bce, "ldm": ldm, "bce": bce}

    def _check_shapes(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> None:
        autoencoder, shape = self.watermarked_autoencoder, tuple(latents.shape)
        axes = ["frames"] if isinstance(autoencoder, WaveformAutoencoderAdapter) else ["height", "width"]
        if autoencoder and (latents.ndim != 2 + len(axes) or shape[1] != autoencoder.latent_channels):
            expected = f"(batch, {autoencoder.latent_channels}, {', '.join(axes)})"
            raise ProvenanceError(f"latents must be unpacked, of shape {expected}, got {shape}")
        if not self._follows_paper and noise.shape != shape:
            raise ProvenanceError(f"noise must have the shape of the latents {shape}, got {tuple(noise.shape)}")
        if timesteps.shape != shape[:1]:
            raise ProvenanceError(f"timesteps must have the shape {shape[:1]}, got {tuple(timesteps.shape)}")
