"""Follows the ripple's position through cuts and splices, with a hidden Markov model on the model's codeword."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...core.statistics import Floats
from ..audio import PERIOD
from .carriers import demodulate_blocks, get_phasors, sum_harmonics

_BLOCK_LENGTH = 16  # frames; the time shift is constant within a block
_CUT_PROBABILITY, _DRIFT_PROBABILITY = 0.15, 0.03  # per block: to any time shift, and to each adjacent one
_Z_PER_ROOT_BLOCK = np.array([0.8, 1.3])  # the modelled strengths of the model's watermark


@cache
def _get_transitions() -> Floats:
    """Return the symmetric matrix of transition probabilities between time shifts."""
    identity = np.eye(PERIOD)
    drift = _DRIFT_PROBABILITY * (np.roll(identity, 1, axis=0) + np.roll(identity, -1, axis=0))
    return (1 - _CUT_PROBABILITY - 2 * _DRIFT_PROBABILITY) * identity + drift + _CUT_PROBABILITY / PERIOD


def compute_posteriors(log_ratios: Floats) -> tuple[Floats, Floats]:
    """Run the forward-backward algorithm on log-likelihood ratios of shape `(blocks, models, PERIOD)`.

    Returns:
        The probability of each time shift, in that shape, and each model's log-likelihood ratio.
    """
    offsets = log_ratios.max(axis=2, keepdims=True)
    ratios = np.exp(log_ratios - offsets)
    # The transitions are symmetric, so the backward pass is a forward pass over the reversed blocks.
    both = np.concatenate([ratios, ratios[::-1]], axis=1)
    priors, transitions = np.full_like(both, 1 / PERIOD), _get_transitions()
    for block in range(1, len(both)):
        prior = (priors[block - 1] * both[block - 1]) @ transitions
        priors[block] = prior / prior.sum(axis=1, keepdims=True)
    forward, backward = np.split(priors, 2, axis=1)
    posteriors = forward * ratios * backward[::-1]
    totals = np.log((forward * ratios).sum(axis=2)) + offsets[..., 0]
    return posteriors / posteriors.sum(axis=2, keepdims=True), totals.sum(axis=0)


def track_phasors(features: Tensor, pilot: Tensor, phasors: Tensor) -> tuple[Tensor, float]:
    """Return the expected phasors if the time shift may change in any block, and the log-likelihood ratio.

    The phasors are small in blocks whose time shift is uncertain, so that those add little noise to the logits.

    Args:
        features: Of shape `(frames, mels)`.
        pilot: The spectrum of the model's signs, at the pitch of `features` and with the harmonics' weights.
        phasors: Those of the tempo of `features`.
    """
    terms = (demodulate_blocks(features, phasors, _BLOCK_LENGTH) * pilot.conj()).sum(dim=2)
    correlations = sum_harmonics(terms).cpu().numpy().astype(np.float64)[:, None]
    correlations /= max(np.sqrt(np.square(correlations).mean()), 1e-12)
    # With inverse-variance features, a block's mean at the correct time shift is proportional to its variance.
    variances, amplitudes = np.square(correlations).mean(axis=2, keepdims=True), _Z_PER_ROOT_BLOCK[:, None]
    posteriors, log_ratios = compute_posteriors(amplitudes * correlations - amplitudes**2 * variances / 2)
    posterior = torch.from_numpy(posteriors[:, log_ratios.argmax()].T.astype(np.complex64)).to(features.device)
    rotations = (get_phasors(features, PERIOD) @ posterior).repeat_interleave(_BLOCK_LENGTH, dim=1)
    return phasors * rotations[:, : len(features)], float(log_ratios.max())
