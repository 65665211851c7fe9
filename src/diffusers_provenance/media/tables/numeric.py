"""Reads a table of numbers from CSV, parquet, .npy or a DataFrame."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd
lazy from pyarrow import parquet

from ...core import ProvenanceError, format_items, require_extra
from .delimited import MAX_TITLE_ROWS, Header, parse_table
from .text import check_file_size, find_column, normalize_column_name, read_text

logger = logging.getLogger(__name__)

type Column = Sequence[Any] | NDArray[Any]

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING_MARKERS = {"", "na", "n/a", "#n/a", "nan", "null"}


def is_missing_number(cell: Any) -> bool:
    """Return whether `cell` is empty, NaN, or a text such as `NA` that programs write for a missing number."""
    if isinstance(cell, str):
        return cell.strip().casefold() in _MISSING_MARKERS
    return cell is None or (isinstance(cell, float | np.floating) and math.isnan(cell))


def _parse_number(cell: Any) -> float:
    """Return the value of `cell`, or NaN if it is not a number."""
    if isinstance(cell, str):
        cell = cell.removesuffix("%").strip().replace("\N{MINUS SIGN}", "-")
        cell = cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
    try:
        return float(cell)
    except TypeError, ValueError:
        return math.nan


def _parse_column(cells: Column) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the values of `cells`, and the mask of those that are neither missing nor a finite number."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        return cells.astype(np.float64), np.isinf(cells)
    values = np.array(list(map(_parse_number, cells)), np.float64)
    is_invalid = ~np.isfinite(values)
    is_invalid[is_invalid] = [not is_missing_number(cells[index]) for index in np.flatnonzero(is_invalid).tolist()]
    return values, is_invalid


@dataclass(frozen=True)
class Table:
    """The unparsed cells of a file or a DataFrame, by column."""

    source: Path | str
    columns: dict[str, Column]
    row_labels: NDArray[Any]  # the numbers that a spreadsheet displays, or a DataFrame's index
    categorical_columns: Collection[str] = ()  # by their type, whatever their cells

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, source: Path | str) -> Self:
        """Return the cells of `frame`, under column names that are strings. `source` names it in errors."""
        if not isinstance(frame, pd.DataFrame):
            raise ProvenanceError(f"{source} must be a DataFrame, got a {type(frame).__name__}")
        if repeated := [name for name, count in Counter(map(str, frame.columns)).items() if count > 1]:
            raise ProvenanceError(f"{source} has more than one column {format_items(repeated)}")
        columns, categorical_columns = {}, set()
        for label, series in frame.items():
            is_numpy_number = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
            cells = series if is_numpy_number else series.astype(object).where(series.notna().to_numpy(), None)
            columns[str(label)] = cells.to_numpy()
            if isinstance(series.dtype, pd.CategoricalDtype) or pd.api.types.infer_dtype(series) == "boolean":
                categorical_columns.add(str(label))
        return cls(source, columns, frame.index.to_numpy(), categorical_columns)

    def find_column(self, name: str, option: str = "") -> str:
        """Return the table's spelling of `name`, or raise a `ProvenanceError` that suggests `option`."""
        return name if name in self.columns else find_column(self.columns, [name], self.source, option)

    def is_numeric(self, name: str) -> bool:
        """Return whether any cell of the column is a number."""
        return any(not math.isnan(_parse_number(cell)) for cell in self.columns[name])

    def find_non_numbers(self, name: str) -> NDArray[np.bool_]:
        """Return the mask of the column's cells that are neither missing nor a finite number."""
        return _parse_column(self.columns[name])[1]

    def format_rows(self, mask: NDArray[np.bool_]) -> str:
        """Return the labels of the rows in `mask`, for an error message."""
        labels = self.row_labels[mask]
        more = f" and {len(labels) - 20:,} more" if len(labels) > 20 else ""
        return f"row{'s' * (len(labels) > 1)} {', '.join(map(str, labels[:20]))}{more}"

    def parse_numbers(self, names: Sequence[str], *, allow_infinite: bool = False) -> NDArray[np.float64]:
        """Return the columns as `(rows, len(names))`, in which a missing cell is NaN.

        Raises:
            ProvenanceError: If a cell is not a number or is ambiguous, or is infinite without `allow_infinite`.
        """
        values = np.empty((len(self.row_labels), len(names)))
        for index, name in enumerate(names):
            values[:, index], is_invalid = _parse_column(cells := self.columns[name])
            if (is_invalid := is_invalid & ~(allow_infinite & np.isinf(values[:, index]))).any():
                cell, rows = str(cells[int(is_invalid.argmax())]), self.format_rows(is_invalid)
                raise ProvenanceError(f"{self.source}, {rows}: {name!r} is {cell!r}, not a number")
            commas = [cell for cell in cells if isinstance(cell, str) and "," in cell]
            if commas and all(map(_THOUSANDS.fullmatch, commas)):
                raise ProvenanceError(f"{self.source}: in {name!r}, {commas[0]} may have a decimal comma or thousands")
        return values


