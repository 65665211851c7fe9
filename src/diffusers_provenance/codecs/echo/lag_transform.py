"""Converts between the taps of an octave's echo filter and its frequency response."""

import math

import torch
from torch import Tensor

from ...runtime import cache_constant
from . import coarse, layout
from .octaves import Octave

_LAG_COUNT = 2 * coarse.RADIUS + 1

type _Axis = tuple[int, float]  # the length of the FFT, and the number of samples in a cell


def _get_frequencies(axis: _Axis, is_onesided: bool) -> Tensor:
    """Return a column of frequencies in cycles per cell."""
    return (torch.fft.rfftfreq if is_onesided else torch.fft.fftfreq)(axis[0])[:, None] * axis[1]


@cache_constant(64)
def _get_dft(axis: _Axis, is_onesided: bool) -> Tensor:
    lags = torch.arange(-coarse.RADIUS, coarse.RADIUS + 1)
    return torch.exp(-2j * math.pi * _get_frequencies(axis, is_onesided) * lags)


@cache_constant(32)
def _get_passband(vertical: _Axis, horizontal: _Axis) -> Tensor:
    return layout.compute_passband(_get_frequencies(vertical, False), _get_frequencies(horizontal, True).T)


@cache_constant()
def _get_tap_indices() -> Tensor:
    planes, rows, columns = layout.LAGS
    return (planes * _LAG_COUNT + rows + coarse.RADIUS) * _LAG_COUNT + columns + coarse.RADIUS


def scatter_taps(payloads: Tensor) -> Tensor:
    """Return the filters from the luma into each plane, as `(batch, 3, lags, lags)`."""
    taps = payloads.new_zeros(len(payloads), 3 * _LAG_COUNT**2)
    return taps.index_copy(1, _get_tap_indices.get_on_device(payloads), payloads).view(-1, 3, _LAG_COUNT, _LAG_COUNT)


class LagTransform:
    """The DFT between an octave's frequencies and the lags of the echo with `cells` cells along the mean side."""

    def __init__(self, octave: Octave, cells: float) -> None:
        axes = [(length, density / cells) for length, density in zip(octave.fft_size, octave.densities, strict=True)]
        self._vertical = _get_dft.get_on_device(octave.spectra, axes[0], False)
        self._horizontal = _get_dft.get_on_device(octave.spectra, axes[1], True)
        self.passband = _get_passband.get_on_device(octave.spectra, *axes)

    def compute_response(self, taps: Tensor) -> Tensor:
        """Return the frequency response of `taps` within the octave."""
        return self._vertical @ (taps.to(self._vertical.dtype) @ self._horizontal.T) * self.passband

    def correlate_power(self, power: Tensor) -> Tensor:
        """Return the autocorrelation of the octave's part of a power spectrum, in the layout of the taps."""
        mean = (power * self.passband).sum(dim=(-2, -1), keepdim=True) / self.passband.sum()
        return (self._vertical.T @ ((power - mean) * self.passband).to(self._vertical.dtype) @ self._horizontal).real
