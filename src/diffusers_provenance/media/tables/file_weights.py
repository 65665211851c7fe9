"""Reads a table that gives each file a weight, such as its revenue."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from ...core import ProvenanceError
from .amounts import parse_amounts
from .delimited import MAX_TITLE_ROWS, Header, parse_table
from .numeric import SUMMARY_LABEL
from .text import find_column, normalize_column_name, read_text

logger = logging.getLogger(__name__)

_FILE_COLUMNS = ("file", "file_name", "filename", "path", "file_path", "filepath", "output", "image", "audio", "video")
_WEIGHT_WORDS = {"weight", "revenue", "amount", "earnings", "income", "royalty", "royalties", "sales", "price"}


def _select_weight_column(path: Path, columns: list[str], requested: str | None) -> str:
    """Select `requested`, or else the only column, or else the only one whose name contains a word for a weight."""
    if requested:
        return find_column(columns, [requested], path)
    matches = [name for name in columns if _WEIGHT_WORDS & set(re.split(r"[\W_]+", name.casefold()))]
    return find_column(columns, columns if len(columns) == 1 else matches or ["weight"], path, "--weight-column")


def read_file_weights(
    path: Path, file_column: str | None = None, weight_column: str | None = None
) -> dict[str, Decimal]:
    """Read delimited text with a header, and return the sum of the weights of each file, as the table spells it.

    Raises:
        ProvenanceError: If a column is missing or ambiguous, or a row lacks its file or has no valid number.
    """
    text, file_columns = read_text(path), [file_column] if file_column else _FILE_COLUMNS
    file_keys = set(map(normalize_column_name, file_columns))

    def find_headers(rows: list[list[str]], _: str) -> Iterator[Header]:
        for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
            if file_keys & set(map(normalize_column_name, cells)):
                yield Header((sum(map(bool, cells)), -index), cells, index + 1)

    columns, rows = parse_table(path, text, find_headers)
    if not columns:
        cause = (
            f"{path} has no column {file_column or 'file'!r}; it starts with {text.strip().partition('\n')[0]!r:.200}"
        )
        raise ProvenanceError(f"{cause}. Add a header such as file,weight, or choose with --file-column")
    file_index = columns.index(file_column := find_column(columns, file_columns, path, "--file-column"))
    weight_column = _select_weight_column(
        path, [name for name in columns if name not in ("", file_column)], weight_column
    )
    names, cells, weight_index = [], {}, columns.index(weight_column)
    for line, row in rows:
        name = row[file_index]
        if any(map(SUMMARY_LABEL.fullmatch, [name] if name else row)):
            logger.warning(f"{path}: line {line} is excluded, as a summary of the others")
        elif not name:
            raise ProvenanceError(f"{path}, line {line}: {file_column!r} is empty")
        else:
            names.append(name)
            cells[line] = row[weight_index]
    if not names:
        raise ProvenanceError(f"{path} has no rows")
    weights = defaultdict[str, Decimal](Decimal)
    for name, amount in zip(names, parse_amounts(f"{path}, column {weight_column!r}", cells), strict=True):
        weights[name] += amount
    return dict(weights)
