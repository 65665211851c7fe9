"""Describes the condition columns of a training table."""

import numpy as np

from ...core import ProvenanceError, normalize_name
from ...media.tables.categorical import ClassValue, check_categorical, parse_class
from ...media.tables.numeric import Table
from ...pipelines.mirror.space import CategoricalCondition, NumericCondition

_MAX_CLASS_COUNT, _MAX_LEVEL_COUNT = 10_000, 20


def _list_classes(table: Table, column: str) -> list[ClassValue]:
    """Return the distinct cells in order of appearance."""
    values = (value for value in map(parse_class, table.columns[column]) if value is not None)
    classes = list({str(value): value for value in values}.values())
    if not classes:
        raise ProvenanceError(f"{table.source}: the column {column!r} has no values")
    if len(classes) > _MAX_CLASS_COUNT:
        raise ProvenanceError(f"{column!r} has {len(classes):,} classes; the limit is {_MAX_CLASS_COUNT:,}")
    return classes


def describe_label_column(table: Table, column: str) -> CategoricalCondition:
    """Return the classes of `--label_column`. Like concepts, their names ignore case."""
    check_categorical(table.columns[column], column, table.source, "--label_column")
    classes: dict[str, ClassValue] = {}
    for value in _list_classes(table, column):
        classes.setdefault(normalize_name(str(value), "class name").casefold(), value)
    return CategoricalCondition(name=column, classes=tuple(classes.values()))


def describe_condition_column(table: Table, column: str) -> CategoricalCondition | NumericCondition:
    """Return a numeric condition if every cell is a number or missing, and otherwise a categorical one.

    Raises:
        ProvenanceError: The column is empty, or most of its classes have a single row.
    """
    is_text = table.find_non_numbers(column)
    if column not in table.categorical_columns and not is_text.any() and table.is_numeric(column):
        values = np.unique((values := table.parse_numbers([column]))[~np.isnan(values)]).tolist()
        has_levels = len(values) <= min(_MAX_LEVEL_COUNT, len(is_text) // 2)
        levels, is_integer = tuple(values) if has_levels else (), all(value.is_integer() for value in values)
        return NumericCondition(
            name=column, is_integer=is_integer, minimum=values[0], maximum=values[-1], levels=levels
        )
    if 0 < is_text.mean() < 0.1 and len(set(map(str, table.columns[column]))) > _MAX_LEVEL_COUNT:
        table.parse_numbers([column])  # raises for the few cells of a numeric column that are not numbers
    if len(classes := _list_classes(table, column)) > max(len(is_text) // 2, _MAX_LEVEL_COUNT):
        finding = f"{column!r} has {len(classes):,} classes in {len(is_text):,} rows, so it identifies rows"
        raise ProvenanceError(f"{table.source}: {finding}; group its values, or convert dates to numbers")
    return CategoricalCondition(name=column, classes=tuple(classes))
