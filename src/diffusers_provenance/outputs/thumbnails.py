"""Reduces a greyscale image or a log-mel spectrogram to thumbnails: those to log, and the views of a query."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter1d

from .descriptors import INDEX_STRIDE, WINDOW_SIZE, Integers, Plane, View, blur_plane, compute_features, list_offsets

type Thumbnail = NDArray[np.uint8]

_THUMBNAIL_SIDE, _MAX_ASPECT_RATIO = 40, 4  # the side of a square of the same area
# A query's side in the logged thumbnail: from a region with a margin, to a crop to under half of the area.
_QUERY_SIDES = (47, 43, 40, 37, 34, 31, 28, 26)
_QUERY_WINDOW_COUNT, _CENTRE_PREFERENCE = 144, 0.3

_MEL_BANDS, _BANDS_PER_ROW, _FRAMES_PER_COLUMN = np.arange(2, 50), 2, 8  # 140 Hz to 3.8 kHz; 80 ms
_LINEAR_BAND_COUNT = 21  # the mel scale is linear up to 1 kHz, and logarithmic above
_FLOOR_DB, _LEVELS_PER_DB, _TREND_SIGMA = -10, 4, 4
_SEGMENT_STRIDE, _QUERY_COLUMN_COUNT, _SPEEDS = 300, 50, (0.96, 1.0, 1.04)
_SEGMENT_OVERLAP = 56  # contains a query at any of `_SPEEDS`
MAX_PART_COUNT = 5


def _resize_image(image: Image.Image, side: int) -> Plane:
    aspect = math.sqrt(min(max(image.width / image.height, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO))
    return np.asarray(image.resize((round(side * aspect), round(side / aspect)), Image.Resampling.BICUBIC))


def _quantize_levels(plane: Plane) -> Thumbnail:
    return plane.round().clip(0, 255).astype(np.uint8)


def _select_offsets(features: Plane) -> Integers:
    """Return the windows with the most detail, preferring the centre. They are dense, to include indexed windows."""
    inner = slice(WINDOW_SIZE // 2 - 1, -WINDOW_SIZE // 2)
    energies = blur_plane(features * features, WINDOW_SIZE / 3)[inner, inner]
    rows, columns = (np.linspace(-1, 1, length) ** 2 for length in energies.shape)
    scores = energies * (1 - _CENTRE_PREFERENCE * (rows[:, None] + columns))
    return np.column_stack(np.unravel_index(np.argsort(-scores, axis=None)[:_QUERY_WINDOW_COUNT], scores.shape))


def reduce_image(luma: Plane) -> Plane:
    """Shrink a large image to a few times the size of a thumbnail, so that each further resampling is cheap."""
    factor = max(min(luma.shape) // (3 * _THUMBNAIL_SIDE), 1)
    size = round(luma.shape[1] / factor), round(luma.shape[0] / factor)
    return np.asarray(Image.fromarray(luma).resize(size, Image.Resampling.BOX)) if factor > 1 else luma


def create_image_thumbnail(luma: Plane) -> Thumbnail:
    """Return the thumbnail to log for an image in 8-bit levels."""
    return _quantize_levels(_resize_image(Image.fromarray(reduce_image(luma)), _THUMBNAIL_SIDE))


def create_image_views(luma: Plane) -> list[View]:
    """Return an image in 8-bit levels at each scale that it may have in a logged thumbnail."""
    image, views = Image.fromarray(reduce_image(luma)), []
    for side in _QUERY_SIDES:
        if min((plane := _resize_image(image, side)).shape) >= WINDOW_SIZE:
            offsets = _select_offsets(features := compute_features(plane))
            is_uncropped = side == _THUMBNAIL_SIDE
            views.append(View(features, np.vstack([offsets, list_offsets(plane.shape)]) if is_uncropped else offsets))
    return views


def _compute_band_powers(log_mel: Plane, speed: float = 1) -> Plane:
    """Return `(bands, frames)`, smoothed in time, with the change of pitch that `speed` causes undone."""
    positions = _MEL_BANDS + np.minimum(_MEL_BANDS + 1, _LINEAR_BAND_COUNT) * (speed - 1)
    weights = (1 - np.abs(positions[:, None] - np.arange(log_mel.shape[1]))).clip(0).astype(np.float32)
    powers = weights @ np.exp(2 * log_mel.T)
    return gaussian_filter1d(powers.reshape(-1, _BANDS_PER_ROW, len(log_mel)).sum(axis=1), _FRAMES_PER_COLUMN / 2)


def _compute_levels(powers: Plane) -> Plane:
    """Return each band's variation in time, above a floor that masks noise. Gain and equalization cancel."""
    floor = gaussian_filter1d(powers.mean(axis=0), _TREND_SIGMA) * 10 ** (_FLOOR_DB / 10)
    decibels = 10 * np.log10(powers + floor)
    return 128 + _LEVELS_PER_DB * (decibels - gaussian_filter1d(decibels, _TREND_SIGMA))


def create_audio_thumbnails(log_mel: Plane) -> list[Thumbnail]:
    """Return overlapping segments of a spectrogram `(frames, mels)`, each as `(bands, columns)`."""
    levels = _quantize_levels(_compute_levels(_compute_band_powers(log_mel)[:, ::_FRAMES_PER_COLUMN]))
    starts = range(0, max(levels.shape[1] - _SEGMENT_OVERLAP, 1), _SEGMENT_STRIDE)
    segments = [levels[:, start : start + _SEGMENT_STRIDE + _SEGMENT_OVERLAP] for start in starts]
    return [segment for segment in segments if segment.shape[1] >= WINDOW_SIZE]


def create_audio_views(log_mel: Plane) -> list[list[View]]:
    """Return the views of up to `MAX_PART_COUNT` evenly spaced excerpts of 4 s, at each speed and phase."""
    length = min(_QUERY_COLUMN_COUNT * _FRAMES_PER_COLUMN, len(log_mel))
    if length < (WINDOW_SIZE + 2) * _FRAMES_PER_COLUMN:
        return []
    part_count, parts = min(len(log_mel) // length, MAX_PART_COUNT), []
    for index in range(part_count):
        start = round((index + 0.5) * len(log_mel) / part_count - length / 2)
        views = []
        for speed in _SPEEDS:
            powers = _compute_band_powers(log_mel[start : start + length], speed)
            for phase in (0, _FRAMES_PER_COLUMN // 2):
                levels = _compute_levels(powers[:, np.arange(phase, length, _FRAMES_PER_COLUMN / speed).astype(int)])
                views.append(View(compute_features(levels), list_offsets(levels.shape, (INDEX_STRIDE, 1))))
        parts.append(views)
    return parts
