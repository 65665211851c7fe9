"""`mirror.json`: the convex set of a mirror model, and the columns of its table."""

from typing import Any, Literal

from ...core import Record
from ...media.tables.categorical import ClassValue


class CategoricalCondition(Record):
    """A categorical column that the model is conditioned on, and its classes as the training table had them."""

    name: str
    classes: tuple[ClassValue, ...]


class NumericCondition(Record):
    """A numeric column that the model is conditioned on. A value that is generated for it resembles the data's.

    Attributes:
        name: The column's name.
        minimum: The smallest value in training.
        maximum: The largest value in training.
        is_integer: Whether all values in training were integers.
        levels: The distinct values in training, if there were few.
    """

    name: str
    minimum: float
    maximum: float
    is_integer: bool = False
    levels: tuple[float, ...] = ()


class MirrorSpaceConfig(Record):
    """The content of `mirror.json`. Version 1 has the fields up to `boundary`, which is a single number there.

    Attributes:
        constraint: The settings of the convex set. `None` for MDM-dual, whose secret set comes from a registry.
        columns: The names of the constrained columns of a table.
        labels: The class names that a prompt selects.
        label_column: The name of the table's column of `labels`.
        boundary: Samples within this distance of a bound are moved onto it, because the data had values on it.
            It is one number, or one for each block of the constraint.
        categorical_conditions: The categorical columns. That of `labels` is the first.
        numeric_conditions: The numeric columns that are not constrained.
        quantiles: For each of `columns` and `numeric_conditions`, the quantiles that standardise a observed cell.
            It is empty if the model cannot be conditioned on cells.
        column_order: All column names, in the order of the training table.
        description: The constraint in words, for the model card.
    """

    format_version: Literal[1, 2] = 2
    constraint: dict[str, Any] | None = None
    columns: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    label_column: str | None = None
    boundary: float | tuple[float, ...] = 0.0
    categorical_conditions: tuple[CategoricalCondition, ...] = ()
    numeric_conditions: tuple[NumericCondition, ...] = ()
    quantiles: tuple[tuple[float, ...], ...] = ()
    column_order: tuple[str, ...] = ()
    description: tuple[str, ...] = ()
