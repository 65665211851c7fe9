"""The echo layout for larger and for greyscale images, which operates on a downsampled grid.

Luma is echoed into luma, which survives greyscale conversion, and into both chroma planes at half the resolution, which
survives chroma subsampling. Local texture masks the echo. The lags and the decoder are a stored format.
"""

from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant
from ..dsp import image as dsp
from ..dsp.fitting import compute_mean_square
from ..dsp.presence import pool_products

RADIUS = 13
_OFFSETS = sorted(product(range(-RADIUS, RADIUS + 1), repeat=2), key=lambda lag: (lag[0] ** 2 + lag[1] ** 2, lag))
# An autocorrelation is symmetric, and that of a natural image is high at short lags and along the axes.
_LUMA_LAGS = [(0, dy, dx) for dy, dx in _OFFSETS if dy > 0 and dx and dy * dy + dx * dx > 9][:192]
LAGS = dsp.order_lags(_LUMA_LAGS + [(plane, 2 * dy, 2 * dx) for dy, dx in _OFFSETS[1:97] for plane in (1, 2)])
_ORIENTED_LAGS = dsp.orient_lags(LAGS)

_CHROMA_WEIGHT = 1.3  # gives chroma logits the scale of luma logits
_OVERSAMPLING = 4  # the number of samples for each independent value


class Gains(NamedTuple):
    """The fraction of the distortion that goes to chroma, and the maximum amplitudes relative to the mask."""

    chroma_fraction: float
    max_luma: float
    max_chroma: float


DEFAULT_GAINS = Gains(0.4, 1.3, 0.85)
VAE_ROBUST_GAINS = Gains(0.7, 1.5, 1.5)  # an autoencoder resynthesizes luma texture, and retains more of the chroma


