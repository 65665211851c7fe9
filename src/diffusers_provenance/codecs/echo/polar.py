"""The echo's cross spectra on a log-polar grid, where a zoom and a rotation are shifts.

A *polar spectrum* has the shape `(batch, 3, rows, angles)`. Its values are Hartley coefficients (real plus imaginary
part), and its radii are in cycles per mean side, so the spectra of images of different sizes can be added.

A *transform* is a linear edit of an image, as four values on a tensor's last axis: the stretch along the edited image's
axes, 1 for a mirror image or else 0, the zoom and the rotation. They are in steps of the search.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant
from . import layout
from .octaves import MIN_FREQUENCY, SIDES, Octave

ROWS_PER_OCTAVE, ANGLE_COUNT = 16, 128
ROW_COUNT = ROWS_PER_OCTAVE * (len(SIDES) + 1)  # the coarsest grid supplies two octaves
MIN_RADIUS = MIN_FREQUENCY * SIDES[0] / 2
TEMPLATE_ROW_COUNT = 3 * ROWS_PER_OCTAVE // 2  # the corners of an echo's band are half an octave further out
ASPECT_STEP = 0.1  # of the logarithm of the aspect ratio
_MAX_LAG, _SMOOTHED_SIDE = 26, 128


def _get_angles(device: torch.device | None = None) -> Tensor:
    return torch.arange(ANGLE_COUNT, device=device) * (2 * math.pi / ANGLE_COUNT)


def _get_radii(rows: Tensor) -> Tensor:
    return 2 ** ((rows + 0.5) / ROWS_PER_OCTAVE)


@cache_constant()
def _get_lag_window() -> Tensor:
    """Exclude the shortest lags, and the luma's lags along the axes, where natural images and JPEG are correlated."""
    rows = torch.arange(-_MAX_LAG, _MAX_LAG + 1)[:, None]
    distances = torch.hypot(rows.float(), rows.T.float())
    # The second factor compensates for the interpolation, which attenuates long lags.
    window = ((_MAX_LAG - distances) / 6).clamp(0, 1) * (1 + (distances / 24) ** 2)
    return torch.stack([window * (distances > 2) * (rows * rows.T != 0), *[window * (distances > 0)] * 2])


@cache_constant()
def _get_hartley_factors() -> Tensor:
    """Return two vertical and two horizontal matrices, from the lags to frequencies from -0.5 to 0.5 cycles per sample.

    The Hartley transform of a correlation `x` is the sum of the two products `vertical @ x @ horizontal.T`.
    """
    phases = 2 * math.pi * torch.linspace(-0.5, 0.5, _SMOOTHED_SIDE)[:, None] * torch.arange(-_MAX_LAG, _MAX_LAG + 1)
    cosines, sines = phases.cos(), phases.sin()
    return torch.stack([cosines - sines, cosines + sines, cosines, -sines]).unflatten(0, (2, 2))


def _get_octave_radii(index: int) -> Tensor:
    start = (index + 1) * ROWS_PER_OCTAVE if index else 0
    return MIN_RADIUS * _get_radii(torch.arange(start, (index + 2) * ROWS_PER_OCTAVE))[:, None]


@cache_constant(64)
def _get_octave_grid(index: int, densities: tuple[float, float]) -> Tensor:
    radii, angles = 2 * _get_octave_radii(index), _get_angles()
    return torch.stack([radii * angles.cos() / densities[1], radii * angles.sin() / densities[0]], dim=-1)


@cache_constant()
def _get_cell_areas() -> Tensor:
    """Return the number of independent frequencies in a polar cell of each row."""
    return (MIN_RADIUS * _get_radii(torch.arange(ROW_COUNT))[:, None]) ** 2


