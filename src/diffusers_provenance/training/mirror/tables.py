"""Mirror Diffusion on a table."""

import hashlib
import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from ...core import require_extra
from ...media.tables.numeric import Table, read_table
from ...mirror import Constraint
from ...models.schedules import create_schedule
from ...pipelines.mirror import MirrorDiffusionPipeline
from ...pipelines.mirror.encoding import Cells
from ..distributed import broadcast_json, broadcast_tensors, check_ranks_agree, propagate_errors
from ..trainer import TrainingTask, get_learning_rates, load_resumed_recipe, train_model
from .config import MirrorConfig
from .data import TableData, compute_duals, prepare_table
from .pilot import BATCH_SIZE, PilotResult, run_pilot
from .report import save_results
from .rows import LEARNING_RATE, RowStream, compute_losses, create_pipeline

logger = logging.getLogger(__name__)

_EXAMPLE_COUNT, _MAX_EPOCH_COUNT = 512 * 7500, 2000
_SAFE_EPOCH_COUNT = 200  # too few to overfit
_MAX_PILOT_STEP_COUNT = 3000
_PILOT_EPOCH_FACTOR = 2  # the learning rate of training decays, and that of the pilot run is constant


def _hash_tensor(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]


def load_table_data(
    config: MirrorConfig, accelerator: Accelerator, table: Table | None = None, constraint: Constraint | None = None
) -> TableData:
    """Parse `table`, or else `config.train_data`, and check that all ranks have the same."""
    with propagate_errors(accelerator):
        recipe = load_resumed_recipe(config) if accelerator.is_main_process else None
    is_version_1 = broadcast_json(accelerator, recipe is not None and recipe.get("mask_probability") is None)
    with propagate_errors(accelerator):
        table = table or read_table(Path(config.train_data))
        data = prepare_table(config, table, constraint, is_version_1=is_version_1)
    classes = [column.classes for column in data.encoder.categorical_columns]
    hashes = {"data labels": _hash_tensor(data.cells.classes), "data fingerprint": _hash_tensor(data.cells.values)}
    check_ranks_agree(accelerator, {"classes": classes} | hashes)
    if accelerator.is_main_process:
        data.log_summary()
    return data


def _plan_training(config: MirrorConfig, accelerator: Accelerator, data: TableData) -> tuple[int, Cells]:
    """Return the default number of training examples, and complete rows to train on."""
    row_count, is_complete = len(data.cells.values), not data.cells.find_incomplete_rows().any()
    size_factor = np.clip(data.encoder.slices.dual_size / 20, 1, 4)
    example_count = min(int(_EXAMPLE_COUNT * size_factor), _MAX_EPOCH_COUNT * row_count)
    configured_count = (config.max_train_steps or 0) * config.train_batch_size
    configured_count += (config.num_train_epochs or 0) * row_count  # at most one of them is set
    if is_complete and (configured_count or data.is_version_1 or example_count <= _SAFE_EPOCH_COUNT * row_count):
        return example_count, data.cells
    result = PilotResult(None, data.cells)
    with propagate_errors(accelerator):
        if accelerator.is_main_process:
            step_count = math.ceil((configured_count or example_count) / _PILOT_EPOCH_FACTOR / BATCH_SIZE)
            result = run_pilot(config, data, accelerator.device, min(step_count, _MAX_PILOT_STEP_COUNT))
    if (epoch_count := broadcast_json(accelerator, result.epoch_count)) and not configured_count:
        example_count = min(example_count, math.ceil(_PILOT_EPOCH_FACTOR * epoch_count * row_count))
        if accelerator.is_main_process:
            logger.info(f"Training for {example_count / row_count:,.0f} epochs: after more, held-out rows fit worse.")
    return example_count, Cells(**broadcast_tensors(accelerator, result.cells._asdict()))


def train_pipeline(config: MirrorConfig, accelerator: Accelerator, data: TableData) -> MirrorDiffusionPipeline:
    """Train a new model on `data`. Only checkpoints are written."""
    example_count, cells = _plan_training(config, accelerator, data)
    duals = compute_duals(data, cells.values, torch.Generator().manual_seed(config.seed))
    pipeline = create_pipeline(config, data)
    (model := pipeline.unet).fit_statistics(duals)
    stream = RowStream(config, data.encoder, model, cells, duals)
    rates = get_learning_rates(model, config.learning_rate, LEARNING_RATE)
    losses = partial(compute_losses, create_schedule(pipeline.scheduler, uniform_timesteps=True))
    # Imputed cells may differ between devices, so they are no part of the fingerprint.
    identity: dict[str, Any] = {"data fingerprint": _hash_tensor(duals if data.is_version_1 else data.cells.values)}
    identity |= {"mask_probability": None} if data.is_version_1 else {}
    task = TrainingTask(model, rates, stream, losses, len(data.cells.values), example_count, identity)
    train_model(config, task, accelerator)
    return pipeline


def train_on_table(config: MirrorConfig, accelerator: Accelerator) -> dict[str, Any] | None:
    """Train, save and report. Only the main process returns the report."""
    with propagate_errors(accelerator):
        require_extra("train", "matplotlib")  # for the report's plot
    pipeline = train_pipeline(config, accelerator, data := load_table_data(config, accelerator))
    return save_results(config, pipeline, data) if accelerator.is_main_process else None
