"""A Monte Carlo estimate of the variational lower bound, in which each sample has its own random numbers."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import ProvenanceError
from ...models.schedules import VariancePreservingSchedule

# Maps noisy latents, their timesteps, and the index of each one's sample to the denoiser's output.
type Predictor = Callable[[Tensor, Tensor, Tensor], Tensor]

_MAX_REPLICATE_COUNT = 16
_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENT_COUNT = 4096, 1 << 17


class Replicates(NamedTuple):
    """Splits a sample's terms into independent estimates, each of `pair_count` antithetic pairs."""

    estimate_count: int
    pair_count: int

    @classmethod
    def from_term_count(cls, term_count: int) -> Replicates:
        """Return the split of about `term_count` evaluations of the denoiser."""
        if term_count < 1:
            raise ProvenanceError(f"num_timesteps must be at least 1, got {term_count}")
        count = min(max(term_count // 2, 2), _MAX_REPLICATE_COUNT)
        return cls(count, max(term_count // (2 * count), 1))

    def create_generators(self, samples: Iterable[Tensor], seed: int) -> list[torch.Generator]:
        """Return `estimate_count` generators for each of `samples`, which depend only on `seed` and on its content."""
        keys = [hashlib.sha256(b"%d:" % seed + sample.contiguous().numpy().tobytes()).digest() for sample in samples]
        seeds = (int.from_bytes(key[:7]) + index for key in keys for index in range(self.estimate_count))
        return [torch.Generator().manual_seed(value) for value in seeds]


def estimate_bounds(
    schedule: VariancePreservingSchedule,
    predict: Predictor,
    latents: Tensor,
    mask: Tensor,
    generators: Sequence[torch.Generator],
    pair_count: int,
) -> Tensor:
    """Estimate a lower bound on each sample's log-density, under the reverse chain with variances `beta_t`.

    The estimate is unbiased. Timesteps are stratified, with a probability in proportion to their term's usual size.

    Args:
        schedule: The forward process.
        predict: The denoiser.
        latents: The clean samples, on the denoiser's device.
        mask: The coordinates of `latents` that count, on the same device.
        generators: One CPU generator for each sample.
        pair_count: The number of timesteps for each sample. Each is evaluated at a noise and at its negative.

    Returns:
        The bounds in nats, in float64 on the CPU.
    """
    cumprod = schedule.alphas_cumprod.cpu().double()
    current, previous, variances = cumprod[1:], cumprod[:-1], 1 - cumprod
    # The weight of each timestep's squared error, and the posterior's variance divided by `beta_t`.
    weights = torch.cat([1 / variances[:1], (previous - current) / variances[1:] ** 2]) / 2
    ratios = variances[:-1] / variances[1:]
    # The loss of a unit Gaussian's denoiser, which has a closed form, is a control variate.
    log_ratio = (2 * math.pi * variances[0] / variances[-1]).log()
    constant = ((ratios - 1 - ratios.log()).sum() + log_ratio - cumprod[-1]) / 2
    sizes, norms = (values.flatten(1).sum(dim=1).cpu().double() for values in (mask, (latents * mask).square()))
    losses = sizes * (constant + (weights * variances * cumprod).sum())
    losses += norms * (cumprod[-1] / 2 + (weights * variances**2).sum())

    probabilities = weights * variances / (weights * variances).sum()
    batch_size = min(_MAX_BATCH_ELEMENT_COUNT // latents[0].numel() + 1, _MAX_BATCH_SIZE)
    for samples in torch.arange(len(latents)).split(batch_size // pair_count + 1):
        sources = [generators[index] for index in samples.tolist()]
        offsets = torch.stack([torch.rand(pair_count, generator=source, dtype=torch.float64) for source in sources])
        noise = torch.cat([torch.randn(pair_count, *latents.shape[1:], generator=source) for source in sources])
        fractions = ((torch.arange(pair_count) + offsets) / pair_count).flatten()
        timesteps = torch.searchsorted(probabilities.cumsum(0)[:-1].contiguous(), fractions)
        indices = samples.repeat_interleave(pair_count)
        inputs = (tensor.to(latents.device).split(batch_size) for tensor in (indices, timesteps, noise))
        batches = zip(*inputs, strict=True)
        errors = torch.cat([_compute_excess_errors(schedule, predict, latents, mask, *batch) for batch in batches])
        losses[samples] += ((weights / probabilities)[timesteps] * errors.cpu()).view(-1, pair_count).mean(dim=1)
    return -losses


def _compute_excess_errors(
    schedule: VariancePreservingSchedule,
    predict: Predictor,
    latents: Tensor,
    mask: Tensor,
    indices: Tensor,
    timesteps: Tensor,
    noise: Tensor,
) -> Tensor:
    """Return the squared error of `predict` minus that of a unit Gaussian's denoiser, averaged over `+-noise`."""
    clean, errors = latents[indices], []
    alpha, sigma = schedule.broadcast_scales(timesteps, clean)
    for noisy in (alpha * clean + sigma * noise, alpha * clean - sigma * noise):
        estimate = schedule.predict_clean_sample(predict(noisy, timesteps, indices), noisy, timesteps)
        errors.append((estimate - clean).square() - (alpha * noisy - clean).square())
    return ((errors[0] + errors[1]) * mask[indices]).flatten(1).sum(dim=1) / 2
