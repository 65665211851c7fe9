"""The model of a table, its stream of training examples, and their loss."""

from copy import deepcopy

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DPMSolverMultistepScheduler
from torch import Tensor, nn

from ...media.tables.categorical import UNKNOWN_CLASS
from ...models.schedules import DEFAULT_SCHEDULER_CONFIG, NoiseSchedule
from ...pipelines.mirror.encoding import Cells, RowEncoder
from ...pipelines.mirror.pipeline import MirrorDiffusionPipeline
from ...pipelines.vector_model import VectorModel
from ..stream import create_generator, get_low_discrepancy_values, get_sample_indices
from ..trainer import Batch
from .config import MirrorConfig
from .data import TableData

LEARNING_RATE = 4e-3
# The probabilities that an example has all of its numeric conditions, and none. The others have a random half.
_ALL_CONDITIONS_PROBABILITY, _NO_CONDITIONS_PROBABILITY = 0.6, 0.25


def create_pipeline(config: MirrorConfig, data: TableData) -> MirrorDiffusionPipeline:
    """Return an untrained pipeline for `data`."""
    space, size = data.encoder.space, data.encoder.slices.dual_size
    class_counts = [len(column.classes) for column in space.categorical_conditions] if space.quantiles else []
    width = config.width or min(max(8 * size, 128), 1024)
    torch.manual_seed(config.seed)
    model = VectorModel(size, width, config.blocks, len(space.labels) or None, len(space.quantiles), class_counts)
    # A second-order sampler: in 20 steps it comes as close to the data as DDIM does in 100.
    return MirrorDiffusionPipeline(
        model, DPMSolverMultistepScheduler(**DEFAULT_SCHEDULER_CONFIG), data.constraint, space
    )


class RowStream:
    """The rows in shuffled epochs, with their noise and a random choice of observed cells.

    Fetching the rows one at a time would dominate a step.

    Args:
        config: The seed and the mask probability.
        encoder: The columns.
        model: Provides the statistics of the latents.
        cells: Complete rows.
        duals: Their dual points.
    """

    def __init__(
        self, config: MirrorConfig, encoder: RowEncoder, model: VectorModel, cells: Cells, duals: Tensor
    ) -> None:
        self.config, self.encoder, self.classes, self.duals = config, encoder, cells.classes, duals
        self.model, self.features = deepcopy(model).cpu(), encoder.compute_features(cells.values)

    def __getitems__(self, positions: list[int]) -> Batch:
        array, generator = np.array(positions), create_generator(positions[0], self.config.seed, 1)
        rows = torch.from_numpy(get_sample_indices(array, len(self.duals), self.config.seed))
        batch = {"noise": torch.randn(len(rows), self.duals.shape[1], generator=generator)}
        batch["timestep_fraction"] = get_low_discrepancy_values(torch.from_numpy(array))
        if (classes := self.classes[rows]).shape[1]:
            batch["class_labels"] = classes
        if not self.features.shape[1]:
            return batch | {"point": self.model.encode(self.duals[rows]).float()}
        is_observed = self._sample_observed_cells(len(rows), generator)
        latents, batch["latent_mask"] = self.encoder.encode_duals(self.model, self.duals[rows], ~is_observed)
        if classes.shape[1]:
            is_unknown = torch.rand(classes.shape, generator=generator) < 0.7
            batch["known_labels"] = classes.masked_fill(is_unknown, UNKNOWN_CLASS)
        return batch | {"point": latents.float(), "cell_features": self.features[rows] * is_observed[:, :, None]}

    def _sample_observed_cells(self, row_count: int, generator: torch.Generator) -> Tensor:
        rates, mask_draws, condition_draws = torch.rand(3, row_count, 1, generator=generator)
        rates = (rates * (mask_draws < self.config.mask_probability)).repeat(1, self.features.shape[1])
        condition_rates = (condition_draws > _NO_CONDITIONS_PROBABILITY) / 2
        condition_rates += (condition_draws > 1 - _ALL_CONDITIONS_PROBABILITY) / 2
        rates[:, self.encoder.constrained_count :] = condition_rates
        return torch.rand(rates.shape, generator=generator) < rates


def compute_losses(schedule: NoiseSchedule, model: nn.Module, batch: Batch) -> Batch:
    """Return each example's `loss`: the `diffusion` loss of its generated latents, plus the classifier's."""
    inputs = {name: batch.get(name) for name in ("class_labels", "cell_features", "latent_mask", "known_labels")}
    timesteps, mask = schedule.sample_timesteps(batch["timestep_fraction"]), batch.get("latent_mask", 1)
    noisy = schedule.add_noise(batch["point"], batch["noise"], timesteps)
    output, target = model(noisy, timesteps, **inputs), schedule.get_target(noisy, batch["point"], timesteps)
    loss = diffusion_loss = schedule.compute_loss(output.sample.float() * mask, target * mask, timesteps)
    for index, logits in enumerate(output.class_logits or ()):
        cross_entropy = F.cross_entropy(logits.float(), batch["class_labels"][:, index], reduction="none")
        loss = loss + 0.1 * cross_entropy * (batch["known_labels"][:, index] == UNKNOWN_CLASS)
    return {"loss": loss, "diffusion": diffusion_loss}
