"""Trains a tabular mirror model on a DataFrame."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
lazy import pandas as pd

from ...core import PathLike, ProvenanceError, format_items
from ...core.cpu_contention import limit_spin_waiting
from ...media.tables.numeric import Table
from ...mirror import Constraint
from ...pipelines.mirror import MirrorDiffusionPipeline
from ..trainer import create_accelerator
from .config import MirrorConfig
from .report import save_results
from .tables import load_table_data, train_pipeline

_UNSUPPORTED_OPTIONS = {"train_data", "pretrained_model_name_or_path", "push_to_hub"}


@limit_spin_waiting()
def train_table_pipeline(
    table: pd.DataFrame,
    constraint: str | Sequence[str] | Constraint,
    *,
    condition_columns: str | Sequence[str] = (),
    output_dir: PathLike | None = None,
    **options: Any,
) -> MirrorDiffusionPipeline:
    """Train a model of the rows of `table`, whose samples always satisfy `constraint`.

    Args:
        table: The training rows. NaN is a missing cell.
        constraint: The value of `--constraint`, or a list of its factors. A `Constraint` applies to the numeric
            columns that are not conditions, in their order.
        condition_columns: Numeric and categorical columns to condition on.
        output_dir: Where to save the model, its checkpoints and its report. By default, nothing is saved.
        **options: Other fields of `MirrorConfig`, such as `seed` and `max_train_steps`.

    Returns:
        The trained pipeline.

    Raises:
        ProvenanceError: An argument or a cell is invalid, a row violates the constraint, or the loss diverged.

    Example:
        ```python
        pipe = train_table_pipeline(soils, "simplex@sand,silt,clay; cube:0,14@pH", condition_columns=["site"])
        table = pipe.sample_table(1000)
        ```
    """
    if unknown := sorted(options.keys() - ({field.name for field in fields(MirrorConfig)} - _UNSUPPORTED_OPTIONS)):
        raise ProvenanceError(f"train_table_pipeline does not take the options {format_items(unknown)}")
    source, constraint_object = Table.from_frame(table, "table"), None
    if isinstance(constraint, Constraint):
        constraint_object, constraint = constraint, repr(constraint)
    elif not isinstance(constraint, Sequence) or not all(isinstance(factor, str) for factor in constraint):
        raise ProvenanceError(f"constraint must be a string, a list of strings or a Constraint, got {constraint!r}")
    options["constraint"] = constraint if isinstance(constraint, str) else "; ".join(constraint)
    options["condition_columns"] = condition_columns
    if output_dir is None:
        options["checkpointing_steps"] = sys.maxsize
    with tempfile.TemporaryDirectory() as temporary_directory, torch.random.fork_rng(devices=[]):
        config = MirrorConfig(train_data="<DataFrame>", output_dir=str(output_dir or temporary_directory), **options)
        accelerator = create_accelerator(config)
        data = load_table_data(config, accelerator, source, constraint_object)
        pipeline = train_pipeline(config, accelerator, data)
        if output_dir and accelerator.is_main_process:
            save_results(config, pipeline, data)
    return pipeline
