"""Chooses the target and the concepts of each input, and checks them before anything is written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from ...core import Codebook, ProvenanceError, format_items, is_inside
from ...jobs import DiskIndex, Row, Shard, Sources
from ...jobs.shards import get_shard_class, is_dataset_id
from ...jobs.shards.hub import get_repository_path
from ...media.dataset.annotations import ColumnSelection
from ...media.files import decode_directory_name
from ...media.media_types import MEDIA_TYPES

_CHECKED_ROWS = 100


@dataclass(frozen=True)
class MarkingPlan:
    """The arguments of `provenance mark`.

    Attributes:
        location: A file, a shard, a directory or the id of a data set.
        sources: Its files and shards.
        output: The output directory, or the output file of a file or a shard.
        concepts: The concepts of every input. By default, those of a file's top-level directory or a row's column.
        concept_column: The columns that name a row's concepts, separated by commas.
    """

    location: str
    sources: Sources
    output: Path
    concepts: Sequence[str] = ()
    concept_column: str | None = None

    @cached_property
    def is_single_source(self) -> bool:
        """Whether `location` is one file or one shard."""
        return not (is_dataset_id(self.location) or Path(self.location).is_dir())

    @cached_property
    def has_output_file(self) -> bool:
        """Whether `output` is the only target, rather than a directory."""
        if not self.is_single_source or self.output.is_dir():
            return False
        return not get_shard_class(self.location) or bool(get_shard_class(self.output.name))

    def get_target(self, source: Path | Shard) -> Path:
        """Return the path of the watermarked copy of `source`."""
        if isinstance(source, Shard) and source.is_remote:
            return self.output / get_repository_path(source.name)
        path = Path(source.name) if isinstance(source, Shard) else source
        if self.is_single_source:
            return self.output if self.has_output_file else self.output / path.name
        return self.output / path.relative_to(self.location)

    def get_file_concepts(self, file: Path) -> Sequence[str]:
        """Return the concepts of a file that is not in a shard."""
        return self.concepts or [decode_directory_name(file.relative_to(self.location).parts[0])]

    def get_row_concepts(self, row: Row) -> Sequence[str]:
        """Return the concepts of a row. Raises `ProvenanceError` if it names none."""
        if self.concepts:
            return self.concepts
        cells = list(map(row.get_cell, self._find_concept_columns(row, "it")))
        return self._column_selection.parse_label(cells, "its concept column is invalid")

    def check(self, codebook: Codebook) -> None:
        """Raise `ProvenanceError` for a call that is wrong as a whole. The concepts of rows are not yet read."""
        if self.concept_column and (self.concepts or self.sources.input_count is not None):
            raise ProvenanceError("--concept-column needs shards or a data set, and excludes --concept")
        self._check_output(codebook.modality)
        names = self._list_concepts()
        if unknown := [name for name in names if name not in codebook]:
            raise ProvenanceError(f"unknown concept {format_items(unknown)}: add it with `provenance add`")
        codebook.check_not_revoked(names)
        self._check_inputs_survive()

    @property
    def _column_selection(self) -> ColumnSelection:
        return ColumnSelection(None, self.concept_column, None, False, overrides_concepts=False, requires_concepts=True)

    def _find_concept_columns(self, row: Row, subject: str) -> list[str]:
        try:
            columns = self._column_selection.find_concept_columns(row.list_columns(), subject)
        except ProvenanceError as error:
            raise ProvenanceError(str(error).replace("--concept_column", "--concept-column")) from None
        if not columns:
            problem = f"{subject} has no column 'concept'; its columns are {format_items(row.list_columns())}"
            raise ProvenanceError(f"{problem}. Choose one with --concept-column, or pass --concept")
        return columns

    def _check_output(self, modality: str) -> None:
        shard_class = get_shard_class(self.location) if self.is_single_source else None
        if self.is_single_source and not Path(self.location).exists():
            raise ProvenanceError(f"{self.location} does not exist")
        if self.is_single_source and not shard_class:
            if not self.concepts:
                raise ProvenanceError("a single file needs --concept")
            # This raises for a format that cannot be written.
            MEDIA_TYPES[modality].get_output_format(self.get_target(Path(self.location)).suffix)
        elif self.has_output_file:
            if get_shard_class(self.output.name) is not shard_class:
                raise ProvenanceError(f"{self.output} must have the format of {self.location}")
        elif self.output.is_file():
            raise ProvenanceError(f"{self.output} is a file, but the output must be a directory")
        elif Path(self.location).is_dir():
            Path(self.location).iterdir()  # raises if it cannot be listed
            if is_inside(self.output, self.location):
                raise ProvenanceError(f"{self.output} is the input directory or lies inside it; choose another output")

    def _list_concepts(self) -> list[str]:
        """Also check that every file is in a concept's directory, and that the first rows have a concept column."""
        if self.concepts:
            return list(self.concepts)
        if shard := next((source for source in self.sources if isinstance(source, Shard)), None):
            self._check_concept_column(shard)
        names, orphans = dict[str, None](), []
        for file in (source for source in self.sources if isinstance(source, Path) and source.is_file()):
            names.update(dict.fromkeys(self.get_file_concepts(file)))
            orphans += [file.name] if file.parent == Path(self.location) else []
        if orphans:
            problem = f"{format_items(orphans, 3)} are in no concept's directory"
            raise ProvenanceError(f"{problem}: move them, or pass --concept")
        return list(names)

    def _check_concept_column(self, shard: Shard) -> None:
        """Samples can differ in their members, so one that lacks the column is an error of that sample only."""
        errors = []
        for row in islice((row for row in shard.iter_rows() if any(not x.error for x in row.inputs)), _CHECKED_ROWS):
            try:
                self._find_concept_columns(row, shard.name)
                return
            except ProvenanceError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _check_inputs_survive(self) -> None:
        targets, has_existing_target = DiskIndex(), False
        for target in filter(os.path.lexists, map(self.get_target, self.sources)):
            targets[os.path.realpath(target)], has_existing_target = str(target), True
        for source in self.sources if has_existing_target else ():
            if conflict := targets.get(os.path.realpath(source.name if isinstance(source, Shard) else source)):
                raise ProvenanceError(f"{conflict} is an input, and would be overwritten; choose another output")
