"""Resolves the id of a Hub data set to its files, as `datasets.load_dataset` does, without downloading them."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, override

lazy import datasets

from ...core import ProvenanceError, format_items, require_extra
from ...hub.download import is_hub_id
from ...hub.http_errors import describe_hub_error
from ...media.files import decode_directory_name
from ...media.media_types import SUFFIXES
from .base import HUB_PREFIX, Row, Selection, Shard
from .mapping import get_shard_class

logger = logging.getLogger(__name__)


@dataclass
class _FileRow(Row):
    label: str

    @override
    def list_columns(self) -> Sequence[str]:
        return ["label"] if self.label else []

    @override
    def get_cell(self, column: str) -> Any:
        return self.label


class _MediaFile(Shard):
    """One file of an image or audio folder. Its `label` is the name of its directory."""

    @override
    def write_rows(self, path: Path, rows: Iterable[tuple[Row, list[bytes]]]) -> None:
        for _, (content,) in rows:
            path.write_bytes(content)

    @override
    def _read_rows(self, file: BinaryIO) -> Iterator[Row]:
        label = decode_directory_name(get_repository_path(self.name).parent.name)
        yield _FileRow([self._create_input("", file.read(), self.name)], label)


def is_dataset_id(location: str) -> bool:
    """Return whether `location` names a data set. What may be a mistyped local path is never sent to the Hub."""
    is_file_name = get_shard_class(location) or Selection(list(SUFFIXES)).has_suffix(location)
    is_short_id = is_hub_id(location) and not is_file_name and not Path(location).parent.exists()
    return is_short_id or location.startswith(HUB_PREFIX)


def get_repository_path(url: str) -> PurePosixPath:
    """Return the path of a shard within its repository."""
    return PurePosixPath(url.partition("@")[2].partition("/")[2])


def list_dataset_shards(
    location: str, selection: Selection, config_name: str | None, splits: Sequence[str]
) -> list[Shard]:
    """Return the shards of the latest commit of a data set: those of `splits`, or else of every split.

    Raises:
        ProvenanceError: If the Hub does not serve it, a split is unknown, or it has no file of a supported format.
    """
    require_extra("train", "datasets", "pyarrow")
    try:
        builder = datasets.load_dataset_builder(location, config_name)
    except Exception as error:  # the exceptions of `datasets` have no common base class
        reason = describe_hub_error(error, location.removeprefix(HUB_PREFIX))
        raise ProvenanceError(f"{location} is not a local path, and the Hub did not serve it: {reason}") from error
    files = {str(split): urls for split, urls in builder.config.data_files.items()}
    if unknown := [split for split in splits if split not in files]:
        raise ProvenanceError(f"{location} has no split {format_items(unknown)}; it has {format_items(list(files))}")
    features, shards, skipped = builder.info.features.to_dict() if builder.info.features else {}, [], []
    for url in dict.fromkeys(url for split in splits or files for url in files[split]):
        shard_class = _MediaFile if selection.has_suffix(url) else get_shard_class(url)
        path = get_repository_path(url)
        # A data set's card may list any URL, and the path becomes that of an output.
        is_in_repository = url.startswith(HUB_PREFIX) and path.parts and ".." not in path.parts and not path.root
        if shard_class and is_in_repository and path.stem != "metadata":
            shards.append(shard_class(url, selection, features))
        else:
            skipped.append(url)
    if not shards:
        formats = f"{selection.plural}, parquet files or WebDataset shards"
        raise ProvenanceError(f"{location} has no {formats}, but {format_items(skipped, 1)}")
    if skipped:
        logger.warning(f"Not {selection.plural}, so skipped: {format_items(skipped, 1)}")
    shards[0].check_columns()
    return shards
