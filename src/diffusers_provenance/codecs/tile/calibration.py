"""Finds the change to an autoencoder's latents that its decoder renders as each bit of the tile.

The probe images are synthetic, so the result depends only on the autoencoder and the training size. Every process of a
run, and every later run, thus embeds the same watermark.
"""

import logging
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import track_progress
from ...models.autoencoders import AutoencoderAdapter, quantize_to_8_bits
from ..base import scatter_logits
from ..dsp import image as dsp
from .decoder import TileDecoder
from .embedding import LatentTile
from .layout import BIT_INDICES, SAMPLES_PER_PERIOD, get_basis, get_harmonics

logger = logging.getLogger(__name__)

_IMAGE_COUNT, _PERIOD_COUNT, _DISC_COUNT = 12, 2, 150
_MIN_ROUND_COUNT, _SAMPLES_PER_WEIGHT, _PROBE_RMS = 2, 12, 0.1
_SPECTRAL_SLOPE, _MAX_NORM_RATIO = 1.2, 2.0
# The signal-to-noise ratio of a bit in `_REFERENCE_PERIOD_COUNT` periods of a probe image, at a strength of 1.
_TARGET_SNR, _REFERENCE_PERIOD_COUNT = 1.386, 64
# The tile's power falls with this power of the area, below and above the reference. With exponents under 1, a larger
# image has a larger margin for crops and for smaller outputs.
_AREA_EXPONENTS = (5 / 6, 1 / 2)
_MAX_RMS = 0.4  # relative to normalised latents


def _draw_discs(side: int, generator: torch.Generator) -> Tensor:
    """Return overlapping discs of all sizes with some texture: the dead leaves model of natural images."""
    positions = (torch.arange(2 * side) + 0.5) / (2 * side)
    y, x, size = torch.rand(3, _DISC_COUNT, 1, 1, generator=generator)
    is_inside = torch.hypot(positions[:, None] - y, positions - x) < 0.03 / (size + 1e-3) ** 0.7
    colours = 0.1 + 0.5 * torch.rand(_DISC_COUNT, 1, generator=generator)
    colours = colours + 0.25 * torch.rand(_DISC_COUNT, 3, generator=generator)
    image = colours[is_inside.byte().argmax(dim=0)].permute(2, 0, 1)[None]
    noise = torch.randn(1, 1, side, side, generator=generator)
    texture = sum(sigma * dsp.blur(noise, sigma) for sigma in (0.7, 1.5, 3.0, 6.0, 12.0))
    return (F.avg_pool2d(image, 2) + 0.04 * torch.rand((), generator=generator) * texture).clamp(0, 1)


def _decode_each(autoencoder: AutoencoderAdapter, latents: Tensor) -> Tensor:
    return torch.cat([autoencoder.decode(part) for part in latents.split(4)])


def _estimate_response(
    autoencoder: AutoencoderAdapter, latents: Tensor, images: Tensor, generator: torch.Generator
) -> Tensor:
    """Return the mean effect of each latent of a period on each bit's pattern, as `(bits, channels, side, side)`."""
    channel_count, side = latents.shape[1], latents.shape[2] // _PERIOD_COUNT
    radius, subsample_count = (2 if side >= 8 else 1), max(2 * SAMPLES_PER_PERIOD // side, 1)
    subsample_count, kernel_size = min(subsample_count, autoencoder.stride), 2 * radius + 1
    round_count = math.ceil(_SAMPLES_PER_WEIGHT * channel_count * kernel_size**2 / latents[:, 0].numel())
    inputs, outputs = [], []
    for _ in track_progress(range(max(round_count, _MIN_ROUND_COUNT)), "Calibrating the watermark"):
        probes = _PROBE_RMS * torch.randn(latents.shape, generator=generator)
        changes = (_decode_each(autoencoder, latents + probes) - images).mean(dim=1, keepdim=True)
        changes = F.pixel_unshuffle(F.avg_pool2d(changes, autoencoder.stride // subsample_count), subsample_count)
        weights = (changes.square().mean(dim=(1, 2, 3), keepdim=True) + 1e-12) ** -0.25  # no image may dominate
        inputs.append(F.unfold(weights * probes, kernel_size, padding=radius).mT.flatten(0, 1))
        outputs.append((weights * changes).flatten(2).mT.flatten(0, 1))
    x, y = torch.cat(inputs), torch.cat(outputs)
    gram = x.T @ x
    kernel = torch.linalg.solve(gram + 1e-4 * gram.diag().diag(), x.T @ y)
    kernel = kernel.view(channel_count, kernel_size, kernel_size, -1).permute(0, 3, 1, 2)
    # The adjoint of that convolution, on one period of each pattern.
    basis = F.pixel_unshuffle(get_basis(side * subsample_count)[:, None], subsample_count)
    return F.conv2d(F.pad(basis, [radius] * 4, "circular"), kernel.flip(2, 3))


def _invert_response(response: Tensor) -> Tensor:
    """Return patterns with little crosstalk, whose rendered spectrum falls like an image's. Their sum has RMS 1."""
    gains = (rows := response.flatten(1)).norm(dim=1).clamp(min=1e-12)
    rows = rows / gains[:, None]
    directions = F.normalize(torch.linalg.solve(rows @ rows.T + torch.eye(len(rows)), rows))
    norms = get_harmonics().float().norm(dim=0).repeat_interleave(2) ** -_SPECTRAL_SLOPE / gains
    norms = (norms / norms.median()).clamp(1 / _MAX_NORM_RATIO, _MAX_NORM_RATIO)
    return (directions * F.normalize(norms, dim=0)[:, None] * math.sqrt(rows.shape[1])).view_as(response)


@torch.no_grad()
def calibrate_tile(autoencoder: AutoencoderAdapter, decoder: TileDecoder, area: int) -> Tensor:
    """Return the `patterns` of a `LatentTile` that `decoder` detects in the autoencoder's images of `area` pixels.

    It encodes 12 images of two periods squared, and decodes 48 for an autoencoder with four channels.
    """
    generator, side = torch.Generator().manual_seed(0), _PERIOD_COUNT * decoder.period
    probe_images = (_draw_discs(side, generator)[:, : autoencoder.channels] for _ in range(_IMAGE_COUNT))
    latents = torch.cat([autoencoder.encode(image) for image in probe_images])
    images = _decode_each(autoencoder, latents)
    patterns = _invert_response(_estimate_response(autoencoder, latents, images, generator))

    signs = torch.randn(len(latents), len(patterns), generator=generator).sign()
    payloads = scatter_logits(signs, BIT_INDICES)
    marked = _decode_each(autoencoder, LatentTile(patterns).embed_payload(latents, payloads, strength=_PROBE_RMS / 2))
    noise, logits = (decoder.decode_logits(quantize_to_8_bits(x))[:, BIT_INDICES] for x in (images, marked))
    amplitude = float(((logits - noise) * signs).mean() / noise.square().mean().sqrt().clamp(min=1e-6))
    area_ratio = area / decoder.period**2 / _REFERENCE_PERIOD_COUNT
    gain = math.sqrt(_REFERENCE_PERIOD_COUNT * min(area_ratio**x for x in _AREA_EXPONENTS)) / _PERIOD_COUNT
    rms = _PROBE_RMS / 2 * math.sqrt(_TARGET_SNR) / max(amplitude * gain, 1e-6)
    logger.debug(f"The watermark needs an RMS of {rms:.3f} in the latents.")
    if rms > 2 * _MAX_RMS:
        logger.warning(f"This autoencoder barely renders the watermark in images of {area:,} pixels.")
    return patterns * min(rms, _MAX_RMS)
