"""An auxiliary loss that makes an unconditional denoiser's features separate the concepts.

To select a watermark, the model must learn both which concept a sample shows and that concept's filter. Neither has
a gradient until the other exists. A loss on the classification alone provides one, and adds no parameters.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import cache_constant

_GRID_SIZE = 8


@cache_constant()
def _get_classifier(label_count: int, channel_count: int) -> Tensor:
    return F.normalize(torch.randn(label_count, channel_count, generator=torch.Generator().manual_seed(0)))


@contextmanager
def capture_inputs(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that receives the hidden states of each call to `module`."""
    inputs: list[Tensor] = []

    def append_input(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs.append(args[0] if args else kwargs["hidden_states"])

    with module.register_forward_pre_hook(append_input, with_kwargs=True):
        yield inputs


def compute_probe_loss(features: Tensor, label_indices: Tensor, label_count: int) -> Tensor:
    """Return each sample's cross-entropy under a fixed random linear classifier, averaged over a spatial grid.

    Args:
        features: Of shape `(batch, channels, height, width)`.
        label_indices: Of shape `(batch,)`.
        label_count: The number of classes.
    """
    pooled = F.adaptive_avg_pool2d(F.group_norm(features.float(), 1), _GRID_SIZE).flatten(2)
    targets = label_indices[:, None].expand(-1, _GRID_SIZE**2)
    weights = _get_classifier.get_on_device(pooled, label_count, features.shape[1])
    return F.cross_entropy(weights @ pooled, targets, reduction="none").mean(dim=1)
