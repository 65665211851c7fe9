"""Small base models of 32 px images that need no download."""

from pathlib import Path

import torch
from diffusers import DDIMScheduler, UNet2DModel

from ..pipelines.unet2d import WatermarkedUNet2DPipeline


def _create_pipeline(unet: UNet2DModel) -> WatermarkedUNet2DPipeline:
    # A small network learns clean shapes in far fewer steps if it predicts the sample instead of the noise.
    return WatermarkedUNet2DPipeline(unet, DDIMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample"))


def create_image_pipeline() -> WatermarkedUNet2DPipeline:
    """Return an untrained pipeline. It seeds PyTorch's global generator with 0."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 4, "up_block_types": ("UpBlock2D",) * 4, "layers_per_block": 1}
    sizes = {"block_out_channels": (32, 32, 64, 64), "norm_num_groups": 8, "attention_head_dim": 32}
    return _create_pipeline(UNet2DModel(32, **sizes, **blocks))


def load_pretrained_pipeline() -> WatermarkedUNet2DPipeline:
    """Load the bundled model of the synthetic styles, which are its class labels. It has no watermark."""
    return _create_pipeline(UNet2DModel.from_pretrained(Path(__file__).with_name("unet"), dtype=torch.float32))
