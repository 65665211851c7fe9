"""The echo decoder's lazy analysis of a batch of images."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.statistics import Alignments, Floats
from ..base import MODEL_BIT_COUNT, select_items
from ..dsp.image import Pyramid, scale_size
from ..dsp.presence import pool_products
from ..image_scan import ImageScan, ItemCache
from . import coarse, direct, fine, polar
from .evidence import EchoEvidence, list_alignments
from .octaves import Octave, analyze_octaves, has_octaves
from .search import FIRST_ROW, Peaks, find_peaks

_THUMBNAIL_SIDES = (32, 64, 128)  # the resolutions of small models, whose samples are often upscaled
_OCTAVE_OVERSAMPLING = 4  # an octave has fewer independent values than samples


class EchoAnalysis:
    """Decodes a batch directly, and computes the rest for the items that need it. Only the peaks depend on a key."""

    def __init__(self, batch: Tensor, cells: int) -> None:
        self._batch, self._grid = batch, direct.downsample(batch, cells)
        self._logits = direct.get_layout(batch).search_alignments(self._grid)
        self._octaves, self._analyses, self._peaks = list[Octave](), ItemCache(), dict[bytes, ItemCache]()

    def create_scan(self) -> ImageScan:
        """Return the scan that uses this analysis."""
        return ImageScan(
            self._logits[:, 0].cpu().numpy(),
            lambda indices: list(map(Alignments.from_logits, self.decode_orientations(indices).cpu().numpy())),
            lambda index: EchoEvidence(*(x[0] for x in self._get_analyses((index,))[:2])),
            search_with_pilot=self._search_with_pilot,
            compute_presence=self._compute_presence if has_octaves(self._batch) else None,
            compute_direct_presence=None if direct.is_thumbnail(self._batch) else self._compute_direct_presence,
        )

    def decode_orientations(self, indices: tuple[int, ...]) -> Tensor:
        """Return the logits of every size and orientation, as `(items, alignments, bits)`."""
        return _decode_thumbnail_sizes(self._create_pyramid(indices), select_items(self._logits, indices)).flatten(1, 2)

    def _create_pyramid(self, indices: tuple[int, ...]) -> Pyramid:
        return Pyramid(select_items(self._batch, indices), select_items(self._grid, indices))

    def _analyze_items(self, indices: tuple[int, ...]) -> list[Tensor]:
        pyramid, logits = self._create_pyramid(indices), select_items(self._logits, indices)
        self._octaves = analyze_octaves(pyramid)  # their sizes are the same for all items
        if self._octaves:
            spectrum = polar.compute_polar_spectrum(self._octaves)
        else:
            spectrum = logits.new_zeros(len(indices), 3, polar.ROW_COUNT, polar.ANGLE_COUNT)
        oriented_logits = F.normalize(_decode_thumbnail_sizes(pyramid, logits), dim=-1)
        return [oriented_logits, spectrum, *(octave.spectra for octave in self._octaves)]

    def _get_analyses(self, indices: tuple[int, ...]) -> list[Tensor]:
        """Return the fields of `EchoEvidence`, and then the spectra of each octave."""
        return self._analyses.get_tensors(indices, self._analyze_items)

    def _get_peaks(self, indices: tuple[int, ...], pilot: Floats) -> Peaks:
        def find_missing_peaks(missing: tuple[int, ...]) -> Peaks:
            return find_peaks(self._get_analyses(missing)[1], self._grid.new_tensor(pilot))

        if (key := pilot.tobytes()) not in self._peaks:
            self._peaks = {key: ItemCache()}  # keys are tested one after another
        return Peaks(*self._peaks[key].get_tensors(indices, find_missing_peaks))

    def _search_with_pilot(self, indices: tuple[int, ...], pilot: Floats) -> list[Alignments]:
        oriented_logits, spectrum, *octaves = self._get_analyses(indices)
        peaks = self._get_peaks(indices, pilot) if octaves else None
        return list_alignments(oriented_logits, spectrum, peaks, spectrum.new_tensor(pilot))

    def _get_concept_signs(self, payloads: Floats) -> Tensor:
        """Return `payloads` without the model's bits, which every concept has."""
        return F.pad(self._grid.new_tensor(payloads[:, MODEL_BIT_COUNT:]), (MODEL_BIT_COUNT, 0))

    def _compute_direct_presence(self, indices: tuple[int, ...], payloads: Floats) -> Tensor:
        return coarse.compute_presence(select_items(self._grid, indices), self._get_concept_signs(payloads))

    def _compute_presence(self, indices: tuple[int, ...], payloads: Floats) -> Tensor:
        peaks, signs = self._get_peaks(indices, payloads[0, :MODEL_BIT_COUNT]), self._get_concept_signs(payloads)
        scores = (F.normalize(peaks.logits[..., MODEL_BIT_COUNT:], dim=2) * signs[:, None, MODEL_BIT_COUNT:]).sum(dim=2)
        best = torch.arange(len(indices), device=scores.device), scores.argmax(dim=1)
        aligned = polar.tile_templates(polar.create_templates(peaks.weights[best] * signs[:, None]))
        spectra = self._get_analyses(indices)[2:]
        octaves = (octave._replace(spectra=x) for octave, x in zip(self._octaves, spectra, strict=True))
        return torch.stack(list(map(partial(_correlate_octave, aligned, peaks.transforms[best]), octaves))).sum(dim=0)


def _correlate_octave(aligned: Tensor, transforms: Tensor, octave: Octave) -> Tensor:
    """Return the presence map, in one octave, of the echo that has the polar spectrum `aligned` before `transforms`."""
    response = polar.compute_response(aligned[:, : octave.spectra.shape[1]], FIRST_ROW, transforms, octave)
    planes, echo = map(octave.invert_spectra, (octave.spectra, response * octave.spectra[:, :1]))
    # The factor gives each octave the weight that it has in the polar spectrum.
    return pool_products((planes * echo).sum(dim=1) * math.prod(octave.densities), _OCTAVE_OVERSAMPLING)


def _decode_thumbnail_sizes(pyramid: Pyramid, logits: Tensor) -> Tensor:
    """Return `EchoEvidence.oriented_logits` for a batch, given the oriented `logits` of the layout for its size."""
    batch, zeros = pyramid.original, torch.zeros_like(logits)
    rows = [zeros, logits] if direct.is_thumbnail(batch) else [logits, zeros]
    for side in _THUMBNAIL_SIDES:
        scale = side / max(batch.shape[-2:])
        if scale > 1 or batch.shape[1] == 1:
            rows.append(zeros)
        else:
            rows.append(logits if scale == 1 else fine.search_alignments(pyramid.get_level(scale_size(batch, scale))))
    return torch.stack(rows, dim=1)
