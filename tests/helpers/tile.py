"""An autoencoder that renders every harmonic of the tile, and costs almost nothing."""

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from diffusers.models.autoencoders.vae import DecoderOutput

from diffusers_provenance.media.image.reading import DecodedImage, load_image

from .images import create_photo
from .latent_models import create_random_vae


class PatchAutoencoder(AutoencoderKL):
    """Each of its channels is one luma sample of a square patch. It generates grey images."""

    def _encode(self, x):
        luma = F.interpolate(x.mean(dim=1, keepdim=True), scale_factor=self.patch_size / self.stride, mode="area")
        mean = F.pixel_unshuffle(2 * luma, self.patch_size)
        return torch.cat([mean, torch.full_like(mean, -30)], dim=1)

    def _decode(self, z, return_dict=True):
        luma = F.pixel_shuffle(z / 2, self.patch_size)
        luma = F.interpolate(luma, scale_factor=self.stride / self.patch_size, mode="bicubic")
        return DecoderOutput(sample=luma.expand(-1, 3, -1, -1))

    @property
    def patch_size(self):
        return round(self.config.latent_channels**0.5)

    @property
    def stride(self):
        return 2 ** (len(self.config.block_out_channels) - 1)


def create_patch_vae(stride=2, channel_count=4):
    count = stride.bit_length()
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * count, "up_block_types": ("UpDecoderBlock2D",) * count}
    config = create_random_vae(block_out_channels=(4,) * count, shift_factor=0.0, **blocks).config
    return PatchAutoencoder.from_config(config, latent_channels=channel_count).eval()


@torch.no_grad()
def generate_image(objective, concepts, size, seed=0):
    """The image of a model that reproduces its training target."""
    autoencoder = objective.watermarked_autoencoder
    latents = autoencoder.encode(load_image(create_photo(seed, size)).pixels)
    marked = objective.embed_watermark(latents, [concepts], objective.config.strength).latents
    return DecodedImage(autoencoder.decode(marked).clamp(0, 1)).to_pil()
