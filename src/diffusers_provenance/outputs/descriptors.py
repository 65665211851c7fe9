"""Local descriptors of a thumbnail, which survive cropping because each depends on one small window.

A window's key is a locality-sensitive hash that is the same in all eight orientations. Its prefix hashes the set of the
four largest DCT coefficients, and its suffix the set of the five largest, which subdivides a frequent prefix. The
signature, the signs of all coefficients, ranks the windows that share a key. Keys and signatures are stored, so a
change to either needs a new schema version.
"""

from dataclasses import dataclass
from functools import lru_cache
from hashlib import shake_256
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

type Plane = NDArray[np.float32]  # (rows, columns)
type Integers = NDArray[np.int64]

WINDOW_SIZE, INDEX_STRIDE = 16, 6
_FREQUENCY_COUNT, _PREFIX_COEFFICIENT_COUNT = 8, 4
_FINE_SIGMA, _COARSE_SIGMA, _CONTRAST_SIGMA = 0.6, 2.0, 2.5
_NOISE_LEVEL, _MIN_WINDOW_NORM = 1.5, 1.0  # in 8-bit levels, and in units of `compute_features`
_AXIS_WEIGHT = 0.7  # horizontal and vertical edges are frequent, and would otherwise dominate the keys
SUFFIX_BIT_COUNT = 8
_PREFIX_PROBE_COUNT, _SUFFIX_PROBE_COUNT = 3, 3

# Each maps (row, column) offsets: an optional transposition, followed by optional flips.
ORIENTATIONS = np.array(
    [np.diag(signs) @ np.eye(2, dtype=int)[::step] for step in (1, -1) for signs in product((1, -1), repeat=2)]
)


def _build_basis() -> Plane:
    """Return the weighted 2D DCT without its constant term, as `(pixels, coefficients)`."""
    frequencies = np.arange(_FREQUENCY_COUNT)
    cosines = np.cos(np.pi * np.outer(np.arange(WINDOW_SIZE) + 0.5, frequencies) / WINDOW_SIZE)
    cosines /= np.linalg.norm(cosines, axis=0)
    weights = np.where(np.outer(frequencies, frequencies), 1, _AXIS_WEIGHT)
    weights[0, 0] = 0
    return (np.kron(cosines, cosines) * weights.ravel()).astype(np.float32)


def _build_orientation_tables() -> tuple[Integers, NDArray[np.bool_]]:
    """Return the source index of each coefficient in each orientation, and whether it is negated."""
    indices = np.arange(_FREQUENCY_COUNT**2).reshape(_FREQUENCY_COUNT, -1)
    sources = [(indices if matrix[0, 0] else indices.T).ravel() for matrix in ORIENTATIONS]
    frequencies = np.indices(indices.shape).reshape(2, -1)
    return np.array(sources), (ORIENTATIONS.sum(axis=2) < 0) @ frequencies % 2 == 1


_BASIS = _build_basis()
_SOURCES, _IS_NEGATED = _build_orientation_tables()
# 28 bits for each coefficient and sign, so that their sums do not overflow.
_SYMBOL_HASHES = np.frombuffer(shake_256(b"output log keys").digest(8 * _FREQUENCY_COUNT**2), "<i4") >> 4


@lru_cache(maxsize=256)
def _get_blur_matrix(length: int, sigma: float) -> Plane:
    return gaussian_filter1d(np.eye(length, dtype=np.float32), sigma, axis=0)


def blur_plane(plane: Plane, sigma: float) -> Plane:
    """Apply a Gaussian filter. For such small planes, two matrix products are faster than a convolution."""
    return _get_blur_matrix(plane.shape[0], sigma) @ plane @ _get_blur_matrix(plane.shape[1], sigma).T


def compute_features(thumbnail: NDArray[np.uint8] | Plane) -> Plane:
    """Band-pass a thumbnail in 8-bit levels and normalize its local contrast, which removes changes of tone."""
    plane = thumbnail.astype(np.float32)
    detail = blur_plane(plane, _FINE_SIGMA) - blur_plane(plane, _COARSE_SIGMA)
    return detail / np.sqrt(blur_plane(detail * detail, _CONTRAST_SIGMA) + _NOISE_LEVEL**2)


def list_offsets(shape: tuple[int, ...], strides: tuple[int, int] = (INDEX_STRIDE, INDEX_STRIDE)) -> Integers:
    """Return the `(top, left)` of a centred grid of windows. By default, these are the windows that the log indexes."""
    limits = (length - WINDOW_SIZE for length in shape)
    axes = (range(limit % stride // 2, limit + 1, stride) for limit, stride in zip(limits, strides, strict=True))
    return np.array(list(product(*axes)), np.int64).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class View:
    """The features of a thumbnail at one scale, and the `(row, column)` offsets of the windows to describe."""

    features: Plane
    offsets: Integers


class Descriptors(NamedTuple):
    """One row for each window. The log stores only its first key and its first signature.

    Attributes:
        offsets: The window's top and left.
        keys: Its key and those that it most likely had before an edit, as `(prefixes, suffixes)`.
        signatures: Its signature in each of `ORIENTATIONS`, of which the first is the identity.
    """

    offsets: Integers
    keys: Integers
    signatures: Integers


def _compute_keys(hashes: NDArray[np.int32]) -> Integers:
    """Hash sets of the largest coefficients, given as `(windows, orientations, ranks)`. A sum ignores their order."""
    hashes, count = np.ascontiguousarray(hashes.T), _PREFIX_COEFFICIENT_COUNT + 1
    # Each prefix omits one of the five largest coefficients. Each suffix adds that or a smaller coefficient to it.
    omitted = hashes[:count][::-1][:_PREFIX_PROBE_COUNT]
    prefixes = hashes[:count].sum(axis=0, dtype=np.int32) - omitted
    sums = np.concatenate([(prefixes + omitted)[None], prefixes + hashes[count:, None]])
    suffixes = sums.min(axis=2) % (1 << SUFFIX_BIT_COUNT)
    return ((prefixes.min(axis=1).astype(np.int64) << SUFFIX_BIT_COUNT) + suffixes).T


def describe_windows(view: View) -> Descriptors:
    """Return the descriptors of the windows of `view`, except uniform windows."""
    windows = sliding_window_view(view.features, (WINDOW_SIZE, WINDOW_SIZE))[*view.offsets.T]
    coefficients = windows.reshape(-1, WINDOW_SIZE**2) @ _BASIS
    has_detail = np.linalg.norm(coefficients, axis=1) > _MIN_WINDOW_NORM
    coefficients = coefficients[has_detail]
    is_negative = (coefficients < 0).take(_SOURCES, axis=1) ^ _IS_NEGATED  # (windows, orientations, coefficients)
    largest = np.argsort(-np.abs(coefficients), axis=1)[:, : _PREFIX_COEFFICIENT_COUNT + _SUFFIX_PROBE_COUNT]
    indices = _SOURCES.T[largest].transpose(0, 2, 1)  # a transposition is its own inverse
    hashes = _SYMBOL_HASHES[2 * indices + np.take_along_axis(is_negative, indices, axis=2)]
    signatures = np.packbits(is_negative, axis=2).view("<i8")[..., 0]
    return Descriptors(view.offsets[has_detail], _compute_keys(hashes), signatures)


def describe_indexed_windows(thumbnail: NDArray[np.uint8]) -> Descriptors:
    """Return the descriptors that the log stores for `thumbnail`."""
    return describe_windows(View(compute_features(thumbnail), list_offsets(thumbnail.shape)))
