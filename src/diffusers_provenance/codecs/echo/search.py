"""Searches polar spectra for the model's codeword, at every zoom, rotation, flip and aspect ratio."""

from functools import reduce
from itertools import starmap
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import cache_constant
from . import polar
from .polar import ANGLE_COUNT, ROW_COUNT, ROWS_PER_OCTAVE, TEMPLATE_ROW_COUNT

_MAX_STRETCH = 6  # in steps of `ASPECT_STEP`, which covers 16:9 shown as a square
_OCTAVE_COUNT = ROW_COUNT // ROWS_PER_OCTAVE + 1  # a zoomed octave may overlap either end of the spectrum
_PADDED_ROW_COUNT = _OCTAVE_COUNT * ROWS_PER_OCTAVE
FIRST_ROW = -ROWS_PER_OCTAVE
_SUBDIVISION_COUNT = 3  # a peak is interpolated to this fraction of a step
_LATTICE_SHAPE = 2 * _MAX_STRETCH + 1, 2, ROWS_PER_OCTAVE, ANGLE_COUNT  # stretch, flip, zoom, rotation
_PEAK_COUNT, _SUPPRESSION_RADII = 4, (4, 0, 2, 2)
_MIN_COMPONENT_Z, _MIN_RELATIVE_Z, _GATE_SLOPE = 2.0, 0.45, 2.5


class Peaks(NamedTuple):
    """Each item's best transforms for one model's codeword. A *component* is the luma or the chroma of one octave.

    Every attribute starts with the axes `(batch, transforms)`.

    Attributes:
        transforms: The best one without any resampling, and then the peaks by decreasing score.
        logits: For each, the sum of the components, weighted by their correlation with the model's codeword.
        model_logits: The model's part of an unweighted sum of some components.
        test_counts: The Bonferroni factor of each row of `model_logits`, which counts every transform and every
            selection of components that the search could have returned.
        weights: The weight in `logits` of each octave's raw logits, as `(batch, transforms, octaves, bits)`.
    """

    transforms: Tensor
    logits: Tensor
    model_logits: Tensor
    test_counts: Tensor
    weights: Tensor


