"""Reads the labels and captions of a directory from its metadata tables, subdirectory names and caption files."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...core import Label, ProvenanceError, UnreadableFile, format_items
from ..media_types import MediaType
from ..tables.delimited import read_rows
from ..tables.text import normalize_column_name, read_text
from .annotations import Annotations, ColumnSelection, parse_caption
from .layouts import DirectoryLayout

logger = logging.getLogger(__name__)

_CAPTION_SUFFIXES = (".txt", ".caption")  # in order of precedence


class _Entry(NamedTuple):
    """A file, with the concept cells and the caption of its row if a table lists it."""

    file: Path
    table: Path | None = None
    location: str = ""  # of its row, for error messages
    concept_cells: Sequence[object] = ()  # empty if the table has no concept column
    caption: str = ""


def locate_file(files: list[Path], row: int) -> tuple[Path, None]:
    """Implement `Locator` for a list of paths. Unlike a closure, it can be sent to a data loader's workers."""
    return files[row], None


def read_directory(
    layout: DirectoryLayout, tables: list[Path], files: list[Path], media_type: MediaType, selection: ColumnSelection
) -> Annotations:
    """Annotate the files that `tables` list, followed by the other files of `media_type` among `files`."""
    feature_name = media_type.dataset_class.modality
    if selection.file_column == feature_name and not tables:  # the column as which `datasets` shows the files
        selection = selection._replace(file_column=None)
    if not tables and (column := selection.file_column or selection.concept_column or selection.caption_column):
        raise ProvenanceError(f"{layout.root} has no column {column!r}: it has no metadata.csv or metadata.jsonl")
    if parquet := [file for file in files if file.suffix.lower() == ".parquet"]:
        logger.warning(f"Excluded {format_items(parquet, 3)}: parquet is not read beside media files or metadata.")
    tables = [table for table in tables if not layout.find_excluded_directory(table)]
    entries = [entry for table in tables for entry in _read_table_entries(table, selection, feature_name)]
    table_paths = {_normalize_path(entry.file) for entry in entries}
    entries += [_Entry(file) for file in filter(media_type.matches, files) if _normalize_path(file) not in table_paths]
    selected = set(layout.select_training_files([entry.file for entry in entries]))
    entries = [entry for entry in entries if entry.file in selected]

    labels, declared_concepts = _label_entries(layout, entries, selection)
    if tables and (unlisted := [entry.file for entry in entries if entry.table is None]):
        hint = "To use the listed files only, pass the metadata file itself as the data."
        names = format_items(unlisted, 3)
        logger.warning(f"Also using {len(unlisted):,} files that no metadata lists: {names}. {hint}")
    captions = _read_captions(entries, files if selection.with_captions else [])
    locate = partial(locate_file, [entry.file for entry in entries])
    return Annotations(labels, [] if tables else declared_concepts, locate, captions if any(captions) else None)


def _normalize_path(file: Path) -> str:
    return unicodedata.normalize("NFC", os.path.normcase(os.path.normpath(file.absolute())))


def _read_file_rows(
    table: Path, column: str | None, feature_name: str
) -> tuple[str, list[tuple[int, dict[str, object]]]]:
    """Return the column that names the files, and the rows. `datasets` renames `file_name` and `X_file_name`."""
    candidates = [column, f"{column}_file_name"] if column else ["file_name", f"{feature_name}_file_name"]
    errors = []
    for candidate in candidates + ["file_name"] * (column == feature_name):
        try:
            return candidate, read_rows(table, candidate)
        except ProvenanceError as error:
            errors.append(error)
    raise errors[0]


