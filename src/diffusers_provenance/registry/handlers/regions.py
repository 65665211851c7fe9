"""Attributes images that may each contain several watermarked images, and locates each concept."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, chain, islice

import numpy as np
import torch
from torch import Tensor

from ...codecs import Decoder
from ...codecs.dsp.presence import score_boxes
from ...codecs.dsp.rectangles import count_shared_pixels, divide_evenly, get_region_area
from ...core import Attribution, Detector, Match, merge_attributions
from ...core.attribution import Region
from .detection import measure_presence
from .image_scans import Crop, ImageScans
from .views import View, create_views, locate_concepts

# The fractions of the false-positive rate. Each of the last two is shared by all rectangles of its kind.
FULL_VIEW_FRACTION, _RECTANGLE_FRACTION, _CELL_FRACTION = 0.8, 0.1, 0.1
_MAX_GRID_LENGTH, _MIN_CELL_SIDE = 4, 64
_MAX_OVERLAP, _MIN_REMAINDER = 0.2, 0.1
_REMAINDER_P_VALUE = 1e-3  # at which a concept that has passed elsewhere counts as present
_MIN_HOST_Z = 3.0  # at which a rectangle carries the watermark of the unedited image around it


def _list_grids(width: int, height: int) -> list[list[Region]]:
    """Return the cells of the likely grids: those whose cells are about square, or have the image's aspect ratio."""
    shapes, short_side = [], min(width, height)
    for count in range(1, _MAX_GRID_LENGTH + 1):
        shapes += [(round(count * width / short_side), round(count * height / short_side)), (count, count)]
    return [
        divide_evenly(width, height, column_count, row_count)
        for column_count, row_count in sorted(set(shapes), key=np.prod)
        if 1 < max(column_count, row_count) <= _MAX_GRID_LENGTH
        and min(width / column_count, height / row_count) >= _MIN_CELL_SIDE
    ]


def _do_overlap(first: Region, second: Region) -> bool:
    return count_shared_pixels(first, second) > _MAX_OVERLAP * min(get_region_area(first), get_region_area(second))


def _select_disjoint(views: Sequence[View], name: str) -> list[View]:
    """Return the best views of one concept that hardly overlap. One that needed no search has the original frame."""
    selected: list[View] = []
    passing = [view for view in views if name in view.names]
    for view in sorted(passing, key=lambda view: (not view.is_unedited, view.get_p_value(name))):
        if not any(_do_overlap(view.crop.region, other.crop.region) for other in selected):
            selected.append(view)
    return selected


def _mask_regions(pixels: Tensor, regions: Sequence[Sequence[Region]]) -> Tensor:
    """Return a copy of `pixels` in which each image's `regions` are grey."""
    count = max(map(len, regions))
    padded = [[*item, *[(0, 0, 0, 0)] * (count - len(item))] for item in regions]
    left, top, right, bottom = torch.tensor(padded, device=pixels.device)[..., None].unbind(2)
    rows, columns = (torch.arange(length, device=pixels.device) for length in pixels.shape[2:])
    counts = ((rows >= top) & (rows < bottom)).float().mT @ ((columns >= left) & (columns < right)).float()
    return pixels.masked_fill(counts[:, None] > 0, 0.5)


