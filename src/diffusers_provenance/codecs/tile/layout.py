"""The tile's harmonics and their assignment to payload bits. This is a stored format.

Each bit is the sign of the cosine or the sine of one harmonic. A shift of the image thus only rotates pairs of logits,
and the layout does not depend on the autoencoder.
"""

import math

import torch
from torch import Tensor

from ...runtime import cache_constant
from ..base import list_bit_indices, scatter_logits

MAX_HARMONIC = 7
SAMPLES_PER_PERIOD = 16  # the resolution at which the decoder analyses an image

# In cycles per period, as (vertical, horizontal). Images have too much energy below this band, and an autoencoder
# with four channels renders little above it.
_HALF_PLANE = [(y, x) for y in range(8) for x in range(-7, 8) if (y, x) > (0, 0) and 4 <= y * y + x * x <= 53]
_BY_RADIUS = sorted(_HALF_PLANE, key=lambda harmonic: (math.hypot(*harmonic), harmonic))
# Every third harmonic identifies the model. The payload's order is that of `HARMONICS`, cosine first.
HARMONICS = (*_BY_RADIUS[1::3], *(harmonic for index, harmonic in enumerate(_BY_RADIUS) if index % 3 != 1))
MODEL_HARMONIC_COUNT = len(_BY_RADIUS[1::3])
BIT_INDICES = list_bit_indices(2 * MODEL_HARMONIC_COUNT, 2 * (len(HARMONICS) - MODEL_HARMONIC_COUNT))


get_bit_indices = cache_constant()(lambda: BIT_INDICES)


@cache_constant()
def get_harmonics() -> Tensor:
    """Return `HARMONICS` as integers of shape `(2, harmonics)`."""
    return torch.tensor(HARMONICS).T


@cache_constant()
def get_basis(side: int) -> Tensor:
    """Return each bit's pattern at the centres of `side` x `side` samples of a period, with an RMS of 1."""
    (vertical, horizontal), positions = get_harmonics()[..., None, None], (torch.arange(side) + 0.5) / side
    phases = 2 * math.pi * (vertical * positions[:, None] + horizontal * positions)
    return math.sqrt(2) * torch.stack([phases.cos(), -phases.sin()], dim=1).flatten(0, 1)


def convert_to_logits(coefficients: Tensor) -> Tensor:
    """Convert the complex Fourier coefficients of `HARMONICS`, on the last axis, to the built-in payload layout."""
    return scatter_logits(torch.view_as_real(coefficients.resolve_conj()).flatten(-2), BIT_INDICES)
