"""Estimates the time spans that carry a watermark, from each frame's correlation with it. These are not tests."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from ...core.statistics import Floats
from ...media.audio.blocks import FRAMES_PER_SECOND

Mask = NDArray[np.bool_]  # one value for each frame
Spans = tuple[tuple[float, float], ...]  # in seconds

_MAX_GAP_FRAMES = 2 * FRAMES_PER_SECOND  # silence carries no watermark
_MIN_RUN_FRAMES = FRAMES_PER_SECOND
_BLOCK_FRAMES, _NORMALIZATION_FRAMES = 16, 31
_RELATIVE_THRESHOLD = 0.5  # of the mean presence in marked frames
_MIN_RUN_Z = 5.0
_MIN_SHARED_SCORE = 0.6  # relative to the best concept in the same frames
_SWITCH_COST = 8.0  # in nats


def find_strongest_run(presence: Floats) -> tuple[int, int]:
    """Return the first and the last frame of the run that best explains an increased mean."""
    # The initial estimate is the run of complete blocks with the highest z-score.
    edges = np.append(np.arange(0, len(presence), _BLOCK_FRAMES), len(presence))
    sums = np.concatenate([[0], np.cumsum(presence)])[edges]
    starts, ends = np.triu_indices(len(edges), 1)
    best = np.argmax((sums[ends] - sums[starts]) / np.sqrt(edges[ends] - edges[starts]))
    first, last = int(edges[starts[best]]), int(edges[ends[best]]) - 1
    for _ in range(3):  # alternately estimate the mean inside the run, and the run
        total = np.concatenate([[0], np.cumsum(presence - presence[first : last + 1].mean() / 3)])
        last = max(int(np.argmax(total - np.minimum.accumulate(total))) - 1, 0)
        first = int(np.argmin(total[: last + 1]))
    return first, last


def _estimate_variance(presence: Floats) -> float:
    """Return what each frame adds to the variance of a long sum. It uses block sums, since frames are correlated."""
    sums = np.add.reduceat(presence, np.arange(0, len(presence), _BLOCK_FRAMES))
    return max(float(np.square(np.diff(sums)).sum()) / (2 * len(presence)), 1e-12)


def _decode_states(log_ratios: Floats) -> Mask:
    """Return the two-state Viterbi path, from each frame's log-likelihood ratio of marked to unmarked."""
    # The score of the best path that ends in the marked state, minus that of the best one that ends unmarked.
    gaps, gap = [], 0.0
    for log_ratio in log_ratios.tolist():
        gap = (_SWITCH_COST if gap > _SWITCH_COST else -_SWITCH_COST if gap < -_SWITCH_COST else gap) + log_ratio
        gaps.append(gap)
    # In the backward pass, the state changes only where that difference exceeds the cost of a switch.
    decisive = np.append(np.flatnonzero(np.abs(gaps[:-1]) > _SWITCH_COST), len(gaps) - 1)
    return np.array(gaps)[decisive[np.searchsorted(decisive, np.arange(len(gaps)))]] > 0


def _list_runs(mask: Mask) -> list[list[int]]:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def score_frames(presence: Floats, excluded: Mask) -> Floats:
    """Return the local mean of the normalized presence in the runs of frames where it is increased, and 0 elsewhere.

    The runs lie outside `excluded`, and the strongest one is always included.
    """
    # The parts of a concatenation differ in scale, and the Viterbi decoder assumes noise of constant variance.
    power = uniform_filter1d(np.square(presence, dtype=np.float64), _NORMALIZATION_FRAMES)
    presence = presence / np.sqrt(power.clip(1e-4 * power.mean() + 1e-30))
    variance = _estimate_variance(presence)
    presence = np.where(excluded, 0, presence)
    first, last = find_strongest_run(presence)
    mask = np.zeros(len(presence), bool)
    mask[first : last + 1] = True
    for _ in range(2):
        level = max(float(presence[mask].mean()), 0)
        if (decoded := _decode_states(level * (presence - _RELATIVE_THRESHOLD * level) / variance)).any():
            mask = decoded
    runs = _list_runs(mask)
    scores = [presence[start:end].sum() / np.sqrt(variance * (end - start)) for start, end in runs]
    for (start, end), z in zip(runs, scores, strict=True):
        mask[start:end] = (z >= _MIN_RUN_Z and end - start >= _MIN_RUN_FRAMES) or z == max(scores)
    return (mask & ~excluded) * uniform_filter1d(presence, _MIN_RUN_FRAMES).clip(1e-3)


def _list_spans(mask: Mask, others: Mask) -> Spans:
    """Convert runs to seconds. A short gap is closed unless most of it is in `others`, the other concepts' frames."""
    runs: list[tuple[int, int]] = []
    for start, end in _list_runs(mask):
        if runs and start - runs[-1][1] <= _MAX_GAP_FRAMES and others[runs[-1][1] : start].mean() < 0.5:
            start = runs.pop()[0]
        runs.append((start, end))
    return tuple((start / FRAMES_PER_SECOND, (end - 1) / FRAMES_PER_SECOND) for start, end in runs)


def merge_spans(scores: Mapping[str, Iterable[tuple[int, Floats]]], frame_count: int) -> dict[str, Spans]:
    """Return each concept's spans, from the first frame and the frame scores of each region that it was detected in."""
    merged = np.zeros((len(scores), frame_count), np.float32)
    for row, regions in zip(merged, scores.values(), strict=True):
        for start, region_scores in regions:
            np.maximum(row[start : start + len(region_scores)], region_scores, out=row[start:][: len(region_scores)])
    masks, best_scores = merged > 0, merged.max(axis=0, initial=0)
    is_shared = masks.sum(axis=0) > 1
    for row, mask in zip(merged, masks, strict=True):
        # In a mix, a concept shares all of its frames. Otherwise, a shared run with a low score is an overshoot.
        if np.count_nonzero(mask & ~is_shared) >= _MIN_RUN_FRAMES:
            for start, end in _list_runs(mask & is_shared):
                mask[start:end] = row[start:end].mean() >= _MIN_SHARED_SCORE * best_scores[start:end].mean()
    return {name: _list_spans(mask, masks.any(axis=0)) for name, mask in zip(scores, masks, strict=True)}


def has_gap(mask: Mask) -> bool:
    """Return whether enough frames are outside `mask` to carry another watermark."""
    return int(np.count_nonzero(~mask)) >= _MIN_RUN_FRAMES
