"""Assigns the rows of a table of weights to a ledger's input files."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from ...core import ProvenanceError, format_items
from ...jobs import Input, get_file_id

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputWeights:
    """The weights by `Input.file_id`, so that all paths to a file share one, and those of names that match no input."""

    by_file_id: Mapping[str, Decimal]
    unmatched: Mapping[str, Decimal]

    def get_weight(self, item: Input) -> Decimal | None:
        """Return the weight of an input, or `None` if the table does not list it."""
        return self.by_file_id.get(item.file_id)


def _split_path(path: str) -> tuple[str, ...]:
    """Return the components, with either separator, and in NFC, since macOS decomposes accents in file names."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", "."))


def assign_weights(weights: Mapping[str, Decimal], inputs: Iterable[Input], table: Path) -> OutputWeights:
    """Match each name in `weights` with one of `inputs`.

    A name is a path relative to the directory of `table` or to the working directory, or else the end of a file's path.

    Raises:
        ProvenanceError: If a name matches several files, or no name matches any.
    """
    file_ids, suffixes = set(), {_split_path(name): dict[str, Path]() for name in weights}
    for item in inputs:
        file_ids.add(item.file_id)
        parts = _split_path(os.path.normpath((file := Path(item.name)).absolute()))
        for suffix in filter(suffixes.__contains__, (parts[start:] for start in range(len(parts)))):
            suffixes[suffix][item.file_id] = file

    def find_files(name: str) -> dict[str, Path]:
        paths = [base / name.replace("\\", "/") for base in (table.parent, Path())]
        exact = {file_id: path for path in paths if (file_id := get_file_id(path)) in file_ids}
        return exact or suffixes[_split_path(name)]

    by_file_id, unmatched = defaultdict[str, Decimal](Decimal), {}
    for name, weight in weights.items():
        if len(matches := find_files(name)) > 1:
            examples = format_items([*matches.values()], 3)
            raise ProvenanceError(f"{table}: {name!r} matches {examples}; add its directory")
        if matches:
            by_file_id[next(iter(matches))] += weight
        else:
            unmatched[name] = weight
    if not by_file_id:
        raise ProvenanceError(f"no row of {table} names an input file; it lists {format_items([*unmatched], 3)}")
    if unmatched:
        logger.warning(f"error: {table} lists files that are not among the inputs: {format_items([*unmatched], 3)}")
    return OutputWeights(dict(by_file_id), unmatched)
