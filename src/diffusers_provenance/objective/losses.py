"""Losses on a watermark decoder's logits. Each returns one value for each sample."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..codecs import TrainableCodec
from ..codecs.tile.layout import get_bit_indices


def compute_soft_label_loss(codec: TrainableCodec, estimate: Tensor, reference: Tensor, payloads: Tensor) -> Tensor:
    """Return `L_BCE`, which is minimal when `estimate` carries `payloads` at the strength of `reference`.

    Hard-label BCE keeps increasing the watermark's amplitude, which degrades quality. So the logits are normalised
    by the RMS of those of `reference`, the watermarked training sample, and the labels are soft.
    """
    with torch.no_grad():
        reference_logits = codec.decode_logits(reference)
        mask = reference_logits != 0
        bit_count = mask.sum(dim=1, keepdim=True).clamp(min=1)
        rms = (reference_logits.square().sum(dim=1, keepdim=True) / bit_count).sqrt().clamp(min=1e-6)
        labels = payloads.sigmoid()
        entropy = F.binary_cross_entropy(labels, labels, reduction="none")
    logits = codec.decode_logits(estimate, reference=reference) / rms
    divergence = F.binary_cross_entropy_with_logits(logits, labels, reduction="none") - entropy
    return (divergence * mask / bit_count).sum(dim=1)


def compute_tile_loss(logits: Tensor, payloads: Tensor) -> Tensor:
    """Return the mean Huber loss between a tile's linear `logits` and `payloads`.

    It is minimal when the content adds no noise to any bit, so a model also learns to cancel that interference.
    """
    indices = get_bit_indices.get_on_device(logits)
    return F.huber_loss(logits[:, indices], payloads[:, indices], reduction="none").mean(dim=1)


def compute_hard_label_loss(codec: TrainableCodec, estimate: Tensor, payloads: Tensor) -> Tensor:
    """Return the papers' `L_BCE`, on logits normalised to unit RMS because an echo's logits have no fixed scale."""
    return compute_bit_loss(F.normalize(codec.decode_logits(estimate), dim=1) * payloads.shape[1] ** 0.5, payloads)


def compute_bit_loss(logits: Tensor, payloads: Tensor) -> Tensor:
    """Return the mean BCE between `logits` and the signs of `payloads`."""
    return F.binary_cross_entropy_with_logits(logits, (payloads.sign() + 1) / 2, reduction="none").mean(dim=1)
