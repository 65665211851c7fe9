"""Stable Diffusion 1.5's architecture at full size, with random weights, which run as fast as the real ones."""

from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer


def _create_random_vae() -> AutoencoderKL:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512, **blocks)


def create_full_size_unet() -> UNet2DConditionModel:
    """Create the denoiser alone."""
    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768)


def create_full_size_pipeline(*, real_autoencoder: bool) -> StableDiffusionPipeline:
    """Create the pipeline. With `real_autoencoder`, the autoencoder's pretrained weights are downloaded."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    return StableDiffusionPipeline(
        AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse") if real_autoencoder else _create_random_vae(),
        CLIPTextModel(CLIPTextConfig(**sizes)),
        CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[], model_max_length=77),
        create_full_size_unet(),
        DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
