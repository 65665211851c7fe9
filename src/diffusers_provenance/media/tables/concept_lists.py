"""Reads a `--concepts-file`: one name a line, a table, JSON or JSON Lines."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ...core import ProvenanceError, format_items, normalize_name
from ...core.garbage_collection import pause_garbage_collection
from .delimited import DELIMITERS, MAX_TITLE_ROWS, Header, iter_lenient_rows, iter_rows, parse_table
from .text import read_text

logger = logging.getLogger(__name__)

ConceptFields = dict[str, str | None]
_Record = tuple[str, Iterable[tuple[str, object]]]  # a location for error messages, and pairs of a column and a value

# Headers are compared in lower case, without punctuation, spaces or a plural "s".
_SYNONYMS = {
    "name": "name concept conceptname artist artistname author creator contributor",
    "owner": "owner ownername rightsholder rightholder rightsowner copyrightholder copyrightowner licensor",
    "licence": "licence license licenceterm licenseterm licencetype licensetype",
    "url": "url link website homepage",
}
_FIELDS = {synonym: field for field, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
_FIELD_NAMES, _IGNORE_HINT = format_items(list(_SYNONYMS)), "or prefix its name with # to ignore it"
_IGNORED_COLUMNS = {"id", "index", "no", "number", "code", "note", "comment", "remark", "description", "unnamed0"}
# As the first line of a list, each of these may be a header or a concept.
_AMBIGUOUS_HEADERS = {"style", "label", "class", "classe", "category", "title", "dataset", "genre", "subject", "tag"}
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*["{\]])')
_UNSUPPORTED_SUFFIXES = {".yaml", ".yml", ".toml", ".xml", ".html", ".rtf"}


def _normalize_header(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold()).removesuffix("s")


@lru_cache
def _get_field(column: str) -> str | None:
    return None if column.startswith("#") else _FIELDS.get(_normalize_header(column))


def _build_concepts(path: Path, records: Iterable[_Record]) -> list[ConceptFields]:
    concepts, ignored_columns = [], dict[str, None]()
    for location, cells in records:
        concept, source_columns = dict.fromkeys(_SYNONYMS), dict[str, str]()
        for column, value in cells:
            if value in (None, ""):
                continue
            if field := _get_field(column):
                if source_columns.setdefault(field, column) != column:
                    cause = f"{path}: the columns {source_columns[field]!r} and {column!r} could both be the {field}"
                    raise ProvenanceError(f"{cause}; rename one to another of {_FIELD_NAMES}, {_IGNORE_HINT}")
                if not isinstance(value, str):
                    raise ProvenanceError(f"{path}, {location}: {column!r} must be a string, got {value!r}")
                concept[field] = value
            elif column.startswith("#") or _normalize_header(column) in _IGNORED_COLUMNS:
                ignored_columns[column] = None
            else:
                cause = f"{path}, {location}: the column {column!r} is unknown, so {value!r} would be lost"
                raise ProvenanceError(f"{cause}; rename the column to one of {_FIELD_NAMES}, {_IGNORE_HINT}")
        try:
            concept["name"] = normalize_name(concept["name"] or "")
        except ProvenanceError as error:
            raise ProvenanceError(f"{path}, {location}: {error}") from None
        concepts.append(concept)
    if reported_columns := [column for column in ignored_columns if not column.startswith("#")]:
        logger.warning(f"{path}: not stored in the registry: the columns {format_items(reported_columns)}")
    return concepts


def _parse_json(path: Path, text: str) -> Iterator[_Record]:
    """Parse a list of names or objects, an object with such a list under `concepts`, or one name or object a line."""
    decoder, items, end = json.JSONDecoder(), list[Any](), 0
    while token := re.compile(r"\S").search(text, end):
        try:
            document, end = decoder.raw_decode(text, token.start())
        except json.JSONDecodeError as error:
            raise ProvenanceError(f"{path}, line {error.lineno}: invalid JSON: {error.msg}") from None
        document = document.get("concepts", document) if isinstance(document, dict) else document
        items += document if isinstance(document, list) else [document]
    for number, item in enumerate(items, start=1):
        yield f"item {number}", item.items() if isinstance(item, dict) else [("name", item)]


def _find_headers(is_spreadsheet: bool, rows: list[list[str]], _: str) -> Iterator[Header]:
    """Prefer the first row that names the most fields. A single word counts in line 1, or as a spreadsheet's `name`."""
    for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
        fields = set(filter(None, map(_get_field, cells)))
        if "name" in fields and (len(cells) > 1 or not index or (is_spreadsheet and cells[0].casefold() == "name")):
            yield Header((len(fields), -index, len(cells)), cells, index + 1)


def _parse_list(path: Path, text: str, is_spreadsheet: bool) -> Iterator[_Record]:
    """Parse one name per line, without a header."""
    lines = text.split("\n")
    if is_spreadsheet:
        rows = list(iter_rows(path, text, ","))
        is_table = any(any(cells[1:]) for delimiter in DELIMITERS for cells in iter_lenient_rows(lines, delimiter))
    else:
        rows = [(line, [name]) for line, name in enumerate(map(str.strip, lines), start=1) if name]
        first_rows = [next(iter_lenient_rows(lines, delimiter), []) for delimiter in DELIMITERS]
        is_table = any(len(cells) > 1 and any(map(_get_field, cells)) for cells in first_rows)
    if is_table:
        cause = f"{path} has no column 'name'; it starts with {text.strip().partition('\n')[0]!r}"
        raise ProvenanceError(f"{cause}. Add a header such as name,owner,licence,url, or save one name a line as .txt")
    for index, (line, (name, *_)) in enumerate(rows):
        is_first_ambiguous = not index and (_get_field(name) or _normalize_header(name) in _AMBIGUOUS_HEADERS)
        follows_title = 0 < index < 4 and _get_field(name) == "name"
        if is_first_ambiguous or follows_title:
            remedy = "start the file with the line 'name', followed by concepts only"
            raise ProvenanceError(f"{path}, line {line}: {name!r} may be a header or a concept; {remedy}")
        yield f"line {line}", [("name", name)]


@pause_garbage_collection()
def read_concepts(path: Path) -> list[ConceptFields]:
    """Read each concept's `name`, `owner`, `licence` and `url`.

    Raises:
        ProvenanceError: For ambiguous input, an unknown column or an invalid name.
    """
    if (suffix := path.suffix.lower()) in _UNSUPPORTED_SUFFIXES:
        raise ProvenanceError(f"{path}: {suffix} is not supported; use one name a line, CSV or JSON")
    text, is_spreadsheet = read_text(path), suffix in (".csv", ".tsv")
    if text.lstrip().startswith("```"):
        raise ProvenanceError(f"{path} starts with a Markdown code fence; remove the lines that start with ```")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return _build_concepts(path, _parse_json(path, text))
    header, rows = parse_table(path, text, partial(_find_headers, is_spreadsheet))
    if not header:
        return _build_concepts(path, _parse_list(path, text, is_spreadsheet))
    # pandas and R write their index as a first column without a name.
    columns = [name or (f"column {index + 1}" if index else "#") for index, name in enumerate(header)]
    return _build_concepts(path, ((f"line {line}", zip(columns, cells, strict=True)) for line, cells in rows))
