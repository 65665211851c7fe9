"""Image attacks. Each is deterministic."""

import io
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from ...media.image.reading import DecodedImage, load_image
from ...media.image.writing import encode_pil_image
from ...models.autoencoders import AutoencoderAdapter

type ImageAttack = Callable[[Image.Image], Image.Image]


def recompress(image: Image.Image, format: str, quality: int) -> Image.Image:
    """Encode `image` in a lossy Pillow format, and decode it as RGB."""
    return Image.open(io.BytesIO(encode_pil_image(image, format, quality=quality))).convert("RGB")


def _scale(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)


def crop_area(image: Image.Image, area_fraction: float) -> Image.Image:
    """Crop to `area_fraction`. It is off-centre, so as not to preserve the watermark's alignment by accident."""
    width, height = (round(side * area_fraction**0.5) for side in image.size)
    left, top = round(0.37 * (image.width - width)), round(0.71 * (image.height - height))
    return image.crop((left, top, left + width, top + height))


def _add_noise(image: Image.Image, sigma: float) -> Image.Image:
    pixels = np.asarray(image)
    noisy = pixels + np.random.default_rng(0).normal(0, sigma, pixels.shape)
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))


IMAGE_ATTACKS: dict[str, ImageAttack] = {
    "JPEG 75": partial(recompress, format="JPEG", quality=75),
    "JPEG 50": partial(recompress, format="JPEG", quality=50),
    "WebP 75": partial(recompress, format="WEBP", quality=75),
    "half size": partial(_scale, factor=0.5),
    "brightness +20%": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "brightness -20%": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "contrast +20%": lambda image: ImageEnhance.Contrast(image).enhance(1.2),
    "contrast -20%": lambda image: ImageEnhance.Contrast(image).enhance(0.8),
    "crop to half the area": partial(crop_area, area_fraction=0.5),
    "that crop, resized back": lambda image: crop_area(image, 0.5).resize(image.size, Image.Resampling.BICUBIC),
    "horizontal flip": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "quarter turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "greyscale": lambda image: image.convert("L").convert("RGB"),
    "blur, sigma 2": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "noise, sigma 10": partial(_add_noise, sigma=10),
    "rotation by 1 degree": lambda image: image.rotate(1, Image.Resampling.BICUBIC),
    "rotation by 3 degrees": lambda image: image.rotate(3, Image.Resampling.BICUBIC),
    "stretch by 10%": lambda image: image.resize((round(1.1 * image.width), image.height), Image.Resampling.BICUBIC),
}


def create_autoencoder_attacks(autoencoder: AutoencoderAdapter) -> dict[str, ImageAttack]:
    """Return two attacks: a round trip through `autoencoder`, and the same followed by JPEG compression."""
    cache = threading.local()  # both attacks share one round trip

    def reconstruct(image: Image.Image) -> Image.Image:
        if getattr(cache, "image", None) is not image:
            cache.image, cache.result = image, DecodedImage(autoencoder.round_trip(load_image(image).pixels)).to_pil()
        return cache.result

    return {"autoencoder": reconstruct, "autoencoder, then JPEG 75": lambda x: recompress(reconstruct(x), "JPEG", 75)}
