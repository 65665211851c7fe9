"""A short preliminary run on most of a table's rows. It selects the length of training, and imputes missing cells.

The length is that after which the loss of the held-out rows rises. The imputation is stochastic expectation
maximisation: whenever the model is validated, it redraws the missing cells that it then trains on.
"""

import logging
import math
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import track_progress
from ...models.schedules import create_schedule
from ...pipelines.mirror.encoding import Cells, concatenate_cells
from ..trainer import Batch
from .config import MirrorConfig
from .data import TableData, compute_duals, impute_from_columns
from .rows import LEARNING_RATE, RowStream, compute_losses, create_pipeline

logger = logging.getLogger(__name__)

BATCH_SIZE = 256
_MAX_ROW_COUNT, _VALIDATION_FRACTION, _VALIDATION_EXAMPLE_COUNT = 20_000, 0.2, 4096
_FIRST_STAGE_STEP_COUNT, _STAGE_GROWTH = 40, 1.3
# A stage counts as the best if its loss is within the first ratio of the minimum. Beyond the second, the run stops.
_EQUAL_LOSS_RATIO, _OVERFITTED_LOSS_RATIO = 1.005, 1.03
_IMPUTATION_STEP_COUNT, _MAX_IMPUTATION_COUNT = 16, 5


class PilotResult(NamedTuple):
    """The outcome of a pilot run.

    Attributes:
        epoch_count: The number of epochs after which the model overfitted, or `None` if it did not.
        cells: One or more copies of the table, each with its own imputation.
    """

    epoch_count: float | None
    cells: Cells


class _PilotRun:
    def __init__(self, config: MirrorConfig, data: TableData, device: torch.device) -> None:
        self.config, self.data, self.device = config, data, device
        self.generator = torch.Generator().manual_seed(config.seed)
        order = torch.randperm(len(data.cells.values), generator=self.generator)[:_MAX_ROW_COUNT]
        self.validation_count = math.ceil(_VALIDATION_FRACTION * len(order))
        self.observed = data.cells.select_rows(order)
        self.cells = impute_from_columns(data.encoder, data.cells, self.generator).select_rows(order)
        self.pipeline = create_pipeline(config, data)  # it has the moving average of the weights
        self.pipeline.unet.fit_statistics(compute_duals(data, self.cells.values, self.generator))
        self.model = deepcopy(self.pipeline.unet.to(device))
        self.schedule = create_schedule(self.pipeline.scheduler, uniform_timesteps=True)
        learning_rate = LEARNING_RATE if config.learning_rate is None else config.learning_rate
        self.optimizer = torch.optim.Adam(self.model.parameters(), learning_rate, (0.9, 0.99), fused=True)

    def _create_stream(self, rows: slice) -> RowStream:
        cells = self.cells.select_rows(rows)
        duals = compute_duals(self.data, cells.values, torch.Generator().manual_seed(self.config.seed))
        return RowStream(self.config, self.data.encoder, self.model, cells, duals)

    def _compute_losses(self, model: torch.nn.Module, stream: RowStream, start: int, count: int) -> Batch:
        batch = stream.__getitems__(list(range(start, start + count)))
        return compute_losses(self.schedule, model, {name: tensor.to(self.device) for name, tensor in batch.items()})

    def train_steps(self, start: int, end: int) -> None:
        stream = self._create_stream(slice(self.validation_count, None))
        averages, parameters = list(self.pipeline.unet.parameters()), list(self.model.parameters())
        for step in range(start, end):
            self.optimizer.zero_grad()
            self._compute_losses(self.model, stream, step * BATCH_SIZE, BATCH_SIZE)["loss"].mean().backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            self.optimizer.step()
            with torch.no_grad():
                for average, parameter in zip(averages, parameters, strict=True):
                    average.lerp_(parameter, min(10 / (step + 1), 1))

    @torch.no_grad()
    def compute_validation_loss(self) -> float:
        stream = self._create_stream(slice(self.validation_count))
        return float(self._compute_losses(self.pipeline.unet, stream, 0, _VALIDATION_EXAMPLE_COUNT)["diffusion"].mean())

    def impute_cells(self, cells: Cells) -> Cells:
        return self.pipeline.create_row_sampler().fill_cells(cells, _IMPUTATION_STEP_COUNT, self.generator)


def run_pilot(config: MirrorConfig, data: TableData, device: torch.device, max_step_count: int) -> PilotResult:
    """Train in stages of growing length, until the model overfits or has taken `max_step_count` steps."""
    run, step, minimum_loss, best_step = _PilotRun(config, data, device), 0, math.inf, 0
    best_weights: dict[str, Tensor] = deepcopy(run.pipeline.unet.state_dict())
    stage_count = max(math.ceil(math.log(max_step_count / _FIRST_STAGE_STEP_COUNT, _STAGE_GROWTH)), 0) + 1
    for stage in track_progress(range(stage_count), "Pilot run"):
        run.train_steps(step, step := min(round(_FIRST_STAGE_STEP_COUNT * _STAGE_GROWTH**stage), max_step_count))
        minimum_loss = min(loss := run.compute_validation_loss(), minimum_loss)
        logger.debug(f"Pilot step {step}: held-out loss {loss:.4f}")
        if loss <= _EQUAL_LOSS_RATIO * minimum_loss:
            best_step, best_weights = step, deepcopy(run.pipeline.unet.state_dict())
        elif not loss <= _OVERFITTED_LOSS_RATIO * minimum_loss:
            break
        run.cells = run.impute_cells(run.observed)
    run.pipeline.unet.load_state_dict(best_weights)
    is_complete, row_count = not data.cells.find_incomplete_rows().any(), len(data.cells.values)
    copy_count = 1 if is_complete else min(math.ceil(_MAX_ROW_COUNT / row_count), _MAX_IMPUTATION_COUNT)
    epoch_count = max(best_step, 1) * BATCH_SIZE / (len(run.observed.values) - run.validation_count)
    return PilotResult(
        epoch_count if best_step < step else None, run.impute_cells(concatenate_cells([data.cells] * copy_count))
    )