def _read_table_entries(table: Path, selection: ColumnSelection, feature_name: str) -> list[_Entry]:
    file_column, rows = _read_file_rows(table, selection.file_column, feature_name)
    if not rows:
        raise ProvenanceError(f"{table} has no rows")
    header = sorted({name for _, row in rows for name in row})
    concept_columns = selection.find_concept_columns(header, table)
    caption_column = selection.find_caption_column(header, table)
    for column in concept_columns:
        selection.check_concept_cells([row.get(column) for _, row in rows], column, table)
    entries = []
    for line, row in rows:
        file, location = row.get(normalize_column_name(file_column)), f"{table}, line {line}"
        if not (isinstance(file, str) and file.strip()):
            raise ProvenanceError(f"{location}: {file_column!r} must name a file, got {file!r}")
        cells = [row.get(column) for column in concept_columns]
        caption = parse_caption(row.get(caption_column) if caption_column else None)
        entries.append(_Entry(table.parent / file.strip().replace("\\", "/"), table, location, cells, caption))
    return entries


def _label_entries(
    layout: DirectoryLayout, entries: list[_Entry], selection: ColumnSelection
) -> tuple[list[Label], list[str]]:
    """Return each entry's label, from its concept cells or else its directory, and the directories' concepts."""
    labels = [selection.parse_label(e.concept_cells, e.location) if e.concept_cells else () for e in entries]
    if not (pending := [entry for entry in entries if not entry.concept_cells]):
        return labels, []
    directories = layout.read_concepts([entry.file for entry in entries], strict=selection.requires_concepts)
    if not selection.overrides_concepts:
        directories.log_prefix_warnings()
    if selection.requires_concepts:
        _check_directory_concepts(entries, labels, directories.by_file)
        if unlabelled := [entry.file for entry in pending if entry.file not in directories.by_file]:
            if unreadable := [file for file in unlabelled if not file.is_file()]:
                raise UnreadableFile(f"cannot read {format_items(unreadable)}: missing, inaccessible or a broken link")
            raise ProvenanceError(
                f"{format_items(unlabelled, 3)} belong to no concept: pass --concept NAME if all the data has one "
                "concept, put the files in a directory per concept, or list them in metadata with a 'concept' column"
            )
        if tables := list(dict.fromkeys(entry.table for entry in pending if entry.table)):
            names = format_items(tables, 3)
            logger.warning(f"No concept column in {names}, so directories name the concepts; see --concept_column.")
    for index, entry in enumerate(entries):
        if not entry.concept_cells and entry.file in directories.by_file:
            labels[index] = (directories.by_file[entry.file],)
    return labels, list(directories.by_directory.values())


def _check_directory_concepts(entries: list[_Entry], labels: list[Label], concepts: dict[Path, str]) -> None:
    """Refuse to label by directory the files that a table omits, if its concepts differ from the directory names."""
    conflicting_tables = {
        entry.table
        for entry, label in zip(entries, labels, strict=True)
        if label and concepts.get(entry.file, "").casefold() not in (name.strip().casefold() for name in label)
    }
    unlisted = [entry.file for entry in entries if entry.table is None]
    for table in sorted(filter(None, conflicting_tables)):
        if omitted := [file for file in unlisted if file.is_relative_to(table.parent)]:
            cause = f"{table} has no row for {format_items(omitted, 3)}, and its concepts are not directory names"
            remedy = "add the rows, or pass the metadata file itself as the data to use the listed files only"
            raise ProvenanceError(f"{cause}: {remedy}")


def _read_captions(entries: list[_Entry], files: list[Path]) -> list[str]:
    """Return each entry's caption: from its row, or else from the caption file among `files` that has its stem."""
    candidates: dict[str, list[Path]] = {}
    for file in (file for suffix in _CAPTION_SUFFIXES for file in files if file.suffix.lower() == suffix):
        candidates.setdefault(_normalize_path(file.with_suffix("")), []).append(file)
    captions, ignored = [], []
    for entry in entries:
        caption, remaining = entry.caption, list(candidates.get(_normalize_path(entry.file.with_suffix("")), ()))
        while remaining and not caption:
            caption = read_text(remaining.pop(0)).strip()
        captions.append(caption)
        ignored += remaining
    if ignored:
        logger.warning(f"Ignored {format_items(ignored, 3)}: the caption precedence is metadata, .txt, .caption.")
    return captions
