"""Pipelines as fine-tuning leaves them, with a random update in place of training."""

import torch

from diffusers_provenance.models.backbones import create_backbone
from diffusers_provenance.pipelines.watermark_metadata import WatermarkMetadata
from diffusers_provenance.training.finetuning.config import BaseModelOptions
from diffusers_provenance.training.finetuning.model import get_adapter_base, load_base_pipeline, prepare_denoiser
from diffusers_provenance.training.promark import ProMarkConfig

from .images import create_image_registry


def load_training_pipeline(base_model, precision="no", **changes):
    """Return the base pipeline of a run, and the run's options."""
    options = BaseModelOptions(pretrained_model_name_or_path=str(base_model), **changes)
    return load_base_pipeline(options, ProMarkConfig.defaults, precision), options


@torch.no_grad()
def create_finetuned_pipeline(base_model, precision="no", **changes):
    """Return a pipeline that was trained at three times its smallest resolution, and the run's options."""
    pipeline, options = load_training_pipeline(base_model, precision, **changes)
    backbone = create_backbone(pipeline)
    backbone.set_resolution(3 * backbone.latent_transform.stride * backbone.size_multiple)
    torch.manual_seed(0)
    rates, _ = prepare_denoiser(options, backbone, None, precision)
    for parameter in map(pipeline.denoiser.get_parameter, rates):
        parameter += 0.05 * torch.randn_like(parameter)
    pipeline.codebook, base = create_image_registry().codebook, get_adapter_base(options, backbone)
    pipeline.marks = WatermarkMetadata(format_version=1, labels=(("ana",),), status="learned", base=base)
    return pipeline, options
