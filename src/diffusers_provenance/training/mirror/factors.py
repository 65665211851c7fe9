"""Parses the factors of `--constraint`: named sets, files of inequalities, and linear relations."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...core import ProvenanceError, format_items
from ...media.tables.numeric import Table, read_table
from ...media.tables.text import normalize_column_name
from ...mirror import Ball, Constraint, Simplex
from ...mirror.slices import SliceMap
from .expressions import Inequality, parse_relation

_FORMS = (
    "simplex[:TOTAL], cube[:LOW,HIGH], positive, unbounded, ball[:RADIUS] or polytope:FILE, each optionally followed "
    "by @COLUMN,COLUMN; or a linear relation, such as 'a + 2*b <= 1'"
)
_SET_PATTERN = re.compile(r"(simplex|cube|positive|unbounded|ball|polytope)\s*(?::([^@]*))?(?:@(.+))?", re.IGNORECASE)
_RELATION_PATTERN = re.compile("[<>=≤≥]")
_ARGUMENT_COUNTS = {"simplex": 1, "ball": 1, "cube": 2}
_DEFAULT_BOUNDS = {"cube": (0.0, 1.0), "positive": (0.0, math.inf), "unbounded": (-math.inf, math.inf)}


class Factor(NamedTuple):
    """A condition on `columns`.

    Attributes:
        columns: The table's names of the columns.
        inequalities: The condition, unless it is not linear.
        constraint: The set with a mirror map of its own, for use if no other factor restricts its columns.
    """

    columns: list[str]
    inequalities: list[Inequality] | None
    constraint: Constraint | None = None


def select_remaining_columns(table: Table, excluded_names: Collection[str]) -> list[str]:
    """Return the numeric columns of `table` that are not among `excluded_names`, in any spelling."""
    keys = set(map(normalize_column_name, excluded_names))
    names = [name for name in table.columns if normalize_column_name(name) not in keys]
    return [name for name in names if name not in table.categorical_columns and table.is_numeric(name)]


def _fit_simplex(text: str, table: Table, columns: list[str], total: float | None = None) -> Factor:
    """The complete rows decide whether the parts sum to the total, or to at most the total."""
    values = torch.from_numpy(table.parse_numbers(columns))
    if not len(values := values[~values.isnan().any(dim=1)]):
        advice = f"write the sum as a relation, as in 'positive; {' + '.join(columns[:3])} = 1'"
        raise ProvenanceError(f"no row of {table.source} has every column of {text!r}: {advice}")
    total = total or (100.0 if values.sum(dim=1).median() > 2 else 1.0)
    violations = SliceMap(Simplex(total, complete=True), len(columns)).find_violations(values)
    is_complete = bool(violations.double().mean() <= 0.5)
    if is_complete and len(columns) < 2:
        raise ProvenanceError("proportions need two columns or more")
    inequalities = [Inequality({name: 1.0}, 0.0, math.inf, f"{name} >= 0") for name in columns]
    inequalities.append(Inequality(dict.fromkeys(columns, 1.0), total if is_complete else -math.inf, total, text))
    return Factor(columns, inequalities, Simplex(total, is_complete))


def _read_inequalities(path: Path, columns: list[str]) -> Factor:
    """Read a table with one row for each inequality: its weight for each column, `low` and `high`. Empty is none."""
    table = read_table(path, [*columns, "low", "high"])
    weights = np.nan_to_num(table.parse_numbers([table.find_column(name) for name in columns]))
    lows, highs = table.parse_numbers([table.find_column("low"), table.find_column("high")], allow_infinite=True).T
    inequalities = []
    for row, low, high, label in zip(weights.tolist(), lows.tolist(), highs.tolist(), table.row_labels, strict=True):
        if not (nonzero := {name: weight for name, weight in zip(columns, row, strict=True) if weight}):
            raise ProvenanceError(f"{path}, row {label}: every weight of {format_items(columns)} is zero")
        bounds = -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high
        inequalities.append(Inequality(nonzero, *bounds, f"{path.name}, row {label}"))
    return Factor(columns, inequalities)


def _parse_set(text: str, match: re.Match[str] | None, table: Table, remaining_columns: list[str]) -> Factor:
    syntax_error = ProvenanceError(f"a constraint is {_FORMS}; got {text!r}")
    if not match:
        raise syntax_error
    name, argument = match[1].lower(), (match[2] or "").strip()
    columns = [table.find_column(column.strip()) for column in match[3].split(",")] if match[3] else remaining_columns
    if not columns:
        raise ProvenanceError(f"no column of {table.source} is left for {text!r}")
    if len(set(columns)) < len(columns):
        raise ProvenanceError(f"{text!r} names a column twice")
    if name == "polytope" and argument:
        return _read_inequalities(Path(argument), columns)
    try:
        numbers = [float(number) for number in argument.split(",")] if argument else []
    except ValueError:
        raise syntax_error from None
    if len(numbers) not in (0, _ARGUMENT_COUNTS.get(name)) or name == "polytope" or any(map(math.isnan, numbers)):
        raise syntax_error
    if name == "simplex":
        return _fit_simplex(text, table, columns, *numbers)
    if name == "ball":
        return Factor(columns, None, Ball(*numbers))
    low, high = numbers or _DEFAULT_BOUNDS[name]
    return Factor(columns, [Inequality({column: 1.0}, low, high, text) for column in columns])


def parse_factors(text: str, table: Table, condition_columns: Collection[str]) -> list[Factor]:
    """Parse factors that are separated by semicolons. A set without `@` takes the columns that no `@` names.

    Raises:
        ProvenanceError: `text` is malformed, or names an unknown column.
    """
    texts = [factor.strip() for factor in text.split(";") if factor.strip()] or [text]
    matches = [_SET_PATTERN.fullmatch(factor) for factor in texts]
    named = [name for match in matches if match and match[3] for name in match[3].split(",")]
    remaining_columns, factors = select_remaining_columns(table, [*named, *condition_columns]), []
    for factor, match in zip(texts, matches, strict=True):
        if not match and _RELATION_PATTERN.search(factor):
            inequalities = parse_relation(factor, table)
            factors.append(Factor(list({name: None for item in inequalities for name in item.weights}), inequalities))
        else:
            factors.append(_parse_set(factor, match, table, remaining_columns))
    return factors