class RegionSearch:
    """The tests of each image of a batch: the whole, its framed rectangles, and cells of grids.

    Each step runs for all of the images that need it.

    Attributes:
        full_views: The view of each whole image.
    """

    def __init__(self, detector: Detector, decoders: Sequence[Decoder], scans: ImageScans, fpr: float) -> None:
        self._detector, self._scans, self._fpr = detector, scans, fpr
        self._decoders = [decoder for decoder in decoders if not decoder.is_slow]
        tests = [(crop, 1 / FULL_VIEW_FRACTION) for crop in scans.list_full_crops()]
        self.full_views = create_views(detector, decoders, scans, tests, fpr)

    def attribute(self, rectangles: Sequence[Sequence[Region]]) -> list[Attribution]:
        """Return every concept that passes in any view, with its regions. `rectangles` must not depend on the key."""
        views = self._test_rectangles(rectangles)
        unexplained = [
            index
            for index, full_view in enumerate(self.full_views)
            if full_view.has_unexplained_model and not any(view.names and view.is_explained for view in views[index])
        ]
        for index, cells in self._search_grids(unexplained).items():
            views[index] += cells
        results = [
            merge_attributions([view.result for view in (full_view, *others)], self._fpr)
            if others
            else full_view.result
            for full_view, others in zip(self.full_views, views, strict=True)
        ]
        selected = [
            {match.name: _select_disjoint(others, match.name) for match in result.concepts}
            for result, others in zip(results, views, strict=True)
        ]
        self._select_full_views(selected)
        requests = [(view, name) for item in selected for name, containers in item.items() for view in containers]
        located = iter(locate_concepts(self._detector, requests))

        def add_regions(match: Match, count: int) -> Match:
            return replace(match, regions=tuple(sorted(islice(located, count), key=lambda x: (x[1], x[0]))))

        return [
            replace(result, concepts=[add_regions(match, len(item[match.name])) for match in result.concepts])
            for result, item in zip(results, selected, strict=True)
        ]

    def _create_views(self, tests: Sequence[tuple[Crop, float]]) -> list[View]:
        return create_views(self._detector, self._decoders, self._scans, tests, self._fpr)

    def _test_rectangles(self, rectangles: Sequence[Sequence[Region]]) -> list[list[View]]:
        """Test each image's rectangles, except for those that overlap an earlier one with an unedited watermark."""
        views = [list[View]() for _ in rectangles]
        pending = [Crop(index, region) for index, regions in enumerate(rectangles) for region in regions]
        for is_direct in (True, False):
            pending = self._drop_host_rectangles(pending, is_direct=is_direct)
        while pending:
            earlier, ready, deferred = [list[Region]() for _ in rectangles], list[Crop](), list[Crop]()
            for crop in pending:
                index, region = crop
                if not any(view.is_unedited and _do_overlap(view.crop.region, region) for view in views[index]):
                    (deferred if any(_do_overlap(x, region) for x in earlier[index]) else ready).append(crop)
                    earlier[index].append(region)
            for view in self._create_views([(x, len(rectangles[x.image_index]) / _RECTANGLE_FRACTION) for x in ready]):
                views[view.crop.image_index].append(view)
            pending = deferred
        return views

    def _drop_host_rectangles(self, crops: list[Crop], *, is_direct: bool) -> list[Crop]:
        """Return `crops` without those that carry the watermark of an unedited image, such as its windows."""
        hosted = [crop for crop in crops if self.full_views[crop.image_index].is_unedited]
        hosts = [self.full_views[crop.image_index] for crop in hosted]

        def score_crops(presence: Tensor, positions: list[int]) -> list[float]:
            boxes = np.divide([hosted[position].region for position in positions], self._scans.full_region[2:] * 2)
            return score_boxes(presence, presence.new_tensor(boxes)).tolist()

        detections, names = [x.detections[max(x.detections)] for x in hosts], [host.names for host in hosts]
        scores = measure_presence(self._detector, detections, names, score_crops, is_direct=is_direct)
        dropped = {hosted[position] for position, z in scores.items() if z >= _MIN_HOST_Z}
        return [crop for crop in crops if crop not in dropped]

    def _search_grids(self, indices: list[int]) -> dict[int, list[View]]:
        """Return for each image the cells of the grid without visible seams that separates the concepts best."""
        grids = _list_grids(*self._scans.full_region[2:]) if indices else []
        test_count, best = sum(map(len, grids)) / _CELL_FRACTION, dict[int, list[View]]()
        for cells in grids:
            tested = self._create_views([(Crop(index, cell), test_count) for index in indices for cell in cells])
            unexplained = []
            for index, views in zip(indices, map(list, batched(tested, len(cells), strict=True)), strict=True):
                best[index] = max(best.get(index, views), views, key=lambda x: sum(view.is_explained for view in x))
                if any(view.has_unexplained_model for view in views):
                    unexplained.append(index)
            indices = unexplained
        for index, views in best.items():
            full_view = self.full_views[index]
            if full_view.names and len({name for view in (full_view, *views) for name in view.names}) == 1:
                views.clear()  # a single concept does not make a grid
        return best

    def _select_full_views(self, selected: Sequence[dict[str, list[View]]]) -> None:
        """Select the whole image for each concept that also lies outside its rectangles, as around a window."""
        uncertain = dict[int, list[Region]]()
        for index, (full_view, item) in enumerate(zip(self.full_views, selected, strict=True)):
            regions = {view.crop.region for view in chain.from_iterable(item.values())}
            widespread = [name for name in full_view.names if full_view.is_unedited or not item[name]]
            item.update({name: [full_view] for name in widespread})
            max_area = (1 - _MIN_REMAINDER) * get_region_area(full_view.crop.region)
            if len(widespread) < len(full_view.names) and sum(map(get_region_area, regions)) <= max_area:
                uncertain[index] = list(regions)
        if not uncertain:
            return
        scans = ImageScans(_mask_regions(self._scans.pixels[list(uncertain)], list(uncertain.values())))
        tests = [(crop, 1.0) for crop in scans.list_full_crops()]
        remainders = create_views(self._detector, self._decoders, scans, tests, _REMAINDER_P_VALUE)
        for index, remainder in zip(uncertain, remainders, strict=True):
            full_view = self.full_views[index]
            selected[index].update({name: [full_view] for name in full_view.names if name in remainder.names})
