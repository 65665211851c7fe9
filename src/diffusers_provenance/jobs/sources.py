"""Resolves the paths and data set ids of a command to files and shards."""

import logging
import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ..core import ProvenanceError, format_items
from ..media.files import iter_media_files
from .index import DiskIndex
from .inputs import Input
from .shards import SHARD_SUFFIXES, Selection, Shard, get_shard_class, is_dataset_id, list_dataset_shards
from .shards.parquet import NoMediaColumn

logger = logging.getLogger(__name__)


def check_locations_exist(locations: Sequence[str]) -> None:
    """Raise `ProvenanceError` for a local path that does not exist. A broken link is an unreadable input."""
    if missing := [x for x in locations if not (os.path.lexists(x) or is_dataset_id(x))]:
        raise ProvenanceError(f"no such file or directory: {format_items(missing)}")


class Sources:
    """The media files and shards of `locations`, in order. They are listed once, and can be iterated many times.

    Args:
        locations: Files, shards, directories and ids of Hub data sets. A directory without media files is searched
            for shards.
        selection: Selects the media.
        config_name: The configuration of the data sets.
        splits: The splits of the data sets. By default, all.

    Raises:
        ProvenanceError: If there is no source, a data set is not served, or `selection` does not fit a shard.
    """

    def __init__(
        self, locations: Sequence[str], selection: Selection, config_name: str | None = None, splits: Sequence[str] = ()
    ) -> None:
        self._files, self._shards, self._count = DiskIndex(), dict[int, Shard](), 0
        if (config_name or splits) and not any(map(is_dataset_id, locations)):
            raise ProvenanceError("--config-name and --split need the id of a data set on the Hub")
        for is_remote, group in groupby(locations, is_dataset_id):
            if is_remote:
                shards = (list_dataset_shards(location, selection, config_name, splits) for location in group)
                sources: Iterator[Path | Shard] = (shard for dataset_shards in shards for shard in dataset_shards)
            else:
                sources = _iter_local_sources(list(map(Path, group)), selection)
            for source in sources:
                if isinstance(source, Shard):
                    self._shards[self._count] = source
                else:
                    self._files[self._count] = str(source)
                self._count += 1
        if selection.columns and not self._shards:
            raise ProvenanceError("--column needs parquet files, WebDataset shards or a data set")

    def __iter__(self) -> Iterator[Path | Shard]:
        return (self._shards.get(index) or Path(self._files.get(index)) for index in range(self._count))

    @property
    def input_count(self) -> int | None:
        """The number of inputs, or `None` if there are shards, which would have to be read."""
        return None if self._shards else self._count

    def iter_inputs(self) -> Iterator[Input]:
        """Yield each file, and each file in each shard."""
        for source in self:
            if isinstance(source, Shard):
                yield from (item for row in source.iter_rows() for item in row.inputs)
            else:
                yield Input.from_file(source)


def _iter_local_sources(paths: Sequence[Path], selection: Selection) -> Iterator[Path | Shard]:
    """A table without media is skipped in a directory, where it may be the metadata of a WebDataset shard."""
    has_source, errors = False, []
    for file in iter_media_files(paths, selection.modalities, SHARD_SUFFIXES):
        source: Path | Shard = file
        if shard_class := get_shard_class(file.name):
            source = shard_class(str(file), selection)
            try:
                source.check_columns()
            except NoMediaColumn as error:
                if file in paths:
                    raise
                errors.append(error)
                continue
        has_source = True
        yield source
    if not has_source:
        raise errors[0]
    if errors:
        logger.warning(f"Skipped {len(errors):,} parquet files without media: {errors[0]}")
