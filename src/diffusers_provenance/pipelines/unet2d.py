"""The family of `WatermarkedLDMPipeline` without a text encoder. Diffusers has no pipeline that passes class labels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, Literal, override

import torch
from diffusers import ImagePipelineOutput, ModelMixin, SchedulerMixin, UNet2DModel
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils.torch_utils import randn_tensor, unwrap_module
from torch import Tensor, nn

from ..core import Label, ProvenanceError
from ..models.autoencoders import AutoencoderAdapter
from ..models.backbones.unet import get_deep_resnets
from ..models.schedules import create_schedule
from .base import DEFAULT_STEPS, format_instruction
from .denoising import ClassLabels, Generators, StepCallback, check_finite, denoise, prepare_class_labels
from .families import IMAGE
from .output_types import Images
from .watermarked_ldm import WatermarkedLDMPipeline

_STOCK_CLASS_BY_SCHEDULER = {"DDIMScheduler": "DDIMPipeline", "DDPMScheduler": "DDPMPipeline"}
# The signal fractions at which the content is decided. Guidance at lower noise would amplify the watermark.
_GUIDANCE_INTERVAL = 0.005, 0.67


class WatermarkedUNet2DPipeline(WatermarkedLDMPipeline):
    """An unconditional or class-conditional `UNet2DModel`, on pixels or on latents.

    Args:
        unet: The denoiser.
        scheduler: Any Diffusers scheduler that matches the denoiser's noise schedule.
        vae: The KL or VQ autoencoder of a latent model.
        vqvae: `LDMPipeline`'s name for `vae`. It is registered as `vae`.
        default_guidance_scale: The `guidance_scale` of a call that passes none. `None` means 1.

    Raises:
        ProvenanceError: If `unet` is not a `UNet2DModel`.
    """

    model_cpu_offload_seq = "unet->vae"
    _optional_components: ClassVar[list[str]] = ["vae", "vqvae"]
    _callback_tensor_inputs = ("latents", "noise_pred", "class_labels")

    def __init__(
        self,
        unet: UNet2DModel,
        scheduler: SchedulerMixin,
        vae: ModelMixin | None = None,
        vqvae: ModelMixin | None = None,
        default_guidance_scale: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(unwrap_module(unet), UNet2DModel):
            raise ProvenanceError(f"without a text encoder, unet must be a UNet2DModel, got a {type(unet).__name__}")
        self.register_modules(unet=unet, scheduler=scheduler, vae=vqvae if vae is None else vae, vqvae=None)
        self.register_to_config(default_guidance_scale=default_guidance_scale)

    @override
    def _update_index(self, index: dict[str, Any]) -> dict[str, Any]:
        is_unconditional_on_pixels = self.vae is None and not self.unet.config.num_class_embeds
        stock_class = is_unconditional_on_pixels and _STOCK_CLASS_BY_SCHEDULER.get(type(self.scheduler).__name__)
        index = {name: entry for name, entry in index.items() if entry not in (None, [None, None])}
        return index | {"_class_name": stock_class or format_instruction(IMAGE, IMAGE)}

    @property
    @override
    def conditioning_labels(self) -> list[Label]:
        class_count = self.unet.config.num_class_embeds or 0
        return list(self.marks.labels) if class_count and self.marks else [(str(i),) for i in range(class_count)]

    def unconditional_unet(self, concept: str) -> UNet2DModel:
        """Copy the UNet with one label's embedding added to a bias, for stock pipelines, which pass no labels.

        Args:
            concept: One of `labels`.

        Returns:
            An unconditional UNet whose samples have that label's watermark. They are not guided, so their content
            follows the label less closely.

        Raises:
            ProvenanceError: If the model has no such label.

        Example:
            ```python
            stock = DDIMPipeline(pipe.unconditional_unet(pipe.labels[0]), pipe.scheduler)
            ```
        """
        label_index = self.get_label_index(concept)
        weights = {name: tensor.clone() for name, tensor in unwrap_module(self.unet).state_dict().items()}
        weights["time_embedding.linear_2.bias"] += weights.pop("class_embedding.weight")[label_index]
        unet = UNet2DModel.from_config({**self.unet.config, "num_class_embeds": None})
        unet.load_state_dict(weights, assign=True)
        return unet.eval()

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        class_labels: ClassLabels = None,
        batch_size: int = 1,
        num_images_per_prompt: int = 1,
        num_inference_steps: int = DEFAULT_STEPS,
        guidance_scale: float | None = None,
        eta: float = 0.0,
        generator: Generators = None,
        latents: Tensor | None = None,
        output_type: Literal["pil", "np", "pt", "latent"] = "pil",
        return_dict: bool = True,
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> ImagePipelineOutput | tuple[Images]:
        """Generate `batch_size * num_images_per_prompt` images for each label.

        Args:
            prompt: One or more of `labels`. Without it or `class_labels`, a conditional model uses random labels.
            class_labels: Indices into `labels`, in place of `prompt`.
            batch_size: The number of images for each label.
            num_images_per_prompt: Multiplies `batch_size`.
            num_inference_steps: The number of denoising steps.
            guidance_scale: Classifier-free guidance away from the mean of all labels, in the steps that decide the
                content. 1 disables it. By default, `config.default_guidance_scale`.
            eta: DDIM's noise scale. Other schedulers ignore it.
            generator: The source of randomness, or one for each image.
            latents: The initial noise, `(images, channels, height, width)`.
            output_type: The format of the images. `"latent"` skips decoding.
            return_dict: Whether to return an output object instead of a tuple.
            callback_on_step_end: Called as `callback(pipeline, step, timestep, tensors)` after each step. It returns
                a dict, whose `latents` and `class_labels` are used from then on.
            callback_on_step_end_tensor_inputs: The keys of `tensors`: `latents`, `noise_pred` or `class_labels`.

        Returns:
            An output whose `images` are ordered by label, or a tuple that contains them.

        Raises:
            ProvenanceError: If a label is unknown, an argument is out of range, or the samples are not finite.

        Example:
            ```python
            images = pipe(["hills", "towers"], num_images_per_prompt=2, generator=torch.manual_seed(0)).images
            ```
        """
        if output_type not in ("pil", "np", "pt", "latent"):
            raise ProvenanceError(f"output_type must be 'pil', 'np', 'pt' or 'latent', got {output_type!r}")
        if min(batch_size, num_images_per_prompt) < 1:
            raise ProvenanceError("batch_size and num_images_per_prompt must be at least 1")
        device, dtype, config = self._execution_device, self.unet.dtype, self.unet.config
        image_count = batch_size * num_images_per_prompt
        if (labels := prepare_class_labels(self, prompt, class_labels, image_count, generator)) is not None:
            image_count = len(labels)
        if latents is None:
            size = (config.sample_size,) * 2 if isinstance(config.sample_size, int) else config.sample_size
            latents = randn_tensor((image_count, config.in_channels, *size), generator, device, dtype)
        elif labels is not None and len(latents) != image_count:
            raise ProvenanceError(f"got {len(latents)} latents for {image_count} images")
        if guidance_scale is None:
            default_scale = self.config.default_guidance_scale
            guidance_scale = 1.0 if default_scale is None else default_scale
        elif not 0 <= guidance_scale < math.inf:
            raise ProvenanceError(f"guidance_scale must be finite and at least 0, got {guidance_scale}")
        elif labels is None and guidance_scale != 1:
            raise ProvenanceError(f"this model has no class labels, so guidance_scale must be 1, got {guidance_scale}")
        predict = partial(self._predict_output, guidance_scale=guidance_scale)
        inputs = callback_on_step_end, callback_on_step_end_tensor_inputs, {"class_labels": labels}
        noise = latents.to(device, dtype)
        samples = denoise(self, predict, noise, num_inference_steps, *inputs, eta=eta, generator=generator)
        if self.vae is not None and output_type != "latent":
            samples = (2 * AutoencoderAdapter(self.vae).decode(samples) - 1).to(samples.dtype)
        images = VaeImageProcessor().postprocess(check_finite(samples, dtype), output_type)
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images) if return_dict else (images,)

    def _predict_output(
        self, sample: Tensor, timestep: Tensor, class_labels: Tensor | None, guidance_scale: float
    ) -> Tensor:
        output = self.unet(sample, timestep, class_labels).sample
        if class_labels is None or guidance_scale == 1:
            return output
        minimum, maximum = _GUIDANCE_INTERVAL
        if not minimum <= create_schedule(self.scheduler).get_signal_fraction(timestep[None]) <= maximum:
            return output
        with _average_deep_labels(unwrap_module(self.unet), timestep.to(sample.device)):
            unconditional = self.unet(sample, timestep, class_labels).sample
        return unconditional + guidance_scale * (output - unconditional)


@contextmanager
def _average_deep_labels(unet: UNet2DModel, timestep: Tensor) -> Iterator[None]:
    """Give the deep blocks the mean effect of all labels, which stands in for a null label.

    The other blocks keep the sample's label. There it selects the watermark, which guidance would amplify into grain.
    """
    labels = torch.arange(unet.config.num_class_embeds, device=timestep.device)
    embeddings = unet.time_embedding(unet.time_proj(timestep[None]).to(unet.dtype)) + unet.class_embedding(labels)

    def replace_input(mean: Tensor, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return mean.expand_as(inputs[0])

    with ExitStack() as hooks:
        for resnet in get_deep_resnets(unet).values():
            hook = partial(replace_input, resnet.nonlinearity(embeddings).mean(dim=0))
            hooks.enter_context(resnet.time_emb_proj.register_forward_pre_hook(hook))
        yield
