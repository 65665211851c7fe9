"""Identifies and compares the decoded content of files, regardless of their container and metadata."""

import hashlib
from collections.abc import Callable, Iterable
from itertools import zip_longest
from pathlib import Path

import numpy as np

from ..core import hash_file
from .audio.reading import AudioStream, load_streams
from .image.reading import load_frames, load_image

# Marking the same input on another device, or with another thread count, rounds differently.
_PIXEL_TOLERANCE, _SAMPLE_TOLERANCE = 3.5 / 255, 1e-3
_LOSSY_TOLERANCE = 0.03  # of the local peak: a lossy encoder amplifies that difference to its quantisation step
_ROWS_PER_CHUNK = 256


def hash_pixels(path: Path) -> str:
    """Return the SHA-256 of the displayed pixels. An animation is identified by its bytes."""
    if (image := load_image(path)).frames > 1:
        return hash_file(path)
    pixels = image.composited_pixels[0].permute(1, 2, 0)
    digest = hashlib.sha256(str(tuple(pixels.shape)).encode())
    for rows in pixels.split(_ROWS_PER_CHUNK):
        digest.update(rows.contiguous().numpy().data)
    return digest.hexdigest()


def hash_samples(path: Path) -> str:
    """Return the SHA-256 of the decoded samples of every audio stream. An unfinished recording is accepted."""
    digest = hashlib.sha256()
    for audio in load_streams(path, allow_truncated=True):
        digest.update(f"{audio.rate} {audio.channels}".encode())
        for samples in audio.iter_chunks():
            digest.update(samples.T.tobytes())
    return digest.hexdigest()


def _match_pairwise[T](is_close: Callable[[T, T], bool], first: Iterable[T], second: Iterable[T]) -> bool:
    return all(a is not None and b is not None and is_close(a, b) for a, b in zip_longest(first, second))


def _are_arrays_close(first: np.ndarray, second: np.ndarray, tolerance: float = _PIXEL_TOLERANCE) -> bool:
    return first.shape == second.shape and bool(np.abs(delta := first - second, out=delta).max(initial=0) <= tolerance)


def have_same_pixels(first: Path, second: Path) -> bool:
    """Return whether every frame is equal, up to rounding."""
    frames = [(frame.composited_pixels.numpy() for frame in load_frames(path)) for path in (first, second)]
    return _match_pairwise(_are_arrays_close, frames[0], frames[1])


def _are_streams_close(first: AudioStream, second: AudioStream) -> bool:
    relative_tolerance = _LOSSY_TOLERANCE if first.bits is None and not first.codec.startswith("pcm") else 0

    def are_chunks_close(a: np.ndarray, b: np.ndarray) -> bool:
        return _are_arrays_close(a, b, _SAMPLE_TOLERANCE + relative_tolerance * np.abs(a).max(initial=0))

    return first.rate == second.rate and _match_pairwise(are_chunks_close, first.iter_chunks(), second.iter_chunks())


def have_same_samples(first: Path, second: Path) -> bool:
    """Return whether every audio stream is equal, up to rounding."""
    return _match_pairwise(_are_streams_close, load_streams(first), load_streams(second))
