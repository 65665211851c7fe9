"""Informed embedding of one luma octave: gradient steps that cancel the image's interference with its payload."""

import math

import torch
from torch import Tensor

from ...runtime import cache_constant
from ..base import BIT_COUNT
from ..dsp import image as dsp
from ..dsp.fitting import compute_gain, compute_mean_square
from .lag_transform import LagTransform, scatter_taps
from .octaves import compute_local_gains, get_orientation_filters

MIN_VARIANCE = 1.0  # higher than the decoder's, since JPEG removes fainter detail
_STEP_SIZES = (0.55, 0.4, 0.3, 0.15)
_CANCELLATION = 0.8  # 1 gives the gradient of the similarity, which overshoots in so few steps
_TARGET_SIMILARITY = 0.77
_MAX_AMPLITUDE = 1.4  # relative to `Masks.limit`
_NYQUIST_LOSS = 0.55  # of an echo's amplitude, when it is upsampled and then downsampled by the decoder


@cache_constant()
def _get_luma_lags() -> Tensor:
    return scatter_taps(torch.ones(1, BIT_COUNT))[:, :1]


@cache_constant(32)
def _get_detail_gain(size: dsp.Size) -> Tensor:
    """Return the gain from an echo to the decoder's detail: that of the resampling, and that of `extract_detail`."""
    vertical, horizontal = torch.fft.fftfreq(size[0])[:, None], torch.fft.rfftfreq(size[1])
    resampling = math.prod(1 - _NYQUIST_LOSS * (math.pi * x).sin() ** 6 for x in (vertical, horizontal))
    return resampling * (1 - ((math.pi * vertical).cos() * (math.pi * horizontal).cos()) ** 2)


class LumaFitter:
    """Fits an echo to the `detail` of a luma plane, through a model of `whiten_detail` that has a simple gradient."""

    def __init__(self, detail: Tensor, fft_size: dsp.Size, transform: LagTransform, taps: Tensor) -> None:
        self._size, self._fft_size, self._transform = detail.shape[2:], fft_size, transform
        self._spectrum, self._target = torch.fft.rfft2(detail, fft_size), taps * compute_gain(taps, 1)
        self._filters = get_orientation_filters.get_on_device(detail, fft_size)
        self._detail_gain = _get_detail_gain.get_on_device(detail, fft_size)

    def fit_echo(self, echo: Tensor, limit: Tensor, max_gain: float, noise_power: float) -> Tensor:
        """Improve `echo` within the local amplitude `limit`.

        It gets up to `max_gain` times its energy if it would decode weakly after noise of `noise_power` is added.
        """
        min_energy = compute_mean_square(echo)
        gain = torch.ones_like(min_energy)
        for step, step_size in enumerate(_STEP_SIZES):
            gradient, similarity = self.compute_gradient(echo)
            if step:  # the first step raises the similarity without more energy
                similarity = similarity * (1 + noise_power / (gain * min_energy).clamp(min=1e-20)).rsqrt()
                gain = (gain * (_TARGET_SIMILARITY / similarity.clamp(min=0.1)) ** 4).clamp(1, max_gain)
            energy, direction = gain * min_energy, gradient * limit
            echo = torch.addcmul(echo, direction, compute_gain(direction, energy, 1e-30), value=step_size)
            echo = echo * compute_gain(echo, energy)
            # The gradient is largest in smooth areas, where the echo shows most.
            max_amplitude = _MAX_AMPLITUDE * gain.sqrt() * limit
            echo = echo * dsp.blur(echo.square(), 2.0).add_(1e-12).rsqrt_().mul_(max_amplitude).clamp_(max=1)
        return echo

    def compute_gradient(self, echo: Tensor) -> tuple[Tensor, Tensor]:
        """Return a direction that raises the cosine similarity of the logits with the payload, and that similarity.

        The local variances and the spectral envelope count as constants, so the whitening is its own adjoint.
        """
        bands = self._split_bands(self._spectrum + torch.fft.rfft2(echo, self._fft_size) * self._detail_gain)
        gains = compute_local_gains(bands, MIN_VARIANCE)
        power = dsp.compute_power(spectrum := self._merge_bands(bands * gains))
        envelope = dsp.compute_envelope(power, self._fft_size)
        weights = envelope.add(power, alpha=2).reciprocal_()
        logits = self._transform.correlate_power(power * weights) * _get_luma_lags.get_on_device(echo)
        logits = logits * compute_gain(logits, 1)
        similarity = (logits * self._target).mean(dim=(1, 2, 3), keepdim=True)
        response = self._transform.compute_response(self._target - _CANCELLATION * similarity * logits).real
        gradient = self._merge_bands(self._split_bands(spectrum * (response * envelope * weights.square())) * gains)
        return self._invert_spectra(gradient * self._detail_gain), similarity

    def _invert_spectra(self, spectra: Tensor) -> Tensor:
        return torch.fft.irfft2(spectra, self._fft_size)[..., : self._size[0], : self._size[1]]

    def _split_bands(self, spectrum: Tensor) -> Tensor:
        return self._invert_spectra(spectrum * self._filters)

    def _merge_bands(self, bands: Tensor) -> Tensor:
        return (torch.fft.rfft2(bands, self._fft_size) * self._filters).sum(dim=1, keepdim=True)