@cache_constant()
def _get_test_counts() -> Tensor:
    """Return the Bonferroni factors of the lattice `(stretch, flip, zoom, rotation)`, whose reciprocals sum to 1.

    Along each axis, half of the rate goes to the common values: no stretch, no crop, and the quarter turns.
    """

    def count_tests(is_common: Tensor) -> Tensor:
        return 2.0 * torch.where(is_common, is_common.sum(), (~is_common).sum())

    stretches = count_tests(torch.arange(-_MAX_STRETCH, _MAX_STRETCH + 1) == 0)
    zooms = count_tests(torch.arange(ROWS_PER_OCTAVE) == 0)
    rotations = count_tests(torch.arange(ANGLE_COUNT) % (ANGLE_COUNT // 4) == 0)
    return torch.einsum("s,f,z,r->sfzr", stretches, torch.full((2,), 2.0), zooms, rotations)


@cache_constant()
def _get_lattice() -> Tensor:
    """Return the coordinates of each point of the flattened lattice."""
    return torch.cartesian_prod(*map(torch.arange, _LATTICE_SHAPE))


@cache_constant()
def _get_lattice_layout() -> Tensor:
    """Return the length and the stride of each axis."""
    return torch.tensor([_LATTICE_SHAPE, torch.empty(_LATTICE_SHAPE).stride()])


@cache_constant()
def _get_suppression_offsets() -> Tensor:
    return torch.cartesian_prod(*(torch.arange(-radius, radius + 1) for radius in _SUPPRESSION_RADII))


@cache_constant()
def _get_axis_offsets() -> Tensor:
    """Return the offsets -1, 0 and 1 along each axis in turn."""
    return (torch.arange(-1, 2)[:, None, None] * torch.eye(4, dtype=torch.long)).flatten(0, 1)


@cache_constant()
def _get_penalties() -> Tensor:
    return _get_test_counts().log().flatten()


@cache_constant()
def _get_unresampled_indices() -> Tensor:
    """Return the points of the flattened lattice that are only a flip and a quarter turn."""
    indices = torch.arange(len(_get_lattice())).view(_LATTICE_SHAPE)
    return indices[_MAX_STRETCH, :, 0, :: ANGLE_COUNT // 4].flatten()


@cache_constant()
def _get_stretch_grid(angle_count: int) -> Tensor:
    stretches = F.pad(torch.arange(-_MAX_STRETCH, _MAX_STRETCH + 1.0)[None, :, None], (0, 3))
    grid = polar.create_inverse_grid(stretches, torch.arange(FIRST_ROW, FIRST_ROW + _PADDED_ROW_COUNT))
    return grid[..., :angle_count, :].contiguous()


def _list_neighbours(indices: Tensor, offsets: Tensor) -> Tensor:
    """Return the points at `offsets` from points of the flattened lattice. Every axis but the stretch is periodic."""
    lengths, strides = _get_lattice_layout.get_on_device(indices)
    points = _get_lattice.get_on_device(indices)[indices][..., None, :] + offsets
    points[..., 0].clamp_(0, 2 * _MAX_STRETCH)
    return (points.remainder(lengths) * strides).sum(dim=-1)


def _select_transforms(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return transforms and their Bonferroni factors: the best flip and quarter turn, and the best distinct peaks."""
    unresampled = _get_unresampled_indices.get_on_device(scores)
    selected = [unresampled[scores[:, unresampled].argmax(dim=1)]]
    remaining = scores - _get_penalties.get_on_device(scores)
    for _ in range(_PEAK_COUNT):
        selected.append(remaining.argmax(dim=1))
        remaining.scatter_(
            1, _list_neighbours(selected[-1], _get_suppression_offsets.get_on_device(scores)), -torch.inf
        )
    indices = torch.stack(selected, dim=1)
    # A parabola along each axis interpolates a peak to a subdivision of a step. Both flips neighbour each other, so
    # that axis has no slope.
    neighbours = _list_neighbours(indices, _get_axis_offsets.get_on_device(scores))
    before, peak, after = scores.gather(1, neighbours.flatten(1)).view(*indices.shape, 3, 4).unbind(2)
    offsets = (after - before) / (2 * (2 * peak - before - after)).clamp(min=1e-9)
    offsets[:, 0] = 0
    steps = (offsets * _SUBDIVISION_COUNT).round().clamp(-1, 1)
    transforms = _get_lattice.get_on_device(scores)[indices] + steps / _SUBDIVISION_COUNT
    transforms[..., 0] -= _MAX_STRETCH
    return transforms, _get_test_counts.get_on_device(scores).flatten()[indices] * _SUBDIVISION_COUNT**3


def combine_components(logits: Tensor, pilot: Tensor) -> tuple[Tensor, Tensor]:
    """Return two weightings of `logits` `(..., octaves, bits)`: by each component's z-score, and by a threshold on it.

    Both first scale each component to an RMS of 1.
    """
    is_luma = polar.get_plane_masks.get_on_device(logits)[0]
    groups = torch.stack([is_luma, 1 - is_luma])
    powers = (logits.square() @ groups.T) / groups.sum(dim=1)
    scales = (powers > 0) * powers.clamp(min=1e-12).rsqrt()
    model_groups = groups[:, : len(pilot)]
    z = scales * ((logits[..., : len(pilot)] * pilot) @ model_groups.T) / model_groups.sum(dim=1).sqrt()
    threshold = (_MIN_RELATIVE_Z * z.amax(dim=(-2, -1), keepdim=True)).clamp(min=_MIN_COMPONENT_Z)
    amplitudes = z.relu() * torch.sigmoid(_GATE_SLOPE * (z - threshold))
    return (scales * amplitudes) @ groups, (scales * (z > threshold)) @ groups


def _find_covered_octaves(spectrum: Tensor) -> Tensor:
    """Return whether the luma and the chroma contain the middle of the octave that starts at each row."""
    padding = -FIRST_ROW - ROWS_PER_OCTAVE // 2
    return F.pad(spectrum[:, :2].any(dim=3), (padding, _PADDED_ROW_COUNT - ROW_COUNT - padding))


def _score_component(planes: Tensor, templates: Tensor, is_covered: Tensor) -> Tensor:
    """Return the scores `(batch, stretch, flip, zoom, rotation)` of the luma or the chroma, summed over the octaves.

    `templates` has the shape `(planes, flip, rows, angles)`, and its angles are one period of `planes`.
    """
    size = _PADDED_ROW_COUNT, templates.shape[-1]
    stretched = torch.fft.rfft2(polar.sample_spectrum(planes, _get_stretch_grid.get_on_device(planes, size[1])))
    factors = zip(stretched[:, :, :, None].unbind(1), torch.fft.rfft2(templates, size).conj_physical(), strict=True)
    correlations = torch.fft.irfft2(reduce(torch.add, starmap(torch.mul, factors)), size)
    variances = torch.linalg.vector_norm(correlations, dim=-1).square().mean(dim=2) / size[1]
    variances = F.avg_pool1d(variances, 9, 1, 4, count_include_pad=False)
    # A stretch moves part of an octave out of the spectrum.
    weights = is_covered[:, None] / (2 * variances.maximum(variances.mean(dim=1, keepdim=True)) + 1e-12)
    scores = correlations.relu_().square_().mul_(weights[:, :, None, :, None])
    return scores.unflatten(3, (_OCTAVE_COUNT, ROWS_PER_OCTAVE)).sum(dim=3)


def _score_lattice(spectrum: Tensor, is_covered: Tensor, pilot: Tensor) -> Tensor:
    """Return the log-likelihood ratio of each point of the flattened lattice, for components of any strength."""
    template, half = polar.create_templates(pilot), ANGLE_COUNT // 2
    templates = torch.stack([template, template.flip(-1).roll(1, -1)], dim=1)
    luma = _score_component(spectrum[:, :1], templates[:1, ..., :half], is_covered[:, 0])  # it repeats after that half
    chroma = _score_component(spectrum[:, 1:], templates[1:], is_covered[:, 1])
    return (chroma.unflatten(-1, (2, half)) + luma[..., None, :]).flatten(1)


def _decode_transforms(spectrum: Tensor, is_covered: Tensor, transforms: Tensor) -> Tensor:
    """Return the logits `(batch, transforms, octaves, bits)` after undoing each transform."""
    rows = torch.arange(_PADDED_ROW_COUNT - ROWS_PER_OCTAVE + TEMPLATE_ROW_COUNT, device=spectrum.device) + FIRST_ROW
    logits = polar.decode_octaves(polar.sample_spectrum(spectrum, polar.create_inverse_grid(transforms, rows)))
    zooms = transforms[:, None, None, :, 2].long().expand(-1, 2, _OCTAVE_COUNT, -1)
    has_luma, has_chroma = is_covered.unflatten(2, (_OCTAVE_COUNT, -1)).gather(3, zooms).mT[..., None].unbind(1)
    return logits * has_luma.where(polar.get_plane_masks.get_on_device(logits)[0] > 0, has_chroma)


def find_peaks(spectrum: Tensor, pilot: Tensor) -> Peaks:
    """Return the transforms under which each item's spectrum correlates best with the model's signs `pilot`."""
    is_covered = _find_covered_octaves(spectrum)
    transforms, test_counts = _select_transforms(_score_lattice(spectrum, is_covered, pilot))
    logits = _decode_transforms(spectrum, is_covered, transforms)
    weights, selection = combine_components(logits, pilot)
    model_logits = (selection * logits).sum(dim=2)[..., : len(pilot)]
    return Peaks(transforms, (weights * logits).sum(dim=2), model_logits, test_counts * 4**_OCTAVE_COUNT, weights)
