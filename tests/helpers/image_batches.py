"""A batch of images of one size that take every path of attribution."""

from functools import cache

import numpy as np
import torch
from PIL import Image, ImageOps

from diffusers_provenance.codecs import TileDecoder
from diffusers_provenance.codecs.tile.layout import BIT_INDICES, get_basis

from .images import create_image_registry, create_photo

SIZE = 232, 184


def add_tile(registry, image, concept):
    """Return `image` with the watermark that a latent model with a stride of 4 renders."""
    tile = torch.tensordot(registry.get_payloads([concept])[0, BIT_INDICES].cpu(), get_basis(32), 1).numpy()
    pattern = 0.5 * tile[np.arange(image.height)[:, None] % 32, np.arange(image.width) % 32, None]
    return Image.fromarray((np.asarray(image) + pattern).round().clip(0, 255).astype(np.uint8))


@cache
def create_mixed_batch():
    """Return a registry on the CPU with a tile decoder, the images, and the sorted concepts of each."""
    registry = create_image_registry().to("cpu")
    registry.add_decoder(TileDecoder.from_stride(4))
    ana, bo = (registry.mark(create_photo(seed, SIZE), name) for seed, name in enumerate(["ana", "bo"]))
    sample, page = add_tile(registry, create_photo(2, SIZE), "cy"), Image.new("RGB", SIZE, "white")
    page.paste(bo.resize((174, 138)), (31, 17))
    images = [ana, ImageOps.mirror(bo), sample, sample.crop((9, 5, 212, 166)).resize(SIZE), page]
    images += [create_photo(3, SIZE), Image.new("RGB", SIZE, "grey")]
    return registry, images, [["ana"], ["bo"], ["cy"], ["cy"], ["bo"], [], []]
