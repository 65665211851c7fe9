"""Parses linear relations between named columns, such as `0.1 <= sugar + 2 butter <= flour`."""

import ast
import math
import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from ...core import ProvenanceError, format_items
from ...media.tables.numeric import Table

type LinearForm = dict[str | None, float]  # the weight of each column, and the constant under `None`

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SYMBOLS = {"=": "==", "≤": "<=", "≥": ">=", "\N{MINUS SIGN}": "-"}


class Inequality(NamedTuple):
    """`low <= sum(weights[column] * column) <= high`, and its `name` in error messages."""

    weights: dict[str, float]
    low: float
    high: float
    name: str


def _translate_to_python(text: str, table: Table) -> tuple[str, list[str]]:
    """Return `text` with the variable `c<i>` in place of a column name, and the column of each `i`."""
    names = sorted((name for name in table.columns if not re.fullmatch(_NUMBER, name)), key=len, reverse=True)
    known = "|".join(map(re.escape, names)) or "(?!)"
    pattern = rf"`(?P<quoted>[^`]+)`|(?P<known>{known})(?!\w)|(?P<number>{_NUMBER})|(?P<word>\w+)|[<>=]=|\S"
    tokens, columns = list[str](), list[str]()
    for match in re.finditer(pattern, text, re.IGNORECASE):
        if name := match["quoted"] or match["known"] or match["word"]:
            tokens += ["*"] * bool(tokens and re.fullmatch(_NUMBER, tokens[-1])) + [f"c{len(columns)}"]
            columns.append(table.find_column(name))
        else:
            tokens.append(_SYMBOLS.get(match[0], match[0]))
    return " ".join(tokens), columns


def _add_forms(left: LinearForm, right: LinearForm, factor: float) -> LinearForm:
    """Return `left + factor * right`."""
    total = defaultdict(float, left)
    for key, weight in right.items():
        total[key] += factor * weight
    return total


def _evaluate_form(node: ast.expr, columns: list[str]) -> LinearForm:
    """Raises `ValueError` unless `node` is linear."""
    match node:
        case ast.Name(name):
            return {columns[int(name[1:])]: 1.0}
        case ast.Constant(int() | float() as value) if math.isfinite(value):
            return {None: float(value)}
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _add_forms({}, _evaluate_form(operand, columns), -1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left_node, operator, right_node):
            left, right = _evaluate_form(left_node, columns), _evaluate_form(right_node, columns)
            if isinstance(operator, ast.Add | ast.Sub):
                return _add_forms(left, right, -1 if isinstance(operator, ast.Sub) else 1)
            if isinstance(operator, ast.Mult) and left.keys() == {None}:
                return _add_forms({}, right, left[None])
            if isinstance(operator, ast.Mult | ast.Div) and right.keys() == {None}:
                return _add_forms({}, left, right[None] if isinstance(operator, ast.Mult) else 1 / right[None])
    raise ValueError


def parse_relation(text: str, table: Table) -> list[Inequality]:
    """Return one inequality for each comparison in `text`. `<` is `<=`, since the set includes its boundary.

    Raises:
        ProvenanceError: `text` is not a linear relation of the columns of `table`.
    """
    source, columns = _translate_to_python(text, table)
    try:
        if not isinstance(node := ast.parse(source, mode="eval").body, ast.Compare):
            raise ValueError
        forms = [_evaluate_form(side, columns) for side in (node.left, *node.comparators)]
        if not all(isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.Eq) for operator in node.ops):
            raise ValueError
    except SyntaxError, ValueError, ArithmeticError, RecursionError:
        raise ProvenanceError(f"{text!r} is not a linear relation of columns, such as 'a + 2*b <= 1'") from None
    inequalities = []
    for operator, (left, right) in zip(node.ops, pairwise(forms), strict=True):
        difference = _add_forms(left, right, -1)
        if not (weights := {name: weight for name, weight in difference.items() if name is not None and weight}):
            raise ProvenanceError(f"{text!r} constrains none of the columns {format_items(list(table.columns))}")
        bound = -difference.get(None, 0) + 0.0
        low = -math.inf if isinstance(operator, ast.Lt | ast.LtE) else bound
        high = math.inf if isinstance(operator, ast.Gt | ast.GtE) else bound
        inequalities.append(Inequality(weights, low, high, text))
    return inequalities