def _get_fft_size(x: Tensor) -> dsp.Size:
    height, width = (max((length + RADIUS + 15) // 16 * 16, 32) for length in x.shape[-2:])
    return height, width


def extract_luma_detail(luma: Tensor) -> Tensor:
    """Apply a high-pass filter to a luma plane."""
    return dsp.remove_rounding_errors(luma - dsp.blur(luma, 1.0))


def extract_detail(x: Tensor) -> Tensor:
    """Return the high-pass luma plane and the band-pass chroma planes."""
    luma, chroma = dsp.convert_to_planes(x).split([1, 2], dim=1)
    chroma = dsp.remove_rounding_errors(dsp.blur(chroma, 0.8) - dsp.blur(chroma, 2.0))
    return torch.cat([extract_luma_detail(luma), chroma], dim=1)


@cache_constant(64)
def _get_passbands(size: dsp.Size) -> Tensor:
    frequency = torch.hypot(torch.fft.fftfreq(size[0])[:, None], torch.fft.rfftfreq(size[1]))  # cycles per sample
    luma = 1 - torch.exp(-((frequency / 0.35) ** 2))
    chroma = (1 - torch.exp(-((frequency / 0.175) ** 2))) * torch.exp(-((frequency / 0.27) ** 4).clamp(max=20))
    return torch.stack([luma, chroma, chroma])


def _whiten_spectra(detail: Tensor, reference: Tensor | None = None) -> Tensor:
    """Return the spectra of `detail`, normalized in space and in frequency by `reference`, or else by `detail`."""
    size, floor = _get_fft_size(detail), detail.new_tensor([2.0, 0.7, 0.7])[: detail.shape[1], None, None]
    activity = dsp.blur((detail.detach() if reference is None else reference).square(), 1.5).sqrt() + floor
    spectra = torch.fft.rfft2(detail / activity, size)
    power = dsp.compute_power(spectra.detach() if reference is None else torch.fft.rfft2(reference / activity, size))
    # The second term attenuates the spectral peaks of stripes and grids.
    return spectra * (dsp.compute_envelope(power, size) + 2 * power).rsqrt()


def _remove_mean(spectrum: Tensor, passband: Tensor) -> Tensor:
    """Remove lag 0, which carries no bit, from a real spectrum."""
    return spectrum - (spectrum * passband).sum(dim=(-2, -1), keepdim=True) / passband.sum()


def _compute_cross_spectra(x: Tensor, reference: Tensor | None = None) -> Tensor:
    spectra = _whiten_spectra(extract_detail(x), None if reference is None else extract_detail(reference))
    passbands = _get_passbands.get_on_device(x, _get_fft_size(x))
    luma = _remove_mean(dsp.compute_power(spectra[:, :1]), passbands[0])
    chroma = _CHROMA_WEIGHT * spectra[:, 1:] * spectra[:, :1].detach().conj()
    return torch.cat([luma.to(chroma.dtype), chroma], dim=1) * passbands


def measure_texture(detail: Tensor) -> Tensor:
    """Return the local amplitude of the luma's `detail`. Erosion excludes the flat areas next to an edge."""
    texture = F.pad(dsp.blur(detail[:, :1].abs(), 0.8), (2, 2, 2, 2), mode="replicate")
    eroded = texture.unfold(2, 5, 1).amin(dim=-1).unfold(3, 5, 1).amin(dim=-1)  # much faster than `max_pool2d`
    return dsp.blur(eroded, 0.8)


def compute_perceptual_mask(texture: Tensor) -> Tensor:
    """Return the amplitude that each sample masks, in 8-bit levels, given the result of `measure_texture`."""
    amplitude = texture + 0.8
    return amplitude.minimum(amplitude.mean(dim=(-2, -1), keepdim=True))


def compute_residual(x: Tensor, payloads: Tensor, budget: float, gains: Gains) -> Tensor:
    """Return the echo to add to `x`, with a mean square of about `budget` or less. A grey image stays grey."""
    size, detail = _get_fft_size(x), extract_detail(x)
    response = dsp.compute_filter_response(LAGS, payloads, (3, *size))
    response[:, 0] = response[:, 0].real.clone()  # only the symmetric part changes an autocorrelation
    echo = torch.fft.irfft2(response * _whiten_spectra(detail[:, :1]) * _get_passbands.get_on_device(x, size), size)
    echo, mask = echo[..., : x.shape[-2], : x.shape[-1]], compute_perceptual_mask(measure_texture(detail))
    # In a mostly smooth image the echo concentrates around the few objects. Local normalization prevents ringing there.
    local_power = dsp.blur(echo.square(), 3.0).maximum(echo.square().mean(dim=(-2, -1), keepdim=True))
    echo = mask * echo / local_power.sqrt().clamp(min=1e-10)
    energy = 3 * 255**2 * budget / compute_mean_square(mask)
    chroma = (energy * gains.chroma_fraction / 2).sqrt().clamp(max=gains.max_chroma)
    chroma = chroma * (compute_mean_square(detail[:, 1:]) > 0)
    luma = (energy - 2 * chroma**2).sqrt().clamp(max=gains.max_luma)
    return dsp.convert_from_planes(echo * torch.cat([luma, chroma, chroma], dim=1), x.shape[1])


def _correlate_planes(x: Tensor, reference: Tensor | None = None) -> Tensor:
    return torch.fft.irfft2(_compute_cross_spectra(x, reference), _get_fft_size(x))


def decode_logits(x: Tensor, reference: Tensor | None = None) -> Tensor:
    """Return logits of shape `(batch, bits)`."""
    return _correlate_planes(x, reference)[:, *LAGS]


def search_alignments(x: Tensor) -> Tensor:
    """Return the logits in every orientation, as `(batch, 8, bits)`."""
    return _correlate_planes(x)[:, *_ORIENTED_LAGS]


def compute_presence(x: Tensor, payloads: Tensor) -> Tensor:
    """Return the presence map of the correlation of `decode_logits` with `payloads`."""
    size, spectra = _get_fft_size(x), _whiten_spectra(extract_detail(x))
    passbands, response = _get_passbands.get_on_device(x, size), dsp.compute_filter_response(LAGS, payloads, (3, *size))
    response[:, 0] = _remove_mean(response[:, 0].real, passbands[0])
    response[:, 1:] *= _CHROMA_WEIGHT
    planes, echo = (torch.fft.irfft2(y, size) for y in (spectra, response * passbands * spectra[:, :1]))
    return pool_products((planes * echo).sum(dim=1)[:, : x.shape[2], : x.shape[3]], _OVERSAMPLING)
