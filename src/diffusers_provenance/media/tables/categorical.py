"""Categorical columns: reads their classes, distinguishes class codes from measurements, and logs class sizes."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ...core import ProvenanceError, format_items
from .numeric import Table, is_missing_number
from .text import normalize_column_name

logger = logging.getLogger(__name__)

type ClassValue = bool | int | float | str

UNKNOWN_CLASS = -1
_MAX_LOGGED_CLASSES = 50
_MAX_LEVEL_COUNT = 20
_MIN_ROWS_PER_FRACTIONAL_LEVEL = 5
_MIN_CODE_COVERAGE = 0.9
_IDENTIFIER_COLUMN = re.compile(r"(.*_)?(id|code|class|label|concept|artist)")


def log_counts(counts: Mapping[str, int]) -> None:
    """Log one line for each of the first classes, and the range of the remaining counts."""
    for name, count in list(counts.items())[:_MAX_LOGGED_CLASSES]:
        logger.info(f"  {name}  {count:,}")
    if remaining := list(counts.values())[_MAX_LOGGED_CLASSES:]:
        logger.info(f"  ({len(remaining):,} more)  {min(remaining):,} to {max(remaining):,} each")


def check_categorical(cells: Iterable[object], column: str, source: object, option: str) -> None:
    """Raise `ProvenanceError` if `cells` are measurements, of which each distinct value would become a class.

    Empty cells are ignored. The message names the `column`, its `source`, and the `option` that selected it.
    """
    texts = [str(cell).strip() for cell in cells if cell is not None]
    try:
        values = [float(text.removesuffix("%").replace(",", ".")) for text in texts if text not in ("", "NA", "N/A")]
    except ValueError:
        return
    if not (levels := set(filter(math.isfinite, values))):
        return
    advice = "choose a categorical column, or bin the values into named classes"
    if all(map(float.is_integer, levels)):
        are_codes = min(levels) in (0, 1) and len(levels) >= _MIN_CODE_COVERAGE * max(levels)
        is_identifier = _IDENTIFIER_COLUMN.fullmatch(normalize_column_name(column))
        if len(levels) <= _MAX_LEVEL_COUNT or (are_codes and len(values) >= 2 * len(levels)) or is_identifier:
            return
        advice += f"; if the values are identifiers, rename the column to {column + '_id'!r}"
    elif len(levels) <= min(_MAX_LEVEL_COUNT, len(values) / _MIN_ROWS_PER_FRACTIONAL_LEVEL):
        return
    cause = f"{source}: {option} {column!r} is a continuous numeric column"
    details = f"{len(levels):,} distinct values from {min(levels):g} to {max(levels):g} in {len(values):,} rows"
    raise ProvenanceError(f"{cause}, with {details}, and each would become a class: {advice}")


def parse_class(cell: object) -> ClassValue | None:
    """Return `cell` as a JSON value, or `None` if it is empty. An integer column with NaN has floats such as 1.0."""
    if isinstance(cell := cell.item() if isinstance(cell, np.generic) else cell, float) and not math.isinf(cell):
        return None if math.isnan(cell) else int(cell) if cell.is_integer() else cell
    return cell if isinstance(cell, int | None) else unicodedata.normalize("NFC", str(cell)).strip() or None


def find_class_indices(table: Table, column: str, classes: Sequence[ClassValue]) -> NDArray[np.int64]:
    """Return the index in `classes` of each cell of `column`, or `UNKNOWN_CLASS` for a missing cell.

    A cell matches by its text, so that a CSV file's `1` is the class 1. Its case matters only if it has to.

    Raises:
        ProvenanceError: If a cell is none of `classes`.
    """
    keys = [str(value).casefold() for value in classes]
    indices = {key: index for index, key in enumerate(keys)} if len(set(keys)) == len(keys) else {}
    indices |= {str(value): index for index, value in enumerate(classes)}

    def find_index(value: ClassValue | None) -> int | None:
        if value is None:
            return UNKNOWN_CLASS
        matches = (indices.get(text) for text in (str(value), str(value).casefold(), str(value).removesuffix(".0")))
        return next(
            (index for index in matches if index is not None), UNKNOWN_CLASS if is_missing_number(value) else None
        )

    values = list(map(parse_class, table.columns[column]))
    found = {value: find_index(value) for value in dict.fromkeys(values)}
    if unknown := [value for value, index in found.items() if index is None]:
        rows = table.format_rows(np.array([found[value] is None for value in values]))
        finding = f"{column!r} has the unknown class {format_items(unknown, 3)}"
        raise ProvenanceError(f"{table.source}, {rows}: {finding}; the model's are {format_items(classes)}")
    return np.array([found[value] for value in values], np.int64)
