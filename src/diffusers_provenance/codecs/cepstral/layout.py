"""The cepstral coefficients, and the pair of them that each payload bit correlates. This is a stored format.

The watermark is a property of each frame, not of its position. A denoiser thus learns it at any length and without
absolute positions, and neither a cut nor a change of tempo affects it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ...media.audio.spectrograms import MEL_BAND_COUNT, get_band_centres
from ...runtime import cache_constant
from ..base import BIT_COUNT, MODEL_BIT_COUNT

ORDERS = range(8, 40)  # timbre dominates lower orders, and the overlap of the bands attenuates higher ones
_MIN_ORDER_DISTANCE = 4  # closer orders are correlated in any audio whose bands vary by different amounts

_CANDIDATES = [(p, q) for p in range(len(ORDERS)) for q in range(p + _MIN_ORDER_DISTANCE, len(ORDERS))]
_BY_SUM = sorted(_CANDIDATES, key=sum)[:BIT_COUNT]
_MODEL_STEP = BIT_COUNT // MODEL_BIT_COUNT
_PAIRS = (*_BY_SUM[::_MODEL_STEP], *(pair for index, pair in enumerate(_BY_SUM) if index % _MODEL_STEP))

_get_pair_indices = cache_constant()(lambda: torch.tensor([p * len(ORDERS) + q for p, q in _PAIRS]))


@cache_constant()
def get_bases(pitch_factors: tuple[float, ...]) -> Tensor:
    """Return the cosines that give the original cepstrum after each pitch shift, as `(factors, mels, orders)`."""
    centres = get_band_centres().numpy()
    original = np.interp(centres / np.array(pitch_factors)[:, None], centres, range(MEL_BAND_COUNT), math.nan, math.nan)
    cosines = np.cos(math.pi * (original[..., None] + 0.5) * np.array(ORDERS) / MEL_BAND_COUNT)
    return torch.from_numpy(cosines * math.sqrt(2 / MEL_BAND_COUNT)).float().nan_to_num()


def select_pairs(matrices: Tensor) -> Tensor:
    """Return the entry of each bit in `(..., orders, orders)`, as `(..., bits)`."""
    return matrices.flatten(-2)[..., _get_pair_indices.get_on_device(matrices)]


def create_coupling(payloads: Tensor) -> Tensor:
    """Return symmetric matrices `(batch, orders, orders)` that hold `payloads`, and whose rows have unit mean power."""
    upper = payloads.new_zeros(len(payloads), len(ORDERS) ** 2)
    upper = upper.index_copy(1, _get_pair_indices.get_on_device(payloads), payloads).unflatten(1, (-1, len(ORDERS)))
    return (upper + upper.mT) * math.sqrt(len(ORDERS) / (2 * BIT_COUNT))