def _sample_octave(index: int, octave: Octave) -> Tensor:
    """Return the rows of the polar spectrum that the octave with `index` supplies."""
    lags = torch.arange(-_MAX_LAG, _MAX_LAG + 1, device=octave.spectra.device)
    correlation = torch.fft.irfft2(octave.compute_cross_spectra(), octave.fft_size)[:, :, lags[:, None], lags]
    correlation = correlation * _get_lag_window.get_on_device(correlation)[: correlation.shape[1]]
    vertical, horizontal = _get_hartley_factors.get_on_device(correlation)
    smoothed = vertical.transpose(0, 1).flatten(1) @ (correlation[:, :, None] @ horizontal.mT).flatten(2, 3)
    grid = _get_octave_grid.get_on_device(smoothed, index, octave.densities).expand(len(smoothed), -1, -1, -1)
    return F.pad(F.grid_sample(smoothed, grid, align_corners=True), (0, 0, 0, 0, 0, 3 - smoothed.shape[1]))


def compute_polar_spectrum(octaves: list[Octave]) -> Tensor:
    """Return the polar spectrum of at least one octave. The rows of a missing octave are zero."""
    spectrum = torch.cat([_sample_octave(*item) for item in enumerate(octaves)], dim=2)
    return F.pad(spectrum, (0, 0, 0, ROW_COUNT - spectrum.shape[2])) * _get_cell_areas.get_on_device(spectrum)


@cache_constant()
def _get_basis() -> Tensor:
    """Return each bit's polar spectrum within one octave, as `(bits, rows * angles)`."""
    planes, dy, dx = layout.LAGS[:, :, None, None]
    radii = layout.MIN_FREQUENCY * _get_radii(torch.arange(TEMPLATE_ROW_COUNT))[:, None]
    vertical, horizontal = radii * _get_angles().sin(), radii * _get_angles().cos()
    phases = 2 * math.pi * (dy * vertical + dx * horizontal)
    waves = torch.where(planes > 0, phases.cos() - phases.sin(), math.sqrt(2) * phases.cos())
    return (waves * layout.compute_passband(vertical, horizontal)).flatten(1)


@cache_constant()
def _get_bit_positions() -> Tensor:
    """Return each bit's position after a stable sort by plane."""
    return layout.LAGS[0].argsort(stable=True).argsort()


