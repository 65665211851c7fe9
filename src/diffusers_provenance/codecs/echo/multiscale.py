"""Embeds the multi-scale layout. Coarse octaves survive thumbnails and autoencoders, and fine ones survive crops."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant
from ..dsp import fitting
from ..dsp import image as dsp
from . import layout, octaves
from .informed import MIN_VARIANCE, LumaFitter
from .lag_transform import LagTransform, scatter_taps
from .masks import Masks

_SAMPLES_PER_CELL = layout.MIN_FREQUENCY / octaves.MIN_FREQUENCY
_SCALES = (0.5, 1, 2)  # the number of each octave's cells along a side, relative to the coarse layout's
# Each octave's fraction of the budget, for the luma and for the chroma. Artwork has too small an area for coarse ones.
_PHOTO_ALLOCATION = ((0.40, 0.17), (0.28, 0.07), (0.08, 0.0))
_ARTWORK_ALLOCATION = ((0.02, 0.0), (0.35, 0.2), (0.43, 0.0))
_MAX_AMPLITUDE = 1.72  # of all octaves together, relative to the perceptual mask
_UPSAMPLING_GAIN = 0.74  # the fraction of an echo's energy that remains at the image's resolution
_CARRIER_LEVEL, _CARRIER_GAIN, _MIN_CARRIER_AREA = 2.0, 0.55, 0.03
_THUMBNAIL_NOISE_POWER, _MAX_ELONGATION = 1.5, 1.6  # of JPEG 80 at 150 pixels, in the coarsest octave
_MAX_COARSE_FIT_GAIN, _MAX_FINE_FIT_GAIN, _MAX_PSNR_BACKOFF = 4.0, 1.5, 2.5


@cache_constant(16)
def _get_noise(size: dsp.Size) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


@cache_constant()
def _get_energy_fractions(octave_count: int, is_artwork: bool, is_grey: bool) -> Tensor:
    """Return each plane's fraction of the budget, as `(octaves, 1, 3, 1, 1)`."""
    luma, chroma = torch.tensor(_ARTWORK_ALLOCATION if is_artwork else _PHOTO_ALLOCATION)[:octave_count].T
    fractions = torch.stack([luma, *[chroma * (0 if is_grey else 0.5)] * 2], dim=1)
    return (fractions / fractions.sum())[:, None, :, None, None]


def _compute_plane_power(x: Tensor) -> Tensor:
    return x.square().mean(dim=(-2, -1), keepdim=True).clamp(min=1e-20)


def _resize_mask(mask: Tensor, reference: Tensor) -> Tensor:
    return dsp.resize(mask, (reference.shape[2], reference.shape[3])).relu()


def _limit_local_power(echo: Tensor) -> Tensor:
    """Prevent ringing in a mostly smooth image, where the echo concentrates around the few objects."""
    power = dsp.blur(F.avg_pool2d(echo.square(), 2, ceil_mode=True), 1.5)
    gains = power.maximum(power.mean(dim=(-2, -1), keepdim=True).clamp(min=1e-20)).rsqrt_()
    return echo * F.interpolate(gains, echo.shape[2:], mode="nearest-exact")


