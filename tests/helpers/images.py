"""Seeded images, registries and pixel models."""

import hashlib
from functools import lru_cache

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from PIL import Image, ImageDraw, ImageFilter

from diffusers_provenance import Codebook, Registry
from diffusers_provenance.codecs import EchoCodec
from diffusers_provenance.core.keys import Key
from diffusers_provenance.pipelines.unet2d import WatermarkedUNet2DPipeline


def create_image_registry(concepts=("ana", "bo", "cy"), seed=0):
    key = Key(hashlib.sha256(str(seed).encode()).digest())
    empty = Codebook(
        format_version=1, model_id="acme/v1", modality="image", key_fingerprint=key.fingerprint, concepts=()
    )
    return Registry(empty.with_concepts(concepts), key, EchoCodec())


@lru_cache(maxsize=64)
def _draw_discs(seed):
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (512, 512), "grey")
    draw = ImageDraw.Draw(image)
    for radius in sorted(3 / np.sqrt(random.uniform(0.001, 1, 2500)), reverse=True):
        x, y = random.uniform(0, 512, 2)
        colour = random.uniform(50, 200) + random.normal(0, 12, 3)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=tuple(colour.astype(int).tolist()))
    return image.filter(ImageFilter.GaussianBlur(0.7))


def create_photo(seed, size=(384, 320)):
    """Overlapping discs of all sizes, which have the statistics of a photograph."""
    return _draw_discs(seed).resize(size, Image.Resampling.LANCZOS)


def create_variant(image, index):
    """A copy whose first pixel encodes `index`, so that its content is distinct."""
    variant = image.copy()
    variant.putpixel((0, 0), (128, index // 256, index % 256))
    return variant


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_names(result):
    return [match.name for match in result.concepts]


def compute_psnr(first, second):
    return 10 * np.log10(255**2 / np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2))


def create_tiny_pipeline(scheduler=None, vae=None, **changes):
    torch.manual_seed(0)
    config = {
        "sample_size": 32,
        "block_out_channels": (8, 8),
        "down_block_types": ("DownBlock2D",) * 2,
        "up_block_types": ("UpBlock2D",) * 2,
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "add_attention": False,
    }
    return WatermarkedUNet2DPipeline(UNet2DModel(**config | changes).eval(), scheduler or DDIMScheduler(), vae)


def create_learning_pipeline():
    """Narrower than the quickstart's model. It learns watermarks in a third of the time, with worse images."""
    blocks = {"down_block_types": ("DownBlock2D",) * 3, "up_block_types": ("UpBlock2D",) * 3}
    scheduler = DDIMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample")
    return create_tiny_pipeline(scheduler, block_out_channels=(16, 16, 32), norm_num_groups=4, **blocks)
