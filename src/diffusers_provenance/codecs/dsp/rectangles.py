"""Finds the rectangles in which an image may show other images, from its straight edges. It uses no key."""

from collections import defaultdict
from functools import reduce
from itertools import compress, pairwise, product

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ...core.attribution import Region
from ...runtime import cache_constant
from ..base import select_items

_MAX_RECTANGLE_COUNT, _PIXELS_PER_FRAME, _MAX_GRID_LENGTH = 16, 130_000, 10
_MIN_CELL_SIDE, _MIN_FRAME_SIDE, _MIN_RELATIVE_SIDE = 32, 96, 1 / 12
_SAMPLED_LINE_COUNT, _MAX_EDGE_COUNT, _MAX_FRAME_COUNT = 128, 16, 128
_MARGIN = 4
_MIN_STEP = 9 / 255  # summed over three channels. The edges of JPEG's blocks are usually lower.
# The fractions of a segment's samples that must be edges.
_MIN_LINE_SCORE, _MIN_SIDE_SCORE, _MIN_SEAM_SCORE, _MIN_GRID_SCORE = 0.7, 0.35, 0.9, 0.55
_MIN_FRAME_SCORE, _FRAME_SCORE_OFFSET, _MIN_CLOSED_TOTAL = 0.6, 0.25, 3.2
_MIN_ARTWORK_DETAIL, _MIN_PHOTO_DETAIL, _MAX_NESTED_AREA = 0.01, 0.3, 0.9


def get_region_area(region: Region) -> int:
    """Return the number of pixels in `region`."""
    return max(region[2] - region[0], 0) * max(region[3] - region[1], 0)


def count_shared_pixels(first: Region, second: Region) -> int:
    """Return the area of the intersection of two regions."""
    left, top = max(first[0], second[0]), max(first[1], second[1])
    return get_region_area((left, top, min(first[2], second[2]), min(first[3], second[3])))


def divide_evenly(width: int, height: int, column_count: int, row_count: int) -> list[Region]:
    """Return the cells of a grid, row by row."""
    columns = pairwise(round(index * width / column_count) for index in range(column_count + 1))
    rows = pairwise(round(index * height / row_count) for index in range(row_count + 1))
    return [(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)]


@cache_constant(64)
def _get_run_matrix(row_count: int, length: int) -> Tensor:
    """Return the matrix that sums every other run of `length` rows, and then all of the rows."""
    offsets = torch.arange(row_count) - torch.arange(0, row_count - length + 1, 2)[:, None]
    return F.pad(((offsets >= 0) & (offsets < length)).float(), (0, 0, 0, 1), value=1)


