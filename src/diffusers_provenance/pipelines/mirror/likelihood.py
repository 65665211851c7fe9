"""The log-likelihood of table rows, which may be rounded, lie on the boundary, or have missing cells."""

import torch
from torch import Tensor

from ...core import track_progress
from ...media.tables.categorical import UNKNOWN_CLASS
from ...models.schedules import VariancePreservingSchedule
from .bound import Replicates, estimate_bounds
from .encoding import Cells
from .sampling import RowSampler

_BATCH_SIZE = 256


def estimate_log_likelihoods(sampler: RowSampler, cells: Cells, replicates: Replicates, seed: int) -> Tensor:
    """Return `(rows, replicates.estimate_count)` independent estimates of `log p(constrained cells | conditions)`.

    Missing cells `m` are marginalised by the identity `log p(x) = log p(x, m) - log p(m | x)`, which holds for
    every `m`. Each replicate draws its own `m` from the model.
    """
    estimates = [torch.zeros(0, dtype=torch.float64)]
    for start in track_progress(range(0, len(cells.values), _BATCH_SIZE), "Likelihood"):
        rows = cells.select_rows(slice(start, start + _BATCH_SIZE))
        # NaN and zero each have several bit patterns.
        keys = torch.cat([rows.values.nan_to_num(torch.inf) + 0.0, rows.classes], dim=1)
        generators = replicates.create_generators(keys, seed)
        observed = rows.select_rows(torch.arange(len(keys)).repeat_interleave(replicates.estimate_count))
        filled = sampler.fill_cells(observed, None, generators)
        conditions = Cells(observed.values.clone(), observed.classes)
        conditions.values[:, : sampler.encoder.constrained_count] = torch.nan
        joint = _estimate_log_density(sampler, filled, conditions, generators, replicates)
        estimates.append(joint - _estimate_log_density(sampler, filled, observed, generators, replicates))
    return torch.cat(estimates).view(-1, replicates.estimate_count)


def _estimate_log_density(
    sampler: RowSampler, filled: Cells, observed: Cells, generators: list[torch.Generator], replicates: Replicates
) -> Tensor:
    """Estimate the log-density of the cells of `filled` that `observed` lacks, conditioned on those that it has."""
    log_densities = _compute_class_log_probabilities(sampler, filled.classes, observed)
    if not len(indices := observed.values.isnan().any(dim=1).nonzero()[:, 0]):
        return log_densities
    encoder, model, is_missing = sampler.encoder, sampler.model, observed.values[indices].isnan()
    conditioning = sampler.prepare_conditioning(Cells(observed.values[indices], filled.classes[indices]))
    points = encoder.slices.move_inside(filled.values[indices])
    latents, mask = encoder.encode_duals(model, encoder.slices.to_dual(points), is_missing)
    log_dets = encoder.slices.compute_log_det(points, is_missing) + model.log_det(latents, mask)

    def predict(noisy: Tensor, timesteps: Tensor, rows: Tensor) -> Tensor:
        return sampler.predict(noisy, timesteps, **{name: tensor[rows] for name, tensor in conditioning.items()})

    schedule = VariancePreservingSchedule(sampler.pipeline.scheduler)
    sources = [generators[index] for index in indices.tolist()]
    inputs = latents.float().to(sampler.device), mask.to(sampler.device)
    bounds = estimate_bounds(schedule, predict, *inputs, sources, replicates.pair_count)
    return log_densities.index_add(0, indices, bounds - log_dets)


def _compute_class_log_probabilities(sampler: RowSampler, classes: Tensor, observed: Cells) -> Tensor:
    """Return the log-probability that sampling gives `classes` to the categorical cells that `observed` lacks."""
    observed, total = Cells(observed.values, observed.classes.clone()), torch.zeros(len(classes), dtype=torch.float64)
    for index, column in enumerate(classes.T):
        if (is_unknown := observed.classes[:, index] == UNKNOWN_CLASS).any():
            log_probabilities = sampler.compute_class_log_probabilities(observed.select_rows(is_unknown), index)
            total[is_unknown] += log_probabilities.gather(1, column[is_unknown, None])[:, 0]
        observed.classes[:, index] = column
    return total