def _find_named_headers(column_names: Collection[str], rows: list[list[str]], _: str) -> Iterator[Header]:
    """Yield the rows that contain some of `column_names`, scored by how many."""
    keys = set(map(normalize_column_name, column_names))
    for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
        if count := len(keys.intersection(map(normalize_column_name, cells))):
            yield Header((count, -index), cells, index + 1)


def _find_headers(rows: list[list[str]], delimiter: str) -> Iterator[Header]:
    """Yield the widest row above the first row of numbers: a title has fewer cells, and units follow the names."""
    widths = [sum(map(bool, cells)) for cells in rows]
    counts = [sum(not math.isnan(_parse_number(cell)) for cell in cells) for cells in rows]
    start = next((index for index, count in enumerate(counts) if count and 2 * widths[index] > mode(widths)), None)
    if start is not None:
        if not start and len(rows[0]) - counts[0] > len(rows[-1]) - counts[-1]:
            start = 1  # a header with a number as a name
        names = rows[widths.index(max(widths[:start]))] if start else [f"x{i + 1}" for i in range(len(rows[0]))]
        # A decimal comma splits into numbers too, but leaves cells that contain the real delimiter.
        yield Header((sum(counts) / sum(widths), delimiter != ","), names, start)


def _read_binary_columns(path: Path) -> dict[str, Column]:
    if path.suffix.lower() == ".parquet":
        return {name: c for name, c in parquet.read_table(path).to_pydict().items() if not name.startswith("__index_")}
    if (array := np.load(path, allow_pickle=False)).ndim > 2:
        raise ValueError(f"it must have a row for each point, but its shape is {array.shape}")
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    return {f"x{index + 1}": column for index, column in enumerate(np.atleast_2d(array.T))}


def read_table(path: Path, column_names: Collection[str] = ()) -> Table:
    """Read a parquet file, a .npy file or delimited text. Without a header, the columns are `x1`, `x2`, and so on.

    With `column_names`, the header of delimited text is the row that has most of them, and no cell need be a number.

    Raises:
        ProvenanceError: If the file is missing, malformed or has no rows, or if parquet lacks the `train` extra.
    """
    if not path.is_file():
        raise ProvenanceError(f"{path} does not exist")
    if (suffix := path.suffix.lower()) not in (".parquet", ".npy"):
        find_headers = partial(_find_named_headers, column_names) if column_names else _find_headers
        names, rows = parse_table(path, read_text(path), find_headers)
        if not names:
            expected = f"none of the columns {format_items(list(column_names))}" if column_names else "no numbers"
            raise ProvenanceError(f"{path} contains {expected}")
        if rows and SUMMARY_LABEL.fullmatch(next(filter(None, rows[-1][1]))):
            logger.warning(f"{path}: row {rows.pop()[0]} is excluded, as a summary of the others")
        if not rows:
            raise ProvenanceError(f"{path} has no rows")
        named = ((index, name) for index, name in enumerate(names) if name)  # pandas and R leave their index unnamed
        return Table(path, {name: [row[i] for _, row in rows] for i, name in named}, np.array([n for n, _ in rows]))
    check_file_size(path)
    if suffix == ".parquet":
        require_extra("train", "pyarrow")
    try:
        columns = _read_binary_columns(path)
    except (OSError, ValueError, EOFError) as error:
        raise ProvenanceError(f"cannot read {path}: {error}") from None
    if not (row_count := len(next(iter(columns.values()), ()))):
        raise ProvenanceError(f"{path} has no rows")
    return Table(path, columns, np.arange(row_count) + 1)
