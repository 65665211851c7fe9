"""The echo layout for thumbnails: a 7x7 filter from the luma detail into each chroma plane, at full resolution.

A UNet learns this filter in minutes, because it is linear, local and shift-invariant. The lags and the decoder are a
stored format.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import list_bit_indices, scatter_logits
from ..dsp import image as dsp
from ..dsp.fitting import compute_gain, compute_mean_square

_RADIUS = 3
_OFFSETS = range(-_RADIUS, _RADIUS + 1)
_LAGS = dsp.order_lags([(plane, dy, dx) for dy in _OFFSETS for dx in _OFFSETS if dy or dx for plane in (1, 2)])
_ORIENTED_LAGS = dsp.orient_lags(_LAGS)
_BIT_INDICES = list_bit_indices(24, 72)
_MAX_GAIN = 2.0  # relative to the luma detail, so that a nearly blank image stays nearly blank


def _extract_detail(x: Tensor) -> Tensor:
    planes = dsp.convert_to_planes(x)
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    horizontal = (planes - padded[..., 1:-1, :-2]) + (planes - padded[..., 1:-1, 2:])
    vertical = (planes - padded[..., :-2, 1:-1]) + (planes - padded[..., 2:, 1:-1])
    return dsp.remove_rounding_errors((horizontal + vertical) / 4)


def _get_fft_size(x: Tensor) -> dsp.Size:
    height, width = ((length + 2 * _RADIUS + 7) // 8 * 8 for length in x.shape[-2:])
    return height, width


def compute_residual(x: Tensor, payloads: Tensor, budget: float) -> Tensor:
    """Return the echo to add to `x`, with a mean square of at most `budget`."""
    size, luma = _get_fft_size(x), _extract_detail(x)[:, :1]
    response = dsp.compute_filter_response(_LAGS, payloads[:, _BIT_INDICES], (3, *size))
    echo = torch.fft.irfft2(response * torch.fft.rfft2(luma, size), size)
    echo = dsp.convert_from_planes(echo[..., : x.shape[-2], : x.shape[-1]], 3)
    return echo * compute_gain(echo, (compute_mean_square(luma) * (_MAX_GAIN / 255) ** 2 / 3).clamp(max=budget))


def _remove_edge_chroma(luma: Tensor, chroma: Tensor) -> Tensor:
    """Subtract the chroma detail of coloured edges, which is locally proportional to the luma detail."""
    return chroma - luma * dsp.blur(chroma * luma, 1.5) / (dsp.blur(luma.square(), 1.5) + 4)


def _correlate_planes(x: Tensor, reference: Tensor | None, lags: Tensor) -> Tensor:
    size, (luma, chroma) = _get_fft_size(x), _extract_detail(x).split([1, 2], dim=1)
    chroma = _remove_edge_chroma(luma.detach(), chroma)
    target = chroma.detach() if reference is None else _remove_edge_chroma(*_extract_detail(reference).split([1, 2], 1))
    damping = target.square().mean(dim=1, keepdim=True).sqrt() + 3  # limits the influence of outliers
    luma_spectrum = torch.fft.rfft2(luma.detach(), size)
    envelope = dsp.compute_envelope(power := dsp.compute_power(luma_spectrum), size)
    inverse = luma_spectrum.conj() * envelope.sqrt() / (power + envelope)  # a regularized deconvolution by the luma
    whitening = dsp.compute_envelope(dsp.compute_power(torch.fft.rfft2(target / damping, size)), size).rsqrt()
    correlation = torch.fft.irfft2(torch.fft.rfft2(chroma / damping, size) * whitening * inverse, size)
    return scatter_logits(correlation[:, lags[0] - 1, lags[1], lags[2]], _BIT_INDICES)


def decode_logits(x: Tensor, reference: Tensor | None = None) -> Tensor:
    """Return logits of shape `(batch, bits)`."""
    return _correlate_planes(x, reference, _LAGS)


def search_alignments(x: Tensor) -> Tensor:
    """Return the logits in every orientation, as `(batch, 8, bits)`."""
    return _correlate_planes(x, None, _ORIENTED_LAGS)