class _VerticalEdges:
    """The vertical edges in a sample of the rows of images `(batch, channels, height, width)`.

    Attributes:
        lines: For each image, the borders, and the columns that have the most edges and an almost unbroken run of
            `min_length` pixels.
        cell_counts: For each image, the largest number of equal columns with an edge between each two.
        has_full_line: For each image, whether a column has enough edges to be a side of a frame of the full height.
    """

    def __init__(self, images: Tensor, min_length: int) -> None:
        self.width, self.stride = images.shape[3], max(images.shape[2] // _SAMPLED_LINE_COUNT, 1)
        rows = reduce(torch.add, images[:, :, self.stride // 2 :: self.stride].unbind(1))
        self._min_step = _MIN_STEP * images.shape[1] / 3
        steps = (rows[..., 1:] - rows[..., :-1]).abs_()
        # These start at the column `_MARGIN`, and the others are too close to a border.
        self._steps, pairs = steps[..., 3:-3], steps[..., :-1] + steps[..., 1:]
        # An edge in a scene drifts between columns. Resampling spreads an edge over two, and a gutter has a second one.
        before, after = pairs[..., :-5], pairs[..., 5:]
        thresholds = steps[..., 2:-4].maximum(steps[..., 4:-2]).mul_(0.7)
        thresholds.clamp_min_(before.minimum(after).add_(self._min_step)).clamp_min_((before + after).mul_(0.3))
        self._edges, row_count = thresholds.lt_(self._steps), rows.shape[1]
        length = min(max(min_length // self.stride, 24), row_count)
        sums = _get_run_matrix.get_on_device(rows, row_count, length) @ self._edges
        runs, totals = counts = np.zeros((2, len(images), self.width))
        counts[..., _MARGIN : 1 - _MARGIN] = torch.stack([sums[:, :-1].amax(dim=1), sums[:, -1]]).cpu().numpy()
        scores = runs / length + totals / (row_count + 1) / 4
        self.lines = _select_lines(scores * (runs / length >= _MIN_LINE_SCORE))
        self.cell_counts = _count_cells(totals >= _MIN_GRID_SCORE * row_count)
        self.has_full_line = totals.max(axis=1) > (_MIN_FRAME_SCORE + _FRAME_SCORE_OFFSET / 2) * row_count

    def pad_lines(self, indices: tuple[int, ...]) -> Tensor:
        """Return the `lines` of the images at `indices`, padded with -1."""
        count = max(len(self.lines[index]) for index in indices)
        padded = [self.lines[index] + [-1] * (count - len(self.lines[index])) for index in indices]
        return torch.tensor(padded, device=self._edges.device)

    def score_segments(self, indices: tuple[int, ...], columns: Tensor, rows: Tensor) -> Tensor:
        """Return the fraction of edges in each column between each two rows, as `(images, columns, rows, rows)`."""
        edges = select_items(self._edges, indices)
        edges = edges.take_along_dim((columns[:, None] - _MARGIN).clamp(0, edges.shape[2] - 1), dim=2)
        ends = ((rows[:, None] + self.stride // 2) // self.stride).clamp(0, edges.shape[1])
        counts = F.pad(edges.mT, (1, 0)).cumsum(dim=2).take_along_dim(ends, dim=2)
        return (counts[:, :, None] - counts[..., None]) / (ends[:, :, None] - ends[..., None]).clamp(min=1)

    def measure_detail(self, regions: dict[int, list[Region]]) -> dict[int, list[float]]:
        """Return the fraction of the inside of each region that is not plain, by the index of its image."""
        if not regions:
            return {}
        count, steps = max(map(len, regions.values())), select_items(self._steps, tuple(regions))
        padded = [items + [(0, 0, 0, 0)] * (count - len(items)) for items in regions.values()]
        left, top, right, bottom = torch.tensor(padded, device=steps.device)[..., None].unbind(2)
        rows, columns = (torch.arange(length, device=steps.device) for length in steps.shape[1:])
        rows = ((rows > top // self.stride) & (rows < bottom // self.stride - 1)).to(steps.dtype)
        columns = (columns >= left) & (columns < right - 2 * _MARGIN)
        counts = (rows @ (steps > self._min_step / 5).to(rows.dtype) * columns).sum(dim=2)
        fractions = (counts / (rows.sum(dim=2) * columns.sum(dim=2)).clamp(min=1)).tolist()
        return {index: row[: len(regions[index])] for index, row in zip(regions, fractions, strict=True)}


def _select_lines(scores: NDArray[np.floating]) -> list[list[int]]:
    """Return for each row of `scores` both of its ends, and its best columns that are not adjacent, sorted."""
    lines, offsets = [[0, scores.shape[1]] for _ in scores], np.arange(-3, 4)
    for _ in range(_MAX_EDGE_COUNT):
        columns = scores.argmax(axis=1)
        if not len(rows := np.flatnonzero(scores[np.arange(len(scores)), columns])):
            break
        scores[rows[:, None], columns[rows, None] + offsets] = 0
        for row, column in zip(rows.tolist(), columns[rows].tolist(), strict=True):
            lines[row].append(column)
    return list(map(sorted, lines))


def _count_cells(is_seam: NDArray[np.bool]) -> list[int]:
    counts, width = np.ones(len(is_seam), int), is_seam.shape[1]
    for count in range(2, min(_MAX_GRID_LENGTH, width // _MIN_CELL_SIDE) + 1) if is_seam.any() else ():
        columns = np.round(np.arange(1, count) * width / count).astype(int)[:, None] + np.arange(-2, 3)
        counts[is_seam[:, columns].any(axis=2).all(axis=1)] = count
    return list(counts.tolist())


def _score_sides(
    edges: _VerticalEdges, indices: tuple[int, ...], lines: Tensor, ends: Tensor, min_side: int
) -> tuple[Tensor, Tensor]:
    """Return the summed score of each two opposite sides, and how many of the two are not borders of the image.

    The axes are the image, the first line, the second line, the start and the end. The score is minus infinity if a
    side is missing, or if a further edge cuts the rectangle in two.
    """
    scores = edges.score_segments(indices, lines, ends)
    is_apart = (lines[:, None] - lines[..., None] >= min_side) & (lines[..., None] >= 0)
    is_between, is_seam = (is_apart[:, :, None] & is_apart.mT[:, None]).float(), (scores >= _MIN_SEAM_SCORE).float()
    is_inner = ((lines > 0) & (lines < edges.width)).float()[..., None, None]
    scores = (scores * is_inner).masked_fill_(scores < _MIN_SIDE_SCORE * is_inner, -torch.inf)
    totals = scores[:, :, None] + scores[:, None]
    seam_counts = (is_between.flatten(1, 2) @ is_seam.flatten(2)).view_as(totals)
    totals.masked_fill_(seam_counts >= is_apart[..., None, None], -torch.inf)
    return totals, is_inner[:, :, None] + is_inner[:, None]


def _find_frames(
    vertical: _VerticalEdges, horizontal: _VerticalEdges, indices: tuple[int, ...], min_side: int
) -> dict[int, list[Region]]:
    """Return for the images at `indices` the rectangles with edges along their sides, the most distinct first."""
    columns, rows = vertical.pad_lines(indices), horizontal.pad_lines(indices)
    first = _score_sides(vertical, indices, columns, rows, min_side)
    second = _score_sides(horizontal, indices, rows, columns, min_side)
    totals, counts = (x + y.permute(0, 3, 4, 1, 2) for x, y in zip(first, second, strict=True))
    # A frame with fewer or shorter edges must have clearer ones.
    widths, heights = ((x[:, None] - x[..., None]).clamp(min=1) for x in (columns, rows))
    offsets = (2.5 * min_side / widths[..., None, None].minimum(heights[:, None, None])).clamp_(min=1)
    margins = totals.sub(counts, alpha=_MIN_FRAME_SCORE).sub_(offsets, alpha=_FRAME_SCORE_OFFSET)
    if not len(points := (margins > 0).nonzero()):
        return {}
    margins, totals = torch.stack([margins[*points.T], totals[*points.T]]).cpu().numpy()
    frames, thresholds = defaultdict[int, list[Region]](list), defaultdict[int, list[float]](list)
    order = np.argsort(-margins.round(4), kind="stable")
    candidates = zip(points.cpu().numpy()[order].tolist(), totals[order].tolist(), strict=True)
    for (position, left, right, top, bottom), total in candidates:
        if len(frames[index := indices[position]]) < _MAX_FRAME_COUNT:
            xs, ys = vertical.lines[index], horizontal.lines[index]
            frames[index].append((xs[left], ys[top], xs[right], ys[bottom]))
            # A pane of text has less detail than a photograph. Artwork has too, and needs a closed frame.
            thresholds[index].append(_MIN_ARTWORK_DETAIL if total >= _MIN_CLOSED_TOTAL else _MIN_PHOTO_DETAIL)
    details = vertical.measure_detail(frames)
    return {index: list(compress(frames[index], np.greater(details[index], thresholds[index]))) for index in frames}


def _are_compatible(first: Region, second: Region) -> bool:
    """Return whether two rectangles are disjoint, or one is a part of the other."""
    shared, (small, large) = count_shared_pixels(first, second), sorted(map(get_region_area, (first, second)))
    return shared < 0.05 * small or (shared > 0.95 * small and small < _MAX_NESTED_AREA * large)


def find_rectangles(images: Tensor) -> list[list[Region]]:
    """Return for each image `(batch, channels, height, width)` its cells if it is a grid, and its framed rectangles."""
    count, _, height, width = images.shape
    selected: list[list[Region]] = [[] for _ in range(count)]
    if min(height, width) < _MIN_CELL_SIDE:
        return selected
    min_side = max(_MIN_FRAME_SIDE, round(_MIN_RELATIVE_SIDE * min(height, width)))
    vertical, horizontal = _VerticalEdges(images, min_side), _VerticalEdges(images.mT, min_side)
    shapes = enumerate(zip(vertical.cell_counts, horizontal.cell_counts, strict=True))
    grids = {index: divide_evenly(width, height, *shape) for index, shape in shapes if shape != (1, 1)}
    for index, details in vertical.measure_detail(grids).items():
        selected[index] = [cell for cell, x in zip(grids[index], details, strict=True) if x > _MIN_ARTWORK_DETAIL]
    if min(height, width) < min_side:
        return selected
    has_corner = np.minimum(*(list(map(len, edges.lines)) for edges in (vertical, horizontal))) > 2
    candidates = np.flatnonzero(has_corner | vertical.has_full_line | horizontal.has_full_line).tolist()
    indices = tuple(index for index in candidates if len(selected[index]) <= 2)  # or any frame is a part of a cell
    # Each rectangle costs a search, and a photograph of a building has many.
    max_count = min(max(height * width // _PIXELS_PER_FRAME, 2), _MAX_RECTANGLE_COUNT)
    for index, frames in _find_frames(vertical, horizontal, indices, min_side).items() if indices else ():
        for frame in frames:
            others = (0, 0, width, height), *selected[index]
            if len(selected[index]) < max_count and all(_are_compatible(frame, other) for other in others):
                selected[index].append(frame)
    return selected