@cache_constant()
def _get_plane_basis(plane: int) -> Tensor:
    """Return `_get_basis` for the bits of one plane. The luma's repeats after half a turn, and has only that half."""
    basis = _get_basis()[layout.LAGS[0] == plane]
    return basis if plane else basis.unflatten(1, (-1, 2, ANGLE_COUNT // 2))[:, :, 0].flatten(1)


@cache_constant()
def get_plane_masks() -> Tensor:
    """Return which bits each plane carries, as `(3, bits)`."""
    return F.one_hot(layout.LAGS[0]).T.float()


def create_templates(payloads: Tensor) -> Tensor:
    """Return one octave of the polar spectrum of each payload's echo. `payloads` may have only the first bits."""
    masks, basis = get_plane_masks.get_on_device(payloads), _get_basis.get_on_device(payloads)
    bit_count = payloads.shape[-1]
    return ((masks[:, :bit_count] * payloads[..., None, :]) @ basis[:bit_count]).unflatten(-1, (-1, ANGLE_COUNT))


def tile_templates(templates: Tensor) -> Tensor:
    """Add the templates `(batch, octaves, 3, rows, angles)` of consecutive octaves, which overlap."""
    last = templates.shape[1] - 1
    paddings = [(0, 0, index * ROWS_PER_OCTAVE, (last - index) * ROWS_PER_OCTAVE) for index in range(last + 1)]
    return torch.stack(list(map(F.pad, templates.unbind(1), paddings, strict=True))).sum(dim=0)


def decode_octaves(aligned: Tensor) -> Tensor:
    """Return the logits `(batch, transforms, octaves, bits)` of spectra sampled on an inverse grid."""
    luma, *chroma = aligned.unbind(1)
    logits = [
        plane.unfold(2, TEMPLATE_ROW_COUNT, ROWS_PER_OCTAVE).mT.flatten(3).contiguous()
        @ _get_plane_basis.get_on_device(aligned, index).T
        for index, plane in enumerate([torch.add(*luma.chunk(2, dim=-1)), *chroma])
    ]
    return torch.cat(logits, dim=-1)[..., _get_bit_positions.get_on_device(aligned)]


def _create_grid(rows: Tensor, angles: Tensor, row_count: int) -> Tensor:
    """Return the grid for `sample_spectrum` of fractional `rows`, and of `angles` in radians. They are broadcast."""
    coordinates = (angles / math.pi) % 2.0 - 1, rows * (2 / (row_count - 1)) - 1
    return torch.stack(torch.broadcast_tensors(*coordinates), dim=-1)


def sample_spectrum(spectrum: Tensor, grid: Tensor) -> Tensor:
    """Interpolate `spectrum` on `grid` `(batch or 1, grids, height, width, 2)`. Returns `(batch, 3, grids, ...)`."""
    periodic, points = torch.cat([spectrum, spectrum[..., :1]], dim=-1), grid.flatten(1, 2)
    samples = F.grid_sample(periodic, points.expand(len(spectrum), -1, -1, -1), align_corners=True)
    return samples.unflatten(2, grid.shape[1:3])


def _stretch_directions(vertical: Tensor, horizontal: Tensor, stretch: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logarithm of the radius, in rows, and the angle of the stretched frequencies."""
    factor = (stretch * (ASPECT_STEP / 2)).exp()
    vertical, horizontal = vertical * factor, horizontal / factor
    squared_radii = (vertical.square() + horizontal.square()).clamp(min=1e-6)
    return ROWS_PER_OCTAVE / 2 * squared_radii.log2(), vertical.atan2(horizontal)


def create_inverse_grid(transforms: Tensor, rows: Tensor) -> Tensor:
    """Return the grid of the `rows` that the spectrum had before each of `transforms` `(batch, transforms, 4)`."""
    stretch, is_mirrored, zoom, rotation = transforms[..., None, None].unbind(2)
    angles = (1 - 2 * is_mirrored) * _get_angles(transforms.device) + rotation * (2 * math.pi / ANGLE_COUNT)
    row_offsets, angles = _stretch_directions(angles.sin(), angles.cos(), stretch)
    return _create_grid(rows[:, None] + (zoom + row_offsets), angles, ROW_COUNT)


def compute_response(aligned: Tensor, first_row: int, transforms: Tensor, octave: Octave) -> Tensor:
    """Return the filter that each item's transform makes of the polar spectrum `aligned`, at `octave`'s frequencies.

    `aligned` starts at `first_row`. The filter is zero outside the octave.
    """
    stretch, is_mirrored, zoom, rotation = transforms[..., None, None, None].unbind(1)
    vertical, horizontal = octave.get_frequencies()
    vertical, horizontal = vertical[:, None] / MIN_RADIUS, horizontal / MIN_RADIUS
    rows, angles = _stretch_directions(vertical, horizontal, -stretch)
    angles = (angles - rotation * (2 * math.pi / ANGLE_COUNT)) * (1 - 2 * is_mirrored)
    grid = _create_grid(rows - (0.5 + first_row + zoom), torch.cat([angles, angles + math.pi], 1), aligned.shape[2])
    positive, negative = sample_spectrum(aligned, grid).unbind(2)
    radii = torch.hypot(vertical, horizontal) * MIN_RADIUS / math.sqrt(math.prod(octave.densities)) / MIN_FREQUENCY
    is_in_band = (radii >= 1) & (radii < 2)
    even = (positive + negative) * is_in_band
    # The mean is the tap at lag 0, which carries no bit.
    mean = even.sum(dim=(-2, -1), keepdim=True) / is_in_band.sum().clamp(min=1)
    return torch.complex(even - mean, positive - negative) * is_in_band
