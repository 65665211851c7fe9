"""The AudioLDM family of `DualMarkAudioPipeline`. It takes the arguments of Diffusers' deprecated pipeline."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from diffusers import AudioPipelineOutput, ModelMixin, SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..core import ProvenanceError
from ..models.audio_autoencoders import MelAutoencoderAdapter
from .base import DEFAULT_STEPS
from .denoising import Generators, StepCallback, check_finite, denoise
from .mel_models import GriffinLim, MelPipeline

_MIN_FRAME_COUNT = 8


class DualMarkAudioLDMPipeline(MelPipeline):
    """AudioLDM: a UNet on the latents of a log-mel spectrogram, conditioned on a CLAP text embedding.

    Args:
        vae: The spectrogram autoencoder.
        text_encoder: CLAP's text model with its projection.
        tokenizer: The text encoder's tokenizer.
        unet: The denoiser, which takes the text embedding as `class_labels`.
        scheduler: Any Diffusers scheduler that matches the denoiser's noise schedule.
        vocoder: HiFi-GAN, or `None` for Griffin-Lim.
    """

    model_cpu_offload_seq = "text_encoder->unet->vae->vocoder"
    stock_class = "AudioLDMPipeline"
    _callback_tensor_inputs = ("latents", "noise_pred", "prompt_embeds")

    def __init__(
        self,
        vae: ModelMixin,
        text_encoder: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        vocoder: nn.Module | GriffinLim | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(
            vae=vae, text_encoder=text_encoder, tokenizer=tokenizer, unet=unet, scheduler=scheduler, vocoder=vocoder
        )

    def embed_prompts(self, prompts: str | Sequence[str]) -> Tensor:
        """Return unit-length text embeddings, `(prompts, features)`."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        tokens = self.tokenizer(prompts, padding=True, truncation=True, return_tensors="pt").to(self._execution_device)
        output = self.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)
        return nn.functional.normalize(output.text_embeds, dim=1)

    def mel_spectrogram_to_waveform(self, mel_spectrogram: Tensor) -> Tensor:
        """Convert `(batch, 1, frames, bands)` to float32 waveforms `(batch, samples)` on the CPU."""
        return self.vocoder(mel_spectrogram.squeeze(1).to(getattr(self.vocoder, "dtype", torch.float32))).cpu().float()

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        audio_length_in_s: float | None = None,
        num_inference_steps: int = DEFAULT_STEPS,
        guidance_scale: float = 2.5,
        negative_prompt: str | Sequence[str] | None = None,
        num_waveforms_per_prompt: int = 1,
        eta: float = 0.0,
        generator: Generators = None,
        latents: Tensor | None = None,
        prompt_embeds: Tensor | None = None,
        negative_prompt_embeds: Tensor | None = None,
        return_dict: bool = True,
        callback: Callable[[int, Tensor, Tensor], None] | None = None,
        callback_steps: int = 1,
        cross_attention_kwargs: dict[str, Any] | None = None,
        output_type: Literal["np", "pt", "latent"] = "np",
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> AudioPipelineOutput | tuple[NDArray | Tensor]:
        """Generate `num_waveforms_per_prompt` waveforms for each prompt.

        Args:
            prompt: One or more text prompts.
            audio_length_in_s: The duration. By default, the one that the model was trained on.
            num_inference_steps: The number of denoising steps.
            guidance_scale: The classifier-free guidance scale. Guidance is disabled at 1 or less.
            negative_prompt: One negative prompt, or one for each prompt.
            num_waveforms_per_prompt: The number of waveforms for each prompt.
            eta: DDIM's noise scale. Other schedulers ignore it.
            generator: The source of randomness, or one for each waveform.
            latents: The initial noise, `(waveforms, channels, frames, bands)` in latent units.
            prompt_embeds: The result of `embed_prompts`, in place of `prompt`.
            negative_prompt_embeds: The result of `embed_prompts`, in place of `negative_prompt`.
            return_dict: Whether to return an output object instead of a tuple.
            callback: The stock pipeline's `callback(step, timestep, latents)`.
            callback_steps: The interval, in steps, between calls of `callback`.
            cross_attention_kwargs: Passed to the UNet's attention processors.
            output_type: The format of the waveforms. `"latent"` skips decoding.
            callback_on_step_end: Called as `callback(pipeline, step, timestep, tensors)` after each step. It returns
                a dict, whose `latents` and `prompt_embeds` are used from then on.
            callback_on_step_end_tensor_inputs: The keys of `tensors`: `latents`, `noise_pred` or `prompt_embeds`.
                With guidance, `prompt_embeds` has the negative embeddings first.

        Returns:
            An output whose `audios` are `(waveforms, samples)` at `sampling_rate`, or a tuple that contains them.

        Raises:
            ProvenanceError: If the arguments conflict or are out of range, or the samples are not finite.

        Example:
            ```python
            audio = pipe("This is a harp music piece", audio_length_in_s=10).audios[0]
            ```
        """
        if (prompt is None) == (prompt_embeds is None):
            raise ProvenanceError("pass either prompt or prompt_embeds")
        if output_type not in ("np", "pt", "latent"):
            raise ProvenanceError(f"output_type must be 'np', 'pt' or 'latent', got {output_type!r}")
        autoencoder, hop_length = MelAutoencoderAdapter(self.vae), math.prod(self.vocoder.config.upsample_rates)
        default_length = self.sample_shape[0] * hop_length
        length = default_length if audio_length_in_s is None else int(audio_length_in_s * self.sampling_rate)
        if length < _MIN_FRAME_COUNT * hop_length:
            raise ProvenanceError(f"audio_length_in_s must cover {_MIN_FRAME_COUNT} frames, got {audio_length_in_s}")
        if num_waveforms_per_prompt < 1:
            raise ProvenanceError(f"num_waveforms_per_prompt must be positive, got {num_waveforms_per_prompt}")
        embeddings = self.embed_prompts(prompt or "") if prompt_embeds is None else prompt_embeds
        waveform_count = len(embeddings) * num_waveforms_per_prompt
        if is_guided := guidance_scale > 1:
            if negative_prompt_embeds is None:
                negative_prompt_embeds = self.embed_prompts(negative_prompt or "")
            if (negative_count := len(negative_prompt_embeds)) not in (1, len(embeddings)):
                raise ProvenanceError(f"got {negative_count} negative prompts for {len(embeddings)} prompts")
            embeddings = torch.cat([negative_prompt_embeds.to(embeddings).expand_as(embeddings), embeddings])
        device, dtype, stride = self._execution_device, self.unet.dtype, autoencoder.stride
        embeddings = embeddings.to(device, dtype).repeat_interleave(num_waveforms_per_prompt, dim=0)
        if latents is None:
            size = math.ceil(length / hop_length / stride), self.vocoder.config.model_in_dim // stride
            latents = randn_tensor((waveform_count, self.unet.config.in_channels, *size), generator, device, dtype)

        def predict(sample: Tensor, timestep: Tensor, prompt_embeds: Tensor) -> Tensor:
            batch = torch.cat([sample, sample]) if is_guided else sample
            output = self.unet(batch, timestep, None, prompt_embeds, cross_attention_kwargs=cross_attention_kwargs)[0]
            return output[:waveform_count].lerp(output[waveform_count:], guidance_scale) if is_guided else output

        if callback:
            if callback_on_step_end:
                raise ProvenanceError("pass callback or callback_on_step_end, not both")

            def callback_on_step_end(_: object, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> Any:
                if step % callback_steps == 0:
                    callback(step, timestep, tensors["latents"])
                return tensors

        inputs = callback_on_step_end, callback_on_step_end_tensor_inputs, {"prompt_embeds": embeddings}
        noise = latents.to(device, dtype)
        samples = denoise(self, predict, noise, num_inference_steps, *inputs, eta=eta, generator=generator)
        if output_type != "latent":
            samples = self.mel_spectrogram_to_waveform(autoencoder.decode(samples))[:, :length]
        check_finite(samples, dtype)
        audios = samples.numpy() if output_type == "np" else samples
        self.maybe_free_model_hooks()
        return AudioPipelineOutput(audios) if return_dict else (audios,)
