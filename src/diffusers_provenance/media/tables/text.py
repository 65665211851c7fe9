"""Reads UTF-8 text files, matches column names, and writes CSV that spreadsheets can safely open."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...core import ProvenanceError, format_items

_MAX_BYTES = 1 << 30


def check_file_size(path: Path) -> None:
    """Raise `ProvenanceError` if a table is too large to be loaded into memory."""
    if path.stat().st_size > _MAX_BYTES:
        raise ProvenanceError(f"{path} is larger than the limit of {_MAX_BYTES >> 30} GB")


def read_text(path: Path) -> str:
    """Read a UTF-8 file with an optional byte-order mark, or raise `ProvenanceError`."""
    try:
        check_file_size(path)
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise ProvenanceError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        raise ProvenanceError(f"{path} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'")
    return text


def normalize_column_name(name: str) -> str:
    """Return the key under which `File Name`, `file-name` and `file_name` are equal."""
    return "_".join(name.casefold().replace("-", " ").split())


def find_column(columns: Iterable[str], choices: Sequence[str], source: object, option: str = "") -> str:
    """Return the only name in `columns` that matches one of `choices`.

    Raises:
        ProvenanceError: If none or several match. It names `source`, and the command-line `option` that selects one.
    """
    columns, keys = sorted(filter(None, columns)), set(map(normalize_column_name, choices))
    if len(matches := [column for column in columns if normalize_column_name(column) in keys]) == 1:
        return matches[0]
    expected, hint = " or ".join(map(repr, choices)), option and f". Choose with {option}"
    problem = f"several of the columns {format_items(matches)}" if matches else f"no column {expected}"
    raise ProvenanceError(f"{source} has {problem}; its columns are {format_items(columns)}{hint}")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Encode for spreadsheets: with a byte-order mark, and an apostrophe before text that would run as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue().encode("utf-8-sig", errors="backslashreplace")
