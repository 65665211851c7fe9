"""Tiny untrained mirror models."""

import torch
from diffusers import DDIMScheduler

from diffusers_provenance import MirrorDiffusionPipeline, Registry
from diffusers_provenance.codecs import PolytopeCodec
from diffusers_provenance.mirror import Ball
from diffusers_provenance.pipelines.mirror import MirrorSpaceConfig
from diffusers_provenance.pipelines.vector_model import VectorModel

from .images import create_image_registry, create_tiny_pipeline


def create_polytope_registry():
    registry = create_image_registry()
    return Registry(registry.codebook, registry._key, PolytopeCodec(seed="1" * 64))


def create_table_pipeline():
    torch.manual_seed(0)
    model = VectorModel(2, width=8, blocks=1, num_class_embeds=2)
    torch.nn.init.normal_(model.last.weight, std=0.1)
    space = MirrorSpaceConfig(labels=("north", "south"))
    return MirrorDiffusionPipeline(model, DDIMScheduler(clip_sample=False), Ball(), space)


def create_mirror_image_pipeline(constraint=None, registry=None, **unet_config):
    pipeline = MirrorDiffusionPipeline(create_tiny_pipeline(**unet_config).unet, DDIMScheduler(), constraint)
    pipeline.registry, pipeline.codebook = registry, registry and registry.codebook
    return pipeline
