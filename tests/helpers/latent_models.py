"""Tiny latent models of each family, in stock Diffusers pipelines."""

import string

import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    EulerDiscreteScheduler,
    LDMPipeline,
    PNDMScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
    VQModel,
)
from peft import LoraConfig
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from diffusers_provenance import WatermarkedLDMPipeline
from diffusers_provenance.pipelines.watermark_metadata import BaseModelReference, WatermarkMetadata

from .images import create_image_registry, create_tiny_pipeline

_AUTOENCODER_CONFIG = {
    "block_out_channels": (16, 16),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "latent_channels": 3,
    "norm_num_groups": 1,
    "mid_block_add_attention": False,
    "scaling_factor": 1.0,
}


def create_random_vae(**changes):
    torch.manual_seed(0)
    return AutoencoderKL(**_AUTOENCODER_CONFIG | changes).eval()


@torch.no_grad()
def create_invertible_vae():
    """A 2x downsampler and upsampler. As with a trained autoencoder, encoding a decoded image recovers its latents."""
    vae = AutoencoderKL(**_AUTOENCODER_CONFIG).eval()
    for name, layer in vae.named_modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.zeros_(layer.bias)
            (nn.init.zeros_ if "resnets" in name else nn.init.dirac_)(layer.weight)
    for network, gain in ((vae.encoder, 0.5), (vae.decoder, 0.12)):
        network.conv_norm_out.bias.fill_(8)  # where SiLU is nearly linear
        network.conv_out.weight.mul_(gain)
        network.conv_out.bias.fill_(-8 * gain)
    return vae


def _create_text_components(model_class=CLIPTextModel):
    tokens = [*string.ascii_lowercase, ",", *(f"{letter}</w>" for letter in string.ascii_lowercase + ",")]
    vocab = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *tokens])}
    sizes = {"hidden_size": 16, "projection_dim": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = CLIPTextConfig(vocab_size=len(vocab), num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **sizes)
    return model_class(config).eval(), CLIPTokenizer(vocab=vocab, merges=[], model_max_length=24)


def _create_unet(**changes):
    config = {
        "sample_size": 16,
        "block_out_channels": (16, 16),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
        "cross_attention_dim": 16,
    }
    return UNet2DConditionModel(**config | changes).eval()


def create_stock_pipeline(family, vae=None):
    vae = vae or create_random_vae()
    channels = dict.fromkeys(["in_channels", "out_channels"], vae.config.latent_channels)
    torch.manual_seed(0)
    if family == "vq":
        unet = create_tiny_pipeline(sample_size=16).unet
        return LDMPipeline(VQModel(**_AUTOENCODER_CONFIG).eval(), unet, DDIMScheduler(clip_sample=False))
    if family == "sdxl":
        encoder, tokenizer = _create_text_components()
        encoder_2, tokenizer_2 = _create_text_components(CLIPTextModelWithProjection)
        embedding_config = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        unet = _create_unet(
            cross_attention_dim=32, projection_class_embeddings_input_dim=40, **embedding_config, **channels
        )
        scheduler = EulerDiscreteScheduler(steps_offset=1)
        return StableDiffusionXLPipeline(vae, encoder, encoder_2, tokenizer, tokenizer_2, unet, scheduler)
    scheduler = PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    if family == "sd2":
        scheduler = DDIMScheduler(prediction_type="v_prediction", clip_sample=False, steps_offset=1)
    unet = _create_unet(use_linear_projection=family == "sd2", **channels)
    return StableDiffusionPipeline(
        vae, *_create_text_components(), unet, scheduler, None, None, requires_safety_checker=False
    )


def create_watermarked_pipeline(family):
    pipeline = WatermarkedLDMPipeline.from_pipe(create_stock_pipeline(family))
    pipeline.codebook = create_image_registry().codebook
    labels, template = (("ana", "cy"), ("cy",), ("bo",)), "{text} by {concept}"
    pipeline.marks = WatermarkMetadata(format_version=1, labels=labels, status="learned", template=template)
    return pipeline


def create_lora_pipeline(base_model):
    """A Stable Diffusion pipeline with a random adapter. `base_model` must name a saved "sd1" pipeline."""
    pipeline = create_watermarked_pipeline("sd1")
    pipeline.unet.add_adapter(LoraConfig(r=2, lora_alpha=5, target_modules=["to_v"], init_lora_weights=False))
    base = BaseModelReference(name=str(base_model), revision=None, variant=None, sample_size=16)
    pipeline.marks = pipeline.marks.model_copy(update={"base": base})
    return pipeline


def create_conditional_pipeline(vae=None):
    pipeline = create_tiny_pipeline(vae=vae, num_class_embeds=2)
    pipeline.codebook = create_image_registry().codebook
    pipeline.marks = WatermarkMetadata(format_version=1, labels=(("bo",), ("ana",)), status="learned")
    return pipeline


def generate_images(pipeline, *prompt, **options):
    """Seeded images as an array. A text-conditioned pipeline gets a default prompt."""
    prompt = prompt or (["a fox"] if "text_encoder" in pipeline.components else [])
    options = {"num_inference_steps": 3, "output_type": "np", "generator": torch.manual_seed(1)} | options
    return pipeline(*prompt, **options).images
