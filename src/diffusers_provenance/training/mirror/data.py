"""Validates a training table, and derives the columns and the cells that its model trains on."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core import ProvenanceError, format_items
from ...media.tables.categorical import UNKNOWN_CLASS, log_counts
from ...media.tables.numeric import Table
from ...mirror import Constraint
from ...pipelines.mirror.encoding import QUANTILE_LEVELS, Cells, RowEncoder
from ...pipelines.mirror.frames import parse_cells
from ...pipelines.mirror.space import CategoricalCondition, MirrorSpaceConfig, NumericCondition
from .boundary import jitter_boundary_points, measure_margin
from .conditions import describe_condition_column, describe_label_column
from .config import MirrorConfig
from .constraints import apply_constraint, parse_constraint

logger = logging.getLogger(__name__)

_MIN_ROW_COUNT = 10


class TableData(NamedTuple):
    """A training table.

    Attributes:
        constraint: The set of its constrained columns.
        encoder: Its columns.
        cells: Its rows, in which cells may be missing.
        is_version_1: Whether the run resumes one that wrote version 1 of `mirror.json`. Its model takes no cells.
    """

    constraint: Constraint
    encoder: RowEncoder
    cells: Cells
    is_version_1: bool

    def log_summary(self) -> None:
        """Log the size of the table, its conditions, and its missing cells."""
        space, (values, classes) = self.encoder.space, self.cells
        logger.info(f"{len(values):,} rows of {len(space.columns):,} constrained columns.")
        for condition in space.numeric_conditions:
            logger.info(f"Numeric condition {condition.name!r}: {condition.minimum:g} to {condition.maximum:g}.")
        for column, indices in zip(self.encoder.categorical_columns, classes.T, strict=True):
            logger.info(f"Categorical condition {column.name!r}:")
            log_counts(dict(zip(map(str, column.classes), indices[indices >= 0].bincount().tolist(), strict=True)))
        if count := int(values.isnan().sum() + (classes == UNKNOWN_CLASS).sum()):
            logger.info(f"{count:,} cells in {int(self.cells.find_incomplete_rows().sum()):,} rows are missing.")


def prepare_table(
    config: MirrorConfig, table: Table, constraint: Constraint | None = None, *, is_version_1: bool = False
) -> TableData:
    """Parse `table` under `constraint`, or else under `config.constraint`.

    Raises:
        ProvenanceError: An option does not fit the table, a cell is invalid, or a row violates the constraint.
    """
    labels = [table.find_column(config.label_column, "--label_column")] if config.label_column else []
    names = [table.find_column(name, "--condition_columns") for name in config.list_condition_columns()]
    conditions = [describe_label_column(table, name) for name in labels]
    others = [describe_condition_column(table, name) for name in dict.fromkeys(names) if name not in labels]
    condition_names = [*labels, *(column.name for column in others)]
    constraint, columns, description = (
        apply_constraint(constraint, table, condition_names)
        if constraint
        else parse_constraint(config.constraint, table, condition_names, prefer_slabs=is_version_1)
    )
    if skipped := [name for name in table.columns if name not in (*columns, *condition_names)]:
        advice = "Add them to the constraint, for example as 'unbounded', or to the condition columns"
        logger.warning(f"Skipping the columns {format_items(skipped)}. {advice}.")
    space = MirrorSpaceConfig(
        columns=tuple(columns),
        labels=tuple(map(str, conditions[0].classes)) if labels else (),
        label_column=labels[0] if labels else None,
        categorical_conditions=(*conditions, *(x for x in others if isinstance(x, CategoricalCondition))),
        numeric_conditions=tuple(column for column in others if isinstance(column, NumericCondition)),
        column_order=tuple(name for name in table.columns if name not in skipped),
        description=tuple(description),
    )
    encoder = RowEncoder(constraint, space)
    cells = parse_cells(encoder, table, {name: name for name in space.column_order})
    if len(cells.values) < _MIN_ROW_COUNT:
        raise ProvenanceError(f"{table.source} has {len(cells.values)} rows, and at least {_MIN_ROW_COUNT} are needed")
    if empty := [name for name, x in zip(encoder.numeric_names, cells.values.T, strict=True) if x.isnan().all()]:
        raise ProvenanceError(f"{table.source}: the columns {format_items(empty)} have no values")
    if config.mask_probability and not is_version_1:
        quantiles = np.nanquantile(cells.values.numpy(), QUANTILE_LEVELS, axis=0).T
        space = space.replace(quantiles=tuple(map(tuple, quantiles.tolist())))
    elif others or cells.find_incomplete_rows().any():
        raise ProvenanceError("--condition_columns and missing cells need a --mask_probability above 0")
    points = encoder.slices.move_inside(impute_from_columns(encoder, cells, torch.Generator()).values, 0.0)
    if is_version_1:
        space = space.replace(boundary=measure_margin(constraint, points))
    else:
        blocks = [block for block in encoder.slices.blocks if block.columns.start < len(columns)]
        space = space.replace(boundary=tuple(measure_margin(x.constraint, points[:, x.columns]) for x in blocks))
    return TableData(constraint, RowEncoder(constraint, space), cells, is_version_1)


def impute_from_columns(encoder: RowEncoder, cells: Cells, generator: torch.Generator) -> Cells:
    """Replace each missing cell by a random cell of its column, and move it into the row's slice of the set."""
    if not cells.find_incomplete_rows().any():
        return cells
    values, classes = cells.values.clone(), cells.classes.clone()
    for matrix, is_missing in ((values, values.isnan()), (classes, classes == UNKNOWN_CLASS)):
        for column, mask in zip(matrix.T, is_missing.T, strict=True):
            column[mask] = column[~mask][torch.randint(int((~mask).sum()), (int(mask.sum()),), generator=generator)]
    duals = encoder.slices.to_dual(encoder.slices.move_inside(values, 0.003))
    return Cells(encoder.slices.fill_cells(cells.values, duals), classes)


def compute_duals(data: TableData, values: Tensor, generator: torch.Generator) -> Tensor:
    """Return the dual points of complete rows, which may be rounded or lie on the boundary."""
    slices = data.encoder.slices
    points = slices.move_inside(values, 0.0)
    if data.is_version_1:
        return slices.to_dual(jitter_boundary_points(data.constraint, points, slices.blocks[0].margin, generator))
    parts = [jitter_boundary_points(x.constraint, points[:, x.columns], x.margin, generator) for x in slices.blocks]
    return slices.to_dual(torch.cat(parts, dim=1))
