"""Converts between a user's table and the `Cells` of a tabular model."""

import logging

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from ...core import ProvenanceError, format_items
from ...media.tables.categorical import UNKNOWN_CLASS, find_class_indices
from ...media.tables.numeric import Table
from ...media.tables.text import normalize_column_name
from .encoding import Cells, RowEncoder

logger = logging.getLogger(__name__)


def match_columns(encoder: RowEncoder, table: Table, *, require_all: bool) -> dict[str, str]:
    """Return the spelling in `table` of each of the model's columns that it has."""
    other_keys = set(map(normalize_column_name, table.columns.keys() - encoder.column_names))
    names = [
        name for name in encoder.column_names if name in table.columns or normalize_column_name(name) in other_keys
    ]
    matches = {name: table.find_column(name) for name in names}
    if require_all and (absent := [name for name in encoder.column_names if name not in matches]):
        raise ProvenanceError(f"{table.source} lacks the columns {format_items(absent)}; an unknown cell is NaN")
    return matches


def parse_cells(encoder: RowEncoder, table: Table, columns: dict[str, str]) -> Cells:
    """Read the `columns` that `match_columns` found. The cells of the model's other columns are missing.

    Raises:
        ProvenanceError: If a cell is not a number or a known class, or a row's cells violate the constraint.
    """
    cells = encoder.create_empty_cells(len(table.row_labels))
    for index, name in enumerate(encoder.numeric_names):
        if name in columns:
            cells.values[:, index] = torch.from_numpy(table.parse_numbers([columns[name]])[:, 0])
    for index, column in enumerate(encoder.categorical_columns):
        if column.name in columns:
            cells.classes[:, index] = torch.from_numpy(find_class_indices(table, columns[column.name], column.classes))
    for index, condition in enumerate(encoder.space.numeric_conditions, start=encoder.constrained_count):
        values, low, high = cells.values[:, index], condition.minimum, condition.maximum
        if (is_outside := (values < low) | (values > high)).any():
            finding = f"{condition.name!r} is outside the training range, {low:g} to {high:g}"
            logger.warning(f"{table.source}, {table.format_rows(is_outside.numpy())}: {finding}")
    check_rows_inside(encoder, table, cells.values)
    return cells


def check_rows_inside(encoder: RowEncoder, table: Table, values: Tensor) -> None:
    """Raise `ProvenanceError` for the rows of `table` whose observed `values` no point of the set has."""
    indices = torch.nonzero(~values[:, : encoder.constrained_count].isnan().all(dim=1))[:, 0]
    for block, violations in zip(encoder.slices.blocks, encoder.slices.find_violations(values[indices]).T, strict=True):
        if violations.any():
            rows = table.format_rows(np.isin(np.arange(len(values)), indices[violations].numpy()))
            names, first_row = encoder.numeric_names[block.columns], values[indices[violations][0], block.columns]
            cause = block.constraint._describe_violation(first_row[None])
            raise ProvenanceError(f"{table.source}, {rows}: {format_items(names, 5)} lie outside {cause}")


def build_frame(encoder: RowEncoder, cells: Cells, index: pd.Index | None = None) -> pd.DataFrame:
    """Return complete `cells` with the columns of the training table."""
    columns = dict(zip(encoder.numeric_names, cells.values.numpy().T, strict=True))
    for column, indices in zip(encoder.categorical_columns, cells.classes.numpy().T, strict=True):
        columns[column.name] = pd.Series(column.classes).array[indices]
    return pd.DataFrame({name: columns[name] for name in encoder.column_names}, index=index)


def insert_cells(
    encoder: RowEncoder, frame: pd.DataFrame, columns: dict[str, str], observed: Cells, filled: Cells
) -> pd.DataFrame:
    """Return a copy of `frame`, from which `observed` was parsed, with the missing cells of `filled`."""
    generated, result, labels = build_frame(encoder, filled), frame.copy(), {str(label): label for label in frame}
    for name, is_missing in zip(encoder.numeric_names, observed.values.isnan().T, strict=True):
        if is_missing.any():  # float64, since rounding a generated cell to another dtype could move it outside the set
            result[labels[columns[name]]] = generated[name].to_numpy()
    for column, indices in zip(encoder.categorical_columns, observed.classes.numpy().T, strict=True):
        if (is_unknown := indices == UNKNOWN_CLASS).any():
            original = frame[label := labels[columns[column.name]]]
            merged = original.astype(object).mask(is_unknown, generated[column.name].to_numpy(object)).infer_objects()
            if isinstance(original.dtype, pd.CategoricalDtype) and merged.isin(original.cat.categories).all():
                merged = merged.astype(original.dtype)
            result[label] = merged.array
    return result
