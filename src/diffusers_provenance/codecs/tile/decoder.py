"""Decodes the tile from pixels, and searches its scale, offset and orientation."""

import math
from collections import defaultdict
from typing import Literal, Self, override

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ...core import Record
from ...core.statistics import Alignments, Floats
from ...runtime import cache_constant
from ..base import LatentDecoder, select_items
from ..dsp import image as dsp
from ..image_scan import ImageScan, ItemCache
from ..weight_files import WeightFile
from .layout import MAX_HARMONIC, MODEL_HARMONIC_COUNT, SAMPLES_PER_PERIOD, convert_to_logits, get_harmonics
from .spectrum import LumaPyramid, estimate_periods, measure_harmonics

_ESTIMATED_PERIOD_COUNT = 2
_OFFSET_COUNT = 32  # for each axis of a period
_RESAMPLING_STEPS_PER_OCTAVE = 8  # images whose periods are within one step are resampled together
_SELECTED_ROW_COUNT = 96  # one peak has up to about 40 rows


class _Settings(Record):
    format_version: Literal[2]
    kind: Literal["tile"]
    period: int = Field(ge=SAMPLES_PER_PERIOD, le=1024)


@cache_constant()
def _get_oriented_indices() -> Tensor:
    """Return the indices of the harmonics in `measure_harmonics` after each flip and quarter turn, `(2, 8, count)`."""
    harmonics = get_harmonics()
    return dsp.orient_lags(torch.cat([harmonics[:1], harmonics]))[1:] + MAX_HARMONIC


@cache_constant()
def _get_offset_rotations() -> Tensor:
    """Return the factors that undo each offset, as `(offsets, harmonics)`."""
    offsets = torch.arange(_OFFSET_COUNT) / _OFFSET_COUNT
    return torch.exp(2j * math.pi * (torch.cartesian_prod(offsets, offsets) @ get_harmonics().float()))


def _select_orientations(spectra: Tensor) -> Tensor:
    """Convert the result of `measure_harmonics` to *views*, one for each period and orientation, the identity first."""
    return spectra[:, :, *_get_oriented_indices.get_on_device(spectra)].flatten(1, 2)


def _shift_views(views: Tensor) -> Tensor:
    """Return the logits of every view at every offset."""
    return convert_to_logits((views[:, :, None] * _get_offset_rotations.get_on_device(views)).flatten(1, 2))


def _select_alignments(views: Tensor, pilot: Floats) -> list[Alignments]:
    """Return the rows of `_shift_views` that correlate best with the model's signs, without computing the others."""
    rotations, model = _get_offset_rotations.get_on_device(views), slice(MODEL_HARMONIC_COUNT)
    signs = torch.view_as_complex(views.real.new_tensor(pilot[: 2 * MODEL_HARMONIC_COUNT]).view(-1, 2))
    scores = (F.normalize(views[..., model], dim=2) * signs.conj() @ rotations[:, model].T).real.flatten(1)
    best = scores.topk(_SELECTED_ROW_COUNT).indices
    view_indices, offset_indices = best[..., None] // len(rotations), best.remainder(len(rotations))
    selected = views.take_along_dim(view_indices, dim=1) * rotations[offset_indices]
    test_counts = np.full(_SELECTED_ROW_COUNT, float(scores.shape[1]))
    return [Alignments(rows, rows.__getitem__, test_counts) for rows in convert_to_logits(selected).cpu().numpy()]


class TileDecoder(LatentDecoder):
    """Decodes the watermark of every latent image model whose tile has the same period. It has no weights.

    Attributes:
        kind: The name that its stored settings have.
        period: The tile's period, in pixels of a generated image.
    """

    kind = "tile"

    def __init__(self, weights: WeightFile) -> None:
        super().__init__(weights)
        self.period = weights.load(_Settings)[0].period

    @classmethod
    def from_stride(cls, stride: int) -> Self:
        """Return the decoder for an autoencoder with `stride` pixels for each latent."""
        # A denoiser learns at most 8 latents quickly, and fewer than 4 have too little capacity.
        period = max(min(8 * stride, 64), 4 * stride, SAMPLES_PER_PERIOD)
        return cls(WeightFile.from_tensors(_Settings(format_version=2, kind="tile", period=period), {}))

    @override
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        return convert_to_logits(_select_orientations(measure_harmonics(LumaPyramid(batch), self.period))[:, 0])

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        luma = LumaPyramid(batch)
        return _shift_views(self._measure_views(luma, measure_harmonics(luma, self.period)))

    @override
    def scan(self, batch: Tensor) -> ImageScan:
        unscaled, cache = measure_harmonics(luma := LumaPyramid(batch), self.period), ItemCache()

        def measure_views(indices: tuple[int, ...]) -> list[Tensor]:
            return [self._measure_views(luma.select_items(indices), select_items(unscaled, indices))]

        def search(indices: tuple[int, ...]) -> list[Alignments]:
            (views,) = cache.get_tensors(indices, measure_views)
            return list(map(Alignments.from_logits, _shift_views(views).cpu().numpy()))

        def search_with_pilot(indices: tuple[int, ...], pilot: Floats) -> list[Alignments]:
            return _select_alignments(cache.get_tensors(indices, measure_views)[0], pilot)

        logits = convert_to_logits(_select_orientations(unscaled)[:, 0]).cpu().numpy()
        return ImageScan(logits, search, search_with_pilot=search_with_pilot)

    def _measure_views(self, luma: LumaPyramid, unscaled: Tensor) -> Tensor:
        """Return the coefficients for each candidate period and orientation, as `(batch, views, harmonics)`."""
        rescaled = [self._measure_periods(luma, x) for x in estimate_periods(luma, _ESTIMATED_PERIOD_COUNT)]
        return _select_orientations(torch.cat([unscaled, *rescaled], dim=1))

    def _measure_periods(self, luma: LumaPyramid, periods: Tensor) -> Tensor:
        """Return `measure_harmonics` for each item's own similar `periods` `(batch, count)`."""
        groups, spectra = defaultdict[int, list[int]](list), []
        for index, period in enumerate(periods[:, 0].tolist()):
            groups[round(_RESAMPLING_STEPS_PER_OCTAVE * math.log2(period / self.period))].append(index)
        for step, indices in groups.items():
            period, items = self.period * 2 ** (step / _RESAMPLING_STEPS_PER_OCTAVE), tuple(indices)
            spectra.append(measure_harmonics(luma.select_items(items), period, select_items(periods, items) / period))
        return select_items(torch.cat(spectra), tuple(np.argsort(np.concatenate(list(groups.values()))).tolist()))
