"""Builds the constraint of a table: the intersection of its factors, as a product of independent sets."""

import math
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet

from ...core import ProvenanceError, format_items
from ...media.tables.numeric import Table
from ...mirror import Constraint, Cube, Polytope, Product, from_settings
from .expressions import Inequality
from .factors import Factor, parse_factors, select_remaining_columns


class TableConstraint(NamedTuple):
    """A `constraint`, the names of the table `columns` that it covers, and its `description` for a model card."""

    constraint: Constraint
    columns: list[str]
    description: list[str]


def _measure_units(table: Table, columns: list[str]) -> list[float]:
    """Return a typical size of each column: the range of most of its values, or else their magnitude."""
    units = []
    for name, values in zip(columns, table.parse_numbers(columns).T, strict=True):
        if np.isnan(values).all():
            raise ProvenanceError(f"{table.source}: the column {name!r} has no values")
        minimum, low, high, maximum = np.nanquantile(values, [0, 0.05, 0.95, 1], method="nearest")
        units.append(float(f"{high - low or maximum - minimum or abs(maximum) or 1:.3g}"))
    return units


def _format_inequality(inequality: Inequality) -> str:
    weights, low, high, _ = inequality
    terms = [name if abs(weight) == 1 else f"{abs(weight):.10g} {name}" for name, weight in weights.items()]
    signs = [" + " if weight > 0 else " - " for weight in weights.values()]
    text = "".join(sign + term for sign, term in zip(signs, terms, strict=True)).removeprefix(" + ").strip()
    if low == high:
        return f"{text} = {low:.10g}"
    return f"{low:.10g} <= " * math.isfinite(low) + text + f" <= {high:.10g}" * math.isfinite(high)


def _intersect_bounds(column: str, inequalities: list[Inequality]) -> tuple[float, float]:
    """Return the bounds of a column that no inequality relates to another."""
    low, high = -math.inf, math.inf
    for weights, *bounds, _ in inequalities:
        first, second = (bound / weights[column] + 0.0 for bound in bounds[:: 1 if weights[column] > 0 else -1])
        low, high = max(low, first), min(high, second)
    if not low < high:
        names = format_items(list({item.name: None for item in inequalities}))
        state = "degenerate: only one value" if low == high else "empty: no value"
        raise ProvenanceError(f"the constraint is {state} of {column!r} satisfies {names}")
    return low, high


def _build_cube(table: Table, bounds: dict[str, tuple[float, float]]) -> Cube:
    lows, highs = (values[0] if len(set(values)) == 1 else values for values in zip(*bounds.values(), strict=True))
    return Cube(lows, highs, _measure_units(table, list(bounds)))


def _build_polytope(table: Table, columns: list[str], inequalities: list[Inequality]) -> Polytope:
    directions = [[item.weights.get(name, 0.0) for item in inequalities] for name in columns]
    _, lows, highs, names = zip(*inequalities, strict=True)
    return Polytope(directions, lows, highs, mirror_map="entropic", units=_measure_units(table, columns), names=names)


def _group_columns(factors: list[Factor]) -> list[list[str]]:
    """Return the groups of columns that the factors relate to each other, in the order of their first mention."""
    groups = DisjointSet(name for factor in factors for name in factor.columns)
    for factor in factors:
        for first, *others in [factor.columns] if factor.constraint else [x.weights for x in factor.inequalities or ()]:
            for name in others:
                groups.merge(first, name)
    members: dict[str, list[str]] = {}
    for name in groups:
        members.setdefault(groups[name], []).append(name)
    return list(members.values())


