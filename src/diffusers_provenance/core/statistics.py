"""Tail bounds for the correlation between logits and a codeword that they are independent of.

For any logits `l` and independent, uniform signs `c`, the statistic is `z = <c, l> / |l|`. Both bounds below are valid
for every `l`, so nothing is assumed about the file or the codec.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, log_ndtr, ndtri

Floats = NDArray[np.floating]
Indices = NDArray[np.intp]

# Bentkus and Dzindzalieta: P(z >= t) <= P(N(0, 1) >= t) / (4 P(N(0, 1) >= sqrt 2)).
_LOG_GAUSSIAN_FACTOR = -math.log(4) - float(log_ndtr(-math.sqrt(2)))
# The Chernoff bound is valid for every exponent; these multiples of z come close to the optimum.
_EXPONENT_FACTORS = np.array([1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0])
_SIGNIFICANT_P_VALUE, _MIN_RELATIVE_Z = 0.01, 0.5
_MAX_FACTOR_COUNT = 1000  # a product of this many factors from 1/2 to 1 cannot underflow
_CANDIDATES_PER_RESULT = 16


class Alignments(NamedTuple):
    """One item's logits, with a row for each transformation that the search inverts.

    Attributes:
        leading_logits: Every row, with at least the columns of the model's bits.
        get_rows: Returns the complete rows at the given indices. Few are needed, so it may compute them on demand.
            They may depend on the model's signs, and must not depend on any concept's.
        test_counts: If the model's signs selected `leading_logits` from a larger set, each row's Bonferroni factor.
            The reciprocals of the factors of that entire set must sum to at most 1. The rows are then in order of
            priority.
    """

    leading_logits: Floats
    get_rows: Callable[[Indices], Floats]
    test_counts: Floats | None = None

    @classmethod
    def from_logits(cls, rows: Floats) -> Alignments:
        """Wrap complete logits of shape `(alignments, bits)`."""
        return cls(rows, rows.__getitem__)

    def concatenate(self, other: Alignments) -> Alignments:
        """Append the rows of `other`. Neither may have `test_counts`."""
        row_count = len(self.leading_logits)

        def get_rows(indices: Indices) -> Floats:
            is_other = indices >= row_count
            parts = ((self, indices[~is_other]), (other, indices[is_other] - row_count))
            rows = np.concatenate([part.get_rows(selected) for part, selected in parts if len(selected)])
            return rows[np.argsort(np.argsort(is_other, kind="stable"))]

        return Alignments(np.concatenate([self.leading_logits, other.leading_logits]), get_rows)


# Takes increasing indices into a batch, and returns the alignments of each of those items.
Search = Callable[[tuple[int, ...]], list[Alignments]]
# An implementation of `rank_codewords`.
Ranking = Callable[[Floats, NDArray[np.uint64], int], Indices]


def normalize_logits(logits: ArrayLike) -> Floats:
    """Scale each row to unit length, in float64. A row of zeros stays zero."""
    rows = np.asarray(logits, dtype=np.float64)
    peak = np.abs(rows).max(axis=-1, keepdims=True)
    rows = rows / np.where(peak > 0, peak, 1)  # first by the peak, so that the squares cannot underflow
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1)


def _compute_log_gaussian_bound(z: Floats) -> Floats:
    return np.minimum(_LOG_GAUSSIAN_FACTOR + log_ndtr(-z), 0)


def compute_log_tail_bound(direction: Floats, z: ArrayLike) -> Floats:
    """Return an upper bound on `log P(<c, direction> >= z)`.

    `direction` is from `normalize_logits`. Its other axes than the last are broadcast with those of `z`.
    """
    z, magnitudes = np.maximum(np.asarray(z, dtype=np.float64), 0), np.abs(direction)[..., None, :]
    exponents = z[..., None] * _EXPONENT_FACTORS
    # cosh(x) is exp(x) times a factor. One logarithm of their product is much faster than one for each.
    factors = 0.5 + 0.5 * np.exp(-2 * exponents[..., None] * magnitudes)
    products = np.multiply.reduceat(factors, np.arange(0, factors.shape[-1], _MAX_FACTOR_COUNT), axis=-1)
    chernoff = np.log(products).sum(axis=-1) + exponents * (magnitudes.sum(axis=-1) - z[..., None])
    return np.minimum(chernoff.min(axis=-1), _compute_log_gaussian_bound(z))


def compute_p_value(direction: Floats, z: ArrayLike, test_count: ArrayLike) -> Floats:
    """Return the tail bound, with a Bonferroni correction for `test_count` tests. The arguments are broadcast.

    Where the Gaussian bound gives 1, the costly Chernoff bound is not tried.
    """
    z, log_count = np.asarray(z, dtype=np.float64), np.log(np.asarray(test_count, dtype=np.float64))
    log_bounds = np.array(_compute_log_gaussian_bound(z))
    if (is_relevant := log_bounds + log_count < 0).any():
        directions = np.broadcast_to(direction, (*z.shape, direction.shape[-1]))
        log_bounds[is_relevant] = compute_log_tail_bound(directions[is_relevant], z[is_relevant])
    return np.exp(np.minimum(log_bounds + log_count, 0))


def compute_residual_p_values(directions: Floats, signs: Floats, others: Floats, test_counts: ArrayLike) -> Floats:
    """Return the p-value of each row of `signs` in what is left of its direction after projecting out its `others`.

    `others` has the shape `(rows, codewords, bits)`, and may be padded with zeros.
    """
    bases = (others * (directions != 0)[:, None]).astype(np.float64)
    amplitudes = np.linalg.pinv(bases @ bases.mT, 1e-10, hermitian=True) @ (bases @ directions[..., None])
    residuals = normalize_logits(directions - (amplitudes.mT @ bases)[:, 0])
    return compute_p_value(residuals, np.vecdot(signs, residuals), test_counts)


def compute_joint_p_values(directions: Floats, signs: Floats, test_counts: Floats) -> Floats:
    """Return the p-values of `signs` `(rows, codewords, bits)`, for `directions` that may each contain several.

    The codewords interfere with each other, so each is also tested on the residual that is left without the other
    significant ones. That residual depends on it no more than the logits do, and the two tests split its error rate.
    """
    z = np.einsum("rcb,rb->rc", signs, directions)
    marginal = compute_p_value(directions[:, None], z, test_counts[:, None])
    is_significant = marginal < _SIGNIFICANT_P_VALUE
    has_interference = is_significant.sum(axis=1, keepdims=True) - is_significant > 0
    p_values = np.where(has_interference, np.minimum(2 * marginal, 1), marginal)
    # The concepts of a watermark have equal amplitudes, so a much weaker one is only leakage from a model.
    rows, columns = np.nonzero(has_interference & (z > _MIN_RELATIVE_Z * z.max(axis=1, keepdims=True)))
    if len(rows):
        # The codewords are ranked, so the significant ones are usually the first.
        count = np.flatnonzero(is_significant.any(axis=0))[-1] + 1
        is_other = is_significant[rows, :count] & (np.arange(count) != columns[:, None])
        others = signs[rows, :count] * is_other[..., None]
        residual = compute_residual_p_values(directions[rows], signs[rows, columns], others, 2 * test_counts[rows])
        p_values[rows, columns] = np.minimum(p_values[rows, columns], residual)
    return p_values


def _select_candidates(direction: Floats, words: NDArray[np.uint64], count: int) -> Indices:
    """Return the indices of the `count` codewords with the lowest Hamming distance from the signs of `direction`."""
    if words.shape[1] <= count:
        return np.arange(words.shape[1])
    padded = np.zeros(64 * len(words))
    padded[: len(direction)] = direction
    # The signs of all but the smallest logits retain 90% of z.
    is_large = np.abs(padded) > 0.6 / math.sqrt(max(int(np.count_nonzero(direction)), 1))
    signs, masks = (np.packbits(bits).view(np.uint64) for bits in (padded > 0, is_large))
    bit_count, differences = int(np.count_nonzero(is_large)), np.empty_like(words[0])
    distances = np.zeros(words.shape[1], np.min_scalar_type(bit_count))
    for row, sign, mask in zip(words, signs, masks, strict=True):
        if mask:
            distances += np.bitwise_count(np.bitwise_and(np.bitwise_xor(row, sign, differences), mask, differences))
    # The distances are binomial, so their quantile is known, which is much faster than a partition.
    limit = max(math.ceil((bit_count + ndtri(count / len(distances)) * math.sqrt(bit_count)) / 2), 0)
    while len(nearest := np.flatnonzero(distances <= limit)) < count:
        limit += 1
    return nearest[np.argsort(distances[nearest], kind="stable")[:count]]


def rank_codewords(directions: Floats, words: NDArray[np.uint64], count: int) -> Indices:
    """Return for each direction the indices of the `count` codewords that correlate best with it, the best first.

    Each column of `words` is a packed codeword, and there are at least `count`. Only the nearest ones by Hamming
    distance are scored. Omitting a codeword can cause a false negative, never a false positive.
    """
    ranked = np.empty((len(directions), count), np.intp)
    for row, direction in zip(ranked, directions, strict=True):
        indices = _select_candidates(direction, words, _CANDIDATES_PER_RESULT * count)
        bits = np.unpackbits(np.ascontiguousarray(words[:, indices].T).view(np.uint8), axis=1, count=len(direction))
        scores = np.einsum("cb,b->c", bits.astype(np.float32), direction.astype(np.float32))
        row[:] = indices[np.argsort(-scores, kind="stable")[:count]]
    return ranked


def compute_binomial_interval(success_count: int, trial_count: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of a proportion, from quantiles of the beta distribution."""
    tail, failure_count = (1 - confidence) / 2, trial_count - success_count
    low = betaincinv(success_count, failure_count + 1, tail) if success_count else 0.0
    high = betaincinv(success_count + 1, failure_count, 1 - tail) if failure_count > 0 else 1.0
    return float(low), float(high)
