"""The multi-scale layout, which repeats the coarse layout's echo in each octave of the spectrum. It is a stored format.

Lags and frequencies are in units of an octave's *cell*. The luma's cell is that of the coarse layout times a power of
two, and the chroma's is twice as large. An echo of the coarse layout alone is thus one luma and one chroma octave.
"""

import torch
from torch import Tensor

from . import coarse

LAGS = torch.cat([coarse.LAGS[:1], coarse.LAGS[1:] // torch.where(coarse.LAGS[0] > 0, 2, 1)])
MIN_FREQUENCY = 0.25  # in cycles per cell


def compute_passband(vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Return an octave's gain. Its edges are squares, which keeps the logits of different lags nearly orthogonal."""
    octaves = (torch.maximum(vertical.abs(), horizontal.abs()) / MIN_FREQUENCY).clamp(min=1e-3).log2()
    return torch.sigmoid(24 * octaves) * torch.sigmoid(24 * (1 - octaves))