def _iter_sets(table: Table, factors: list[Factor]) -> Iterator[tuple[list[str], Constraint | tuple[float, float]]]:
    """Yield each group of columns with its set, which for a single column may be its bounds."""
    inequalities = [item for factor in factors for item in factor.inequalities or ()]
    inequalities = [item for item in inequalities if (item.low, item.high) != (-math.inf, math.inf)]
    for columns in _group_columns(factors):
        own_inequalities = [item for item in inequalities if next(iter(item.weights)) in columns]
        sets = [factor for factor in factors if factor.constraint and factor.columns[0] in columns]
        if len(sets) == 1 and sets[0].constraint and len(own_inequalities) == len(sets[0].inequalities or ()):
            yield sets[0].columns, sets[0].constraint
        elif any(factor.inequalities is None for factor in sets):
            raise ProvenanceError(f"each column takes one constraint if that is a ball: {format_items(columns)}")
        elif len(columns) == 1:
            yield columns, _intersect_bounds(columns[0], own_inequalities)
        else:
            yield columns, _build_polytope(table, columns, own_inequalities)


def _attach_slab_map(factor: Factor) -> Factor:
    """Give a file of inequalities the closed-form map."""
    if factor.constraint or all(len(item.weights) == 1 for item in factor.inequalities or ()):
        return factor
    weights, lows, highs, _ = zip(*factor.inequalities or (), strict=True)
    directions = [[row.get(name, 0) for row in weights] for name in factor.columns]
    return factor._replace(constraint=Polytope(directions, lows, highs))


def parse_constraint(
    text: str, table: Table, condition_columns: Collection[str] = (), *, prefer_slabs: bool = False
) -> TableConstraint:
    """Parse `--constraint`. Linear factors that share a column become one polytope.

    Args:
        text: The factors, separated by semicolons.
        table: The training data.
        condition_columns: The columns that take no constraint.
        prefer_slabs: Give polytopes the closed-form map if it fits. That map cannot fill in cells.

    Raises:
        ProvenanceError: `text` is malformed, or describes an empty or degenerate set.
    """
    factors = parse_factors(text, table, condition_columns)
    factors = list(map(_attach_slab_map, factors)) if prefer_slabs else factors
    if shared := [name for name in condition_columns if any(name in factor.columns for factor in factors)]:
        advice = "a constrained column needs no declaration, since sample_table and --conditions take any column"
        raise ProvenanceError(f"{format_items(shared)} cannot be both constrained and a condition; {advice}")
    parts, sizes, columns = list[Constraint](), list[int](), list[str]()
    for is_cube, group in groupby(_iter_sets(table, factors), key=lambda item: isinstance(item[1], tuple)):
        sets: list[tuple[list[str], Any]] = list(group)
        if is_cube:
            bounds = {name: interval for (name,), interval in sets}
            sets = [(list(bounds), _build_cube(table, bounds))]
        for names, part in sets:
            parts, sizes, columns = [*parts, part], [*sizes, len(names)], [*columns, *names]
    description = [line for factor in factors for line in _describe_factor(factor)]
    return TableConstraint(parts[0] if len(parts) == 1 else Product(parts, sizes), columns, description)


def _describe_factor(factor: Factor) -> list[str]:
    if factor.inequalities is None:
        return [f"{', '.join(factor.columns)} in {factor.constraint!r}"]
    return [_format_inequality(x) for x in factor.inequalities if math.isfinite(x.low) or math.isfinite(x.high)]


def apply_constraint(constraint: Constraint, table: Table, condition_columns: Collection[str]) -> TableConstraint:
    """Apply a `Constraint` object to the numeric columns that are not conditions, in their order."""
    columns = select_remaining_columns(table, condition_columns)
    try:
        constraint.contains(torch.zeros(1, len(columns)))
    except ProvenanceError as error:
        raise ProvenanceError(f"the constraint does not fit the columns {format_items(columns)}: {error}") from None
    return TableConstraint(from_settings(_select_entropic_maps(constraint.settings())), columns, [])


def _select_entropic_maps(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the same set, with maps that can fill in cells."""
    if settings["kind"] == "product":
        return settings | {"parts": list(map(_select_entropic_maps, settings["parts"]))}
    return settings | {"mirror_map": "entropic", "scale": 1.0} if settings["kind"] == "polytope" else settings
