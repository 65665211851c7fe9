"""Ranks a codebook's codewords on an accelerator, for all rows of a batch at once."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.statistics import Floats, Indices

_MAX_SCORE_COUNT, _MAX_CHUNK_LENGTH = 1 << 26, 1 << 16  # 268 MB of scores, and 84 MB of unpacked codewords


def rank_codewords_on_device(
    device: torch.device, directions: Floats, words: NDArray[np.uint64], count: int
) -> Indices:
    """Implement `statistics.rank_codewords` with matrix products, which score every codeword."""
    rows, packed = torch.tensor(directions, dtype=torch.float32, device=device), torch.tensor(words.view(np.uint8))
    packed = packed.to(device).unflatten(1, (-1, 8)).transpose(0, 1).flatten(1)
    shifts = torch.arange(7, -1, -1, device=device).to(torch.uint8)
    chunk_length, scores, indices = min(max(_MAX_SCORE_COUNT // len(rows), count), _MAX_CHUNK_LENGTH), [], []
    for start in range(0, len(packed), chunk_length):
        bits = (packed[start : start + chunk_length, :, None] >> shifts).remainder(2).flatten(1)[:, : rows.shape[1]]
        best = (rows @ bits.float().T).topk(min(count, len(bits)))
        scores.append(best.values)
        indices.append(best.indices + start)
    return torch.cat(indices, dim=1).gather(1, torch.cat(scores, dim=1).topk(count).indices).cpu().numpy()
