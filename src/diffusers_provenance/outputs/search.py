"""Finds the logged thumbnails that resemble a query: an inverted index gives candidates, and alignment ranks them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .alignment import Affine, Aligner, Alignment
from .database import Database
from .descriptors import (
    ORIENTATIONS,
    SUFFIX_BIT_COUNT,
    WINDOW_SIZE,
    Descriptors,
    Integers,
    View,
    compute_features,
    describe_windows,
)

_HYPOTHESIS_COUNT, _REFINED_COUNT, _STEP_COUNT, _MIN_COARSE_SIMILARITY = 16, 5, 6, 0.5
# These bound the time of a look-up. `_MAX_POSTING_COUNT` applies to each prefix and key.
_MAX_PREFIX_COUNT, _MAX_KEY_COUNT, _MAX_POSTING_COUNT = 1500, 1200, 20
_SPARSE_PAIR_COUNT = 3000
_PROBE_DECAY = 0.5  # roughly how much less likely each further prefix or suffix of a window is
_MAX_DISTANCE_BITS, _NEUTRAL_DISTANCE_BITS, _VOTE_DECAY_BITS = 20, 12, 2
_WINDOW_CENTRE, _POSE_CELL_SIZE = (WINDOW_SIZE - 1) / 2, 5
_MIN_MATCH_SCORE, _MAX_PEAK_RESIDUAL = 0.8, 1.0
_MIN_PARTIAL_SIMILARITY, _MIN_PARTIAL_COVERAGE = 0.85, 0.5


class Candidate(NamedTuple):
    """A logged output, by its row in the database, and its alignment with the query."""

    output_row: int
    alignment: Alignment
    peak_residual: float

    @property
    def is_match(self) -> bool:
        """Whether the output explains the entire query."""
        return self.alignment.score >= _MIN_MATCH_SCORE and self.peak_residual <= _MAX_PEAK_RESIDUAL

    @property
    def is_partial_match(self) -> bool:
        """Whether the output explains at least a large part of the query."""
        similarity, coverage, _ = self.alignment
        return self.is_match or (similarity >= _MIN_PARTIAL_SIMILARITY and coverage >= _MIN_PARTIAL_COVERAGE)


def _probe_index(
    database: Database, concept_row: int, keys: Integers, weights: NDArray[np.float64], range_size: int, limit: int
) -> tuple[Integers, Integers]:
    """Fetch the ranges that start at the `limit` distinct `keys` with the highest total weights.

    Returns:
        The pairs of an index into `keys` and a posting of that key's range.
    """
    distinct_keys, key_indices = np.unique(keys, return_inverse=True)
    selected = np.sort(np.argsort(-np.bincount(key_indices, weights), kind="stable")[:limit])
    counts, first_keys = np.zeros(len(distinct_keys), np.int64), distinct_keys[selected].tolist()
    postings, counts[selected] = database.fetch_postings(concept_row, first_keys, range_size, _MAX_POSTING_COUNT)
    pair_counts = counts[key_indices]
    starts = np.repeat(counts.cumsum()[key_indices] - pair_counts.cumsum(), pair_counts)
    return np.repeat(np.arange(len(keys)), pair_counts), postings.take(starts + np.arange(len(starts)), axis=0)


def _fetch_pairs(database: Database, concept_row: int, keys: Integers) -> tuple[Integers, Integers]:
    """Return the pairs of a window's index and a posting of its prefix or, if that is frequent, of its entire key."""
    (window_count, prefix_count, suffix_count), range_size = keys.shape, 1 << SUFFIX_BIT_COUNT
    keys, weights = keys.reshape(-1, suffix_count), np.tile(_PROBE_DECAY ** np.arange(prefix_count), window_count)
    prefixes = keys[:, 0] & -range_size
    probes, postings = _probe_index(database, concept_row, prefixes, weights, range_size, _MAX_PREFIX_COUNT)
    if len(postings) < _SPARSE_PAIR_COUNT:  # a concept with few records leaves time for every prefix
        probes, postings = _probe_index(database, concept_row, prefixes, weights, range_size, len(prefixes))
    full = np.flatnonzero(np.bincount(probes) == _MAX_POSTING_COUNT)
    weights = np.outer(weights[full], _PROBE_DECAY ** np.arange(suffix_count)).ravel()
    indices, more_postings = _probe_index(database, concept_row, keys[full].ravel(), weights, 1, _MAX_KEY_COUNT)
    return np.concatenate([probes, full[indices // suffix_count]]) // prefix_count, np.vstack([postings, more_postings])


def _retrieve_hypotheses(
    database: Database, concept_row: int, views: Sequence[View], descriptors: Sequence[Descriptors]
) -> Iterator[tuple[int, int, Affine]]:
    """Yield the thumbnail's row, the view's index and the transform of the poses for which most windows vote."""
    offsets, keys, signatures = map(np.concatenate, zip(*descriptors, strict=True))
    view_indices = np.repeat(np.arange(len(views)), [len(item.keys) for item in descriptors])
    windows, postings = _fetch_pairs(database, concept_row, keys)
    distances = np.bitwise_count((signatures.T.take(windows, axis=1) ^ postings[:, 3]).view(np.uint64))
    orientations, pairs = np.divmod(np.flatnonzero(distances <= _MAX_DISTANCE_BITS), max(len(windows), 1))
    votes = np.exp((_NEUTRAL_DISTANCE_BITS - distances[orientations, pairs].astype(float)) / _VOTE_DECAY_BITS)
    windows, thumbnail_rows, logged_offsets = windows[pairs], postings[pairs, 0], postings[pairs, 1:3]
    votes /= 1 + np.bincount(windows, votes)[windows]  # a window that resembles many thumbnails identifies none
    # A pose is a thumbnail, an orientation and the approximate position of the query's centre in that thumbnail.
    centres = (np.array([view.features.shape for view in views]) - 1) / 2
    from_window = (centres[view_indices] - offsets - _WINDOW_CENTRE)[windows]
    positions = logged_offsets + _WINDOW_CENTRE + np.einsum("pij,pj->pi", ORIENTATIONS[orientations], from_window)
    cells = (positions // _POSE_CELL_SIZE).astype(np.int64) % 256
    poses = thumbnail_rows << 24 | orientations << 16 | cells[:, 0] << 8 | cells[:, 1]
    _, pose_indices = np.unique(poses, return_inverse=True)
    for pose_index in np.argsort(-np.bincount(pose_indices, votes), kind="stable")[:_HYPOTHESIS_COUNT]:
        pair = (members := np.flatnonzero(pose_indices == pose_index))[votes[members].argmax()]
        view_index, transform = int(view_indices[windows[pair]]), np.eye(3)
        transform[:2, :2] = matrix = ORIENTATIONS[orientations[pair]]
        transform[:2, 2] = positions[pair] - matrix @ centres[view_index]
        yield int(thumbnail_rows[pair]), view_index, transform


def search_thumbnails(database: Database, concept_rows: Sequence[int], views: Sequence[View]) -> list[Candidate] | None:
    """Return the best candidates by decreasing score, or `None` if the query is uniform.

    Args:
        database: The log.
        concept_rows: The concepts whose outputs are searched.
        views: The query, at each scale that it may have in a logged thumbnail.
    """
    descriptors = list(map(describe_windows, views))
    if not any(len(item.keys) for item in descriptors):
        return None
    aligners, coarse = [Aligner(view.features) for view in views], []
    for concept_row in concept_rows:
        for thumbnail_row, view_index, transform in _retrieve_hypotheses(database, concept_row, views, descriptors):
            output_row, thumbnail = database.fetch_thumbnail(thumbnail_row)
            aligner, features = aligners[view_index], compute_features(thumbnail)
            if (alignment := aligner.align(features, transform, 0)).similarity >= _MIN_COARSE_SIMILARITY:
                coarse.append((alignment, output_row, aligner, features))
    candidates = []
    for alignment, output_row, aligner, features in sorted(coarse, key=lambda item: -item[0].score)[:_REFINED_COUNT]:
        alignment = aligner.align(features, alignment.transform, _STEP_COUNT)
        peak_residual = aligner.compute_peak_residual(features, alignment.transform)
        candidates.append(Candidate(output_row, alignment, peak_residual))
    return sorted(candidates, key=lambda candidate: (-candidate.alignment.score, candidate.output_row))
