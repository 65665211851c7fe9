"""Selects and parses the concept and caption columns of a metadata table or a `datasets.Dataset`."""

from collections.abc import Sequence
from typing import NamedTuple

from ...core import MAX_CONCEPTS_PER_FILE, Label, ProvenanceError, format_items
from ..tables.categorical import check_categorical
from ..tables.text import find_column, normalize_column_name
from .concept_dataset import Locator

_CONCEPT_COLUMNS = (("concept",), ("label", "artist"), ("origin", "genre"))  # the first group that a table has
_CAPTION_COLUMNS = ("text", "caption", "prompt")


class Annotations(NamedTuple):
    """What a data source states about each of its rows."""

    labels: list[Label]  # empty where the data names no concept
    declared_concepts: list[str]  # directory or class names, even if no row has them
    locate: Locator
    captions: list[str] | None


class ColumnSelection(NamedTuple):
    """The arguments of `load_concept_dataset` that determine how columns are read."""

    file_column: str | None
    concept_column: str | None
    caption_column: str | None
    with_captions: bool
    overrides_concepts: bool  # every label will be replaced, so invalid concept cells are not an error
    requires_concepts: bool

    def find_concept_columns(self, columns: Sequence[str], source: object) -> list[str]:
        """Return the columns named by `concept_column`, or else the column with a conventional name, if any."""
        keys = set(map(normalize_column_name, columns))
        conventional = [names for names in _CONCEPT_COLUMNS if keys.intersection(names)][:1]
        if self.overrides_concepts:
            return [column for column in columns if conventional and normalize_column_name(column) in conventional[0]]
        choices = [(name,) for name in self.concept_column.split(",")] if self.concept_column else conventional
        return [find_column(columns, names, source, "--concept_column") for names in choices]

    def find_caption_column(self, columns: Sequence[str], source: object) -> str | None:
        """Return the column named by `caption_column`, or else the column with a conventional name, if requested."""
        if self.caption_column:
            return find_column(columns, [self.caption_column], source, "--caption_column")
        has_captions = self.with_captions and any(normalize_column_name(name) in _CAPTION_COLUMNS for name in columns)
        return find_column(columns, _CAPTION_COLUMNS, source, "--caption_column") if has_captions else None

    def check_concept_cells(self, cells: Sequence[object], column: str, source: object) -> None:
        """Raise `ProvenanceError` if `cells` are measurements rather than classes."""
        if not self.overrides_concepts:
            check_categorical(cells, column, source, "the concept column")

    def parse_label(self, cells: Sequence[object], location: str) -> Label:
        """Return the names in a row's concept cells. A cell may be a list, and all cells but one may be empty."""
        names = [n for cell in cells for n in (cell if isinstance(cell, list) else [cell]) if n not in (None, "")]
        if not names or any(isinstance(n, bool) or not isinstance(n, str | int) or not str(n).strip() for n in names):
            problem = f"the concept must be a name or a list of names, got {format_items(cells)}"
        elif len(names) > MAX_CONCEPTS_PER_FILE:
            problem = f"a sample takes at most {MAX_CONCEPTS_PER_FILE} concepts, got {len(names)}"
        else:
            return tuple(map(str, names))
        if self.overrides_concepts:
            return ()
        raise ProvenanceError(f"{location}: {problem}")


def parse_caption(cell: object) -> str:
    """Return the text of a caption cell. Of several captions, the first is used."""
    cell = next(iter(cell), None) if isinstance(cell, list) else cell
    return "" if cell is None else str(cell).strip()