@dataclass(frozen=True)
class _EchoSynthesizer:
    """Computes echoes in 8-bit levels, for images of `image_size` that are all artwork or all photographs."""

    masks: Masks
    taps: Tensor
    image_size: dsp.Size
    is_artwork: bool

    def synthesize_octave(self, luma: Tensor, cells: float, energies: Tensor, *, is_coarsest: bool) -> Tensor:
        """Return one octave's echo on the grid of `luma`. `energies` has the mean square of each of its planes."""
        source = detail = octaves.extract_detail(luma)
        if self.is_artwork:
            # The edges of artwork change with the page behind it, so they are echoed only without room for a carrier.
            has_no_carrier = self.masks.carrier.mean(dim=(-2, -1), keepdim=True) < _MIN_CARRIER_AREA
            carrier_mask, noise = _resize_mask(self.masks.carrier, luma), _get_noise.get_on_device(luma, luma.shape[2:])
            source = detail * has_no_carrier + _CARRIER_LEVEL * carrier_mask * noise
        octave = octaves.whiten_isotropically(source, self.image_size, MIN_VARIANCE)
        transform = LagTransform(octave, cells)
        response = transform.compute_response(self.taps[:, : energies.shape[1]])
        response[:, 0].imag.zero_()  # only the symmetric part changes an autocorrelation
        echo = octave.invert_spectra(response * octave.spectra)
        if self.is_artwork:
            amplitude = _CARRIER_GAIN * torch.linalg.vector_norm(self.taps, dim=(1, 2, 3), keepdim=True)
            echo[:, :1] += amplitude * carrier_mask * octave.invert_spectra(transform.passband * octave.spectra)
        echo = _limit_local_power(echo) * _resize_mask(self.masks.amplitude, luma)
        echo *= (energies / _compute_plane_power(echo)).sqrt()
        if is_coarsest or self.is_artwork:
            fitter = LumaFitter(detail, octave.fft_size, transform, self.taps[:, :1])
            # Thumbnails usually have a fixed long side, so that of an elongated image has fewer pixels.
            elongation = min(max(self.image_size) / min(self.image_size), _MAX_ELONGATION)
            noise_power = 0 if self.is_artwork else _THUMBNAIL_NOISE_POWER * elongation**3
            max_gain = _MAX_COARSE_FIT_GAIN if is_coarsest else _MAX_FINE_FIT_GAIN
            echo[:, :1] = fitter.fit_echo(echo[:, :1], _resize_mask(self.masks.limit, luma), max_gain, noise_power)
        return echo

    def synthesize_echo(self, lumas: dict[float, Tensor], is_grey: Tensor, budget: float) -> tuple[Tensor, Tensor]:
        """Return the planes of all octaves on the finest grid, and the mean square that the fit has added.

        `lumas` maps each octave's cell count to its luma plane.
        """
        total = (_MAX_AMPLITUDE**2 * fitting.compute_mean_square(self.masks.amplitude)).clamp(max=budget)
        grey, colour = (
            _get_energy_fractions.get_on_device(total, len(lumas), self.is_artwork, x) for x in (True, False)
        )
        energies = grey.where(is_grey, colour) * total / _UPSAMPLING_GAIN
        for index, (cells, luma) in enumerate(lumas.items()):
            plane_count = 3 if _PHOTO_ALLOCATION[index][1] else 1
            echo = self.synthesize_octave(luma, cells, energies[index, :, :plane_count], is_coarsest=index == 0)
            if index == 0:
                planes, added = echo, _compute_plane_power(echo[:, :1]) - energies[0, :, :1]
            else:
                planes = dsp.resize(planes, (luma.shape[2], luma.shape[3]))
                planes[:, :plane_count] += echo
        return planes, _UPSAMPLING_GAIN * added


@torch.inference_mode()
def compute_residual(batch: Tensor, size: dsp.Size, payloads: Tensor, psnr: float) -> tuple[Tensor, Tensor]:
    """Return the echo to add to images, and the PSNR that each one must keep.

    Args:
        batch: The images. A grey one stays grey.
        size: The grid of the coarse layout.
        payloads: Values of shape `(batch, bits)`.
        psnr: The distortion budget, in dB. An image whose own detail interferes strongly gets up to 2.5 dB less.
    """
    image_size, budget = (batch.shape[2], batch.shape[3]), 3 * 255**2 * fitting.psnr_to_mse(psnr)
    cell_counts = [math.sqrt(math.prod(size)) * scale for scale in _SCALES]
    sides = [_SAMPLES_PER_CELL * cells for cells in cell_counts]
    lumas = octaves.resample_octaves(dsp.Pyramid(dsp.convert_to_luma(batch)), sides)
    masks = Masks.from_grid(grid := dsp.resize(batch, size))
    taps, is_grey, flags = scatter_taps(payloads), fitting.find_grey_items(grid), masks.is_artwork.flatten().tolist()
    planes, added = batch.new_empty(len(batch), 3, *lumas[-1].shape[2:]), batch.new_empty(len(batch), 1, 1, 1)
    for is_artwork in sorted(set(flags)):
        rows = [index for index, flag in enumerate(flags) if flag == is_artwork] if len(set(flags)) > 1 else slice(None)
        synthesizer = _EchoSynthesizer(Masks(*(mask[rows] for mask in masks)), taps[rows], image_size, is_artwork)
        selected = {cells: luma[rows] for cells, luma in zip(cell_counts, lumas, strict=False)}
        planes[rows], added[rows] = synthesizer.synthesize_echo(selected, is_grey[rows], budget)
    backoffs = (10 * (1 + added / budget).log10()).clamp(max=_MAX_PSNR_BACKOFF)
    return dsp.resize(dsp.convert_from_planes(planes, batch.shape[1]), image_size), psnr - backoffs
