"""The reader for all delimited text: finds the delimiter and the header, and checks quotes and row widths."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...core import ProvenanceError, format_items
from .text import find_column, normalize_column_name, read_text

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 20
_SAMPLE_LINE_COUNT = 200
_FILE_EXTENSION = re.compile(r"^[^\":]+(\.[A-Za-z][A-Za-z0-9]{1,3})$")

Row = tuple[int, list[str]]  # the number of its first line, and its stripped cells


class Header(NamedTuple):
    """A candidate for a table's header."""

    score: tuple[float, ...]  # the first candidate with the highest score is chosen
    columns: list[str]
    body_start: int  # the index of the first data row among the non-empty rows


def iter_lenient_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the stripped cells of each non-empty row, up to the first syntax error."""
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            if any(cells := [cell.strip() for cell in row]):
                yield cells


def _resembles_row(line: str, first_line: str, delimiter: str, column_count: int) -> bool:
    """Return whether `line`, which lies inside a quoted cell that starts in `first_line`, is probably another row.

    It must have a file name with the same extension wherever `first_line` has one, or else a cell for each column.
    """
    expected, actual = ([_FILE_EXTENSION.findall(c.strip()) for c in t.split(delimiter)] for t in (first_line, line))
    matches = [first == other for first, other in zip(expected, actual, strict=False) if first]
    return any(matches) if matches else len(actual) == column_count


def iter_rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield each non-empty row of `text`, the content of `path`. An unclosed quote raises `ProvenanceError`."""
    lines = list(io.StringIO(text + "\n"))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start, is_first_row = 0, True
    try:
        for row in reader:
            first_line, *later_lines = record = lines[start : reader.line_num]
            if '"' in first_line and any("\n" in cell or delimiter in cell for cell in row):
                unpadded = re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', "".join(record))
                list(csv.reader(io.StringIO(unpadded), reader.dialect, strict=True))  # raises for a misplaced quote
                if not is_first_row and any(_resembles_row(t, first_line, delimiter, len(row)) for t in later_lines):
                    raise ProvenanceError(
                        f"{path}, line {start + 1}: a quote is only closed in line {reader.line_num}, after text that "
                        f"looks like other rows; close it in line {start + 1}, or remove the line breaks from the cell"
                    )
            if any(cells := [cell.strip() for cell in row]):
                is_first_row = False
                yield start + 1, cells
            start = reader.line_num
    except csv.Error:
        raise ProvenanceError(
            f"{path}, line {start + 1}: a quote is not closed at the end of its cell, or the cell is longer than "
            f'{csv.field_size_limit():,} characters; add the closing quote, and write a quote inside a cell as ""'
        ) from None


def parse_table(
    path: Path, text: str, find_headers: Callable[[list[list[str]], str], Iterable[Header]]
) -> tuple[list[str], list[Row]]:
    """Parse delimited text, without its title rows and any repetitions of its header.

    Args:
        path: The file, for error messages.
        text: Its content.
        find_headers: Called for each delimiter with the first rows and that delimiter; returns the candidates.

    Returns:
        The column names, and the rows with one cell for each column. Both are empty if there is no candidate.

    Raises:
        ProvenanceError: For a repeated column name, an unclosed quote, or a row with more cells than columns.
    """
    sample = [line[0] for line in islice(re.finditer(r".+\n?", text), _SAMPLE_LINE_COUNT)]
    candidates = [(header, d) for d in DELIMITERS for header in find_headers(list(iter_lenient_rows(sample, d)), d)]
    if not candidates:
        return [], []
    header, delimiter = max(candidates, key=lambda candidate: candidate[0].score)
    keys, rows = list(map(normalize_column_name, header.columns)), []
    if repeated := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise ProvenanceError(f"{path} has more than one column {format_items(repeated)}")
    for line, cells in islice(iter_rows(path, text, delimiter), header.body_start, None):
        if any(cells[len(keys) :]):
            raise ProvenanceError(f"{path}, line {line}: more cells than columns; quote text that has {delimiter!r}")
        cells = [*cells, *[""] * len(keys)][: len(keys)]
        names = (normalize_column_name(cell.removeprefix("\ufeff")) for cell in cells)
        if any(name != key for name, key in zip(names, keys, strict=True)):  # else a repeated header
            rows.append((line, cells))
    return header.columns, rows


def read_rows(path: Path, column: str) -> list[tuple[int, dict[str, object]]]:
    """Read a CSV or JSON Lines file that has `column`: each row's line number, and its cells by normalised name."""
    text, records = read_text(path), list[tuple[int, dict[str, object]]]()

    def find_headers(rows: list[list[str]], _: str) -> Iterator[Header]:
        for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
            if normalize_column_name(column) in (keys := list(map(normalize_column_name, cells))):
                yield Header((sum(map(bool, cells)), -index), keys, index + 1)

    if path.suffix.lower() != ".jsonl":
        keys, rows = parse_table(path, text, find_headers)
        if not keys:
            first_line = text.strip().partition("\n")[0]
            raise ProvenanceError(f"{path} has no column {column!r}; it starts with {first_line!r}")
        return [(line, dict(zip(keys, cells, strict=True))) for line, cells in rows]
    for line, content in enumerate(text.split("\n"), start=1):
        try:
            if content.strip():
                records.append((line, {normalize_column_name(k): value for k, value in json.loads(content).items()}))
        except ValueError, AttributeError:
            raise ProvenanceError(f"{path}, line {line}: expected one JSON object") from None
    find_column({name for _, record in records for name in record}, [column], path)
    return records
