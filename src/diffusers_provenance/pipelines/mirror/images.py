"""The parts of a mirror pipeline that only image models need: their inputs, sampling, watermark and likelihood."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ...codecs import PolytopeCodec
from ...core import Codebook, ProvenanceError
from ...media.image.reading import load_image
from ...mirror import Constraint
from ...models.schedules import VariancePreservingSchedule
from ...registry import Registry
from ..base import DEFAULT_STEPS, ProvenancePipeline
from ..denoising import check_finite, denoise
from ..output_types import Images
from .bound import Replicates, estimate_bounds


def load_conditioning_images(unet: ModelMixin, image: Any) -> Tensor:
    """Return the inputs of the restoration model `unet`, as `(images, channels, height, width)` in [-1, 1]."""
    sources = image if isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4 else [image]
    images = [load_image(source).composited_pixels for source in sources]
    multiple = 2 ** (len(unet.down_blocks) - 1)
    if len({x.shape[2:] for x in images}) != 1 or any(side % multiple for side in images[0].shape[2:]):
        raise ProvenanceError(f"the images must share one size, whose sides are multiples of {multiple}")
    is_greyscale = unet.config.out_channels == 1
    return 2 * torch.cat([x.mean(1, True) if is_greyscale else x.expand(-1, 3, -1, -1) for x in images]) - 1


def _run_unet(
    unet: ModelMixin, sample: Tensor, timestep: Tensor, labels: Tensor | None, images: Tensor | None
) -> Tensor:
    """Return the output of `unet` in the dtype of `sample`. `images` are the inputs of a restoration model."""
    inputs = sample if images is None else torch.cat([sample, images.to(sample)], dim=1)
    return unet(inputs.to(unet.dtype), timestep, labels).sample.to(sample)


def denoise_images(
    pipeline: ProvenancePipeline,
    shape: tuple[int, ...],
    labels: Tensor | None,
    images: Tensor | None,
    *,
    step_count: int | None,
    latents: Tensor | None,
    **options: Any,
) -> Tensor:
    """Return dual samples in float32 whatever the denoiser's dtype: half precision cannot resolve the boundary."""
    device, predict = pipeline._execution_device, partial(_run_unet, pipeline.unet, labels=labels, images=images)
    noise = randn_tensor(shape, options["generator"], device, torch.float32) if latents is None else latents
    step_count = DEFAULT_STEPS if step_count is None else step_count
    dual = denoise(pipeline, predict, noise.to(device, torch.float32), step_count, **options)
    return check_finite(dual, pipeline.unet.dtype)


def estimate_image_likelihoods(
    pipeline: ProvenancePipeline,
    constraint: Constraint,
    x: Tensor,
    labels: Tensor | None,
    images: Tensor | None,
    replicates: Replicates,
    seed: int,
) -> Tensor:
    """Return the bound of each image of `x`. `labels` and `images` have one entry, or one for each."""

    def predict(noisy: Tensor, timesteps: Tensor, indices: Tensor) -> Tensor:
        inputs = (None if values is None else values[indices.cpu() % len(values)] for values in (labels, images))
        return _run_unet(pipeline.unet, noisy, timesteps, *inputs)

    schedule, dual = VariancePreservingSchedule(pipeline.scheduler), constraint.to_dual(x)
    latents, generators = dual.float().to(pipeline._execution_device), replicates.create_generators(x, seed)
    estimate = partial(estimate_bounds, schedule, predict, latents, torch.ones_like(latents, dtype=torch.bool))
    bounds = [
        estimate(generators[i :: replicates.estimate_count], replicates.pair_count)
        for i in range(replicates.estimate_count)
    ]
    return torch.stack(bounds).mean(dim=0) - constraint.log_det(dual)


def create_image_mapper(
    constraint: Constraint | None,
    registry: Registry | None,
    codebook: Codebook | None,
    concepts: Sequence[str | Sequence[str]],
) -> Callable[[Tensor, str], Images]:
    """Return the map from dual samples to images. Without a `constraint`, it embeds the watermarks of `concepts`."""
    if constraint:
        return lambda dual, output_type: VaeImageProcessor().postprocess(constraint.to_primal(dual), output_type)
    if registry is None or not isinstance(codec := registry.codec, PolytopeCodec):
        raise ProvenanceError("this model's watermark comes from secret tokens: pass its polytope registry")
    registry.codebook.check_same_key(codebook)
    if not all(concepts):
        raise ProvenanceError("pass concept= to select the concept that the samples are attributed to")
    payloads = registry.get_payloads(concepts)

    def map_to_images(dual: Tensor, output_type: str) -> Images:
        primal = codec.create_constraint(dual.shape[1:], payloads, value_range=2).to_primal(dual)
        images = VaeImageProcessor().postprocess(primal, output_type)
        # Clipping and quantisation can move an image out of the polytope. `mark` projects it back, or raises.
        for index, concept in enumerate(concepts):
            images[index] = registry.mark(images[index], concept)
        return images

    return map_to_images
