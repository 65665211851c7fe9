"""Whitens each octave of an image's spectrum, on a grid that is just fine enough for it."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import cache_constant
from ..dsp import image as dsp

# The mean side of each grid, in samples. A grid's octave starts at `MIN_FREQUENCY` cycles per sample.
SIDES, MIN_FREQUENCY = (40, 80, 160, 320), 0.2
_MAX_UPSAMPLING = 1.8
_ORIENTATION_COUNT = 4
_MIN_LUMA_VARIANCE, _MIN_CHROMA_VARIANCE, _MIN_EDGE_VARIANCE = 0.16, 0.16, 4.0
_PADDING = 16


class Octave(NamedTuple):
    """One octave of a batch of images.

    Attributes:
        spectra: The whitened luma and chroma planes, after zero padding and a real FFT.
        size: The size of the grid, without the padding.
        densities: For each axis, the number of samples in a distance of the image's mean side.
    """

    spectra: Tensor
    size: dsp.Size
    densities: tuple[float, float]

    @property
    def fft_size(self) -> dsp.Size:
        """The size of the grid with the padding."""
        return _get_fft_size(self.size)

    def get_frequencies(self) -> tuple[Tensor, Tensor]:
        """Return the frequencies of the rows and of the columns of `spectra`, in cycles per mean side."""
        vertical = _get_frequencies.get_on_device(self.spectra, self.fft_size[0], False)
        horizontal = _get_frequencies.get_on_device(self.spectra, self.fft_size[1], True)
        return vertical * self.densities[0], horizontal * self.densities[1]

    def invert_spectra(self, spectra: Tensor) -> Tensor:
        """Return the planes of `spectra`, which have the layout of this octave's, without the padding."""
        return torch.fft.irfft2(spectra, self.fft_size)[..., : self.size[0], : self.size[1]]

    def compute_cross_spectra(self) -> Tensor:
        """Return the cross spectrum of each plane with the luma."""
        return self.spectra * self.spectra[:, :1].conj()


def _get_fft_size(size: dsp.Size) -> dsp.Size:
    height, width = (max((length + _PADDING + 15) // 16 * 16, 64) for length in size)
    return height, width


@cache_constant(64)
def _get_frequencies(length: int, is_onesided: bool) -> Tensor:
    return (torch.fft.rfftfreq if is_onesided else torch.fft.fftfreq)(length)


@cache_constant(32)
def get_orientation_filters(size: dsp.Size) -> Tensor:
    """Return the filters that split a real FFT of `size` into orientations."""
    return dsp.compute_orientation_gains(torch.fft.fftfreq(size[0]), torch.fft.rfftfreq(size[1]), _ORIENTATION_COUNT)


def compute_local_gains(detail: Tensor, min_variance: float) -> Tensor:
    """Return the local variance to the power of -5/8. Three roots are much faster than one power."""
    gains = dsp.smooth(detail.square()).add_(min_variance).rsqrt_()
    return gains * gains.rsqrt().rsqrt()


def _normalize_variance(detail: Tensor, min_variance: float) -> Tensor:
    return detail * compute_local_gains(detail, min_variance)


def extract_detail(planes: Tensor) -> Tensor:
    """Apply a high-pass filter to a luma plane and any chroma planes."""
    return dsp.remove_rounding_errors(planes - dsp.smooth(planes))


def whiten_detail(detail: Tensor, image_size: dsp.Size) -> Octave:
    """Normalize the planes of `extract_detail`, or only their luma, in space and then in frequency."""
    size = detail.shape[2], detail.shape[3]
    fft_size, luma, chroma = _get_fft_size(size), detail[:, :1], detail[:, 1:]
    # An edge disturbs only its own orientation, so each orientation is weighted by its own local variance.
    filters = get_orientation_filters.get_on_device(detail, fft_size)
    bands = torch.fft.irfft2(torch.fft.rfft2(luma, fft_size) * filters, fft_size)[..., : size[0], : size[1]]
    spectra = (torch.fft.rfft2(_normalize_variance(bands, _MIN_LUMA_VARIANCE), fft_size) * filters).sum(1, keepdim=True)
    if chroma.shape[1]:
        # The chroma of a coloured edge is locally proportional to its luma.
        chroma = chroma - luma * dsp.smooth(chroma * luma) / (dsp.smooth(luma.square()) + _MIN_EDGE_VARIANCE)
        chroma_spectra = torch.fft.rfft2(_normalize_variance(chroma, _MIN_CHROMA_VARIANCE), fft_size)
        spectra = torch.cat([spectra, chroma_spectra], dim=1)
    return _whiten_spectra(spectra, size, image_size)


def whiten_isotropically(luma: Tensor, image_size: dsp.Size, min_variance: float) -> Octave:
    """Approximate `whiten_detail` for a luma plane with one FFT instead of nine, by ignoring orientations."""
    size = luma.shape[2], luma.shape[3]
    return _whiten_spectra(
        torch.fft.rfft2(_normalize_variance(luma, min_variance), _get_fft_size(size)), size, image_size
    )


def _whiten_spectra(spectra: Tensor, size: dsp.Size, image_size: dsp.Size) -> Octave:
    power, mean_side = dsp.compute_power(spectra), math.sqrt(math.prod(image_size))
    # The second term attenuates the spectral peaks of stripes and grids.
    spectra = spectra * (dsp.compute_envelope(power, _get_fft_size(size)) + 2 * power).rsqrt()
    return Octave(spectra, size, (size[0] / image_size[0] * mean_side, size[1] / image_size[1] * mean_side))


def resample_octaves(pyramid: dsp.Pyramid, sides: Sequence[float] = SIDES) -> list[Tensor]:
    """Resample images to each grid whose octave they contain. `sides` are the mean sides of the grids, increasing."""
    max_side = max(_MAX_UPSAMPLING * math.sqrt(dsp.get_area(pyramid.original)), sides[0])
    sizes = [dsp.scale_to_area(pyramid.original, side) for side in sides if side <= max_side]
    return [pyramid.get_level(size) for size in reversed(sizes)][::-1]  # each is derived from a finer one


def has_octaves(batch: Tensor) -> bool:
    """Return whether images are at least as large as the first grid."""
    return dsp.get_area(batch) >= SIDES[0] ** 2


def analyze_octaves(pyramid: dsp.Pyramid) -> list[Octave]:
    """Return the octaves of images, the coarsest first."""
    if not has_octaves(pyramid.original):
        return []
    size = pyramid.original.shape[2], pyramid.original.shape[3]
    # The finest grid takes most of the time, and has chroma of the watermark only in a much reduced image.
    converters = [dsp.convert_to_planes] * (len(SIDES) - 1) + [dsp.convert_to_luma]
    planes = map(operator.call, converters, resample_octaves(pyramid), strict=False)
    return [whiten_detail(extract_detail(x), size) for x in planes]
