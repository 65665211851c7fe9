"""The interface of a shard, and of its rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

lazy from huggingface_hub import HfFileSystem

from ...media.files import describe_modalities
from ...media.inputs import describe_error, open_input
from ...media.media_types import SUFFIXES
from ...media.suffixes import detect_suffix
from ..inputs import Input

HUB_PREFIX = "hf://datasets/"


class Selection(NamedTuple):
    """Selects the media of a row.

    Attributes:
        modalities: Keys of `SUFFIXES`.
        columns: Column names, or the extensions of WebDataset members. By default, all of `modalities`.
        is_exclusive: Whether `columns` is required to select more than one, of which some may be masks.
    """

    modalities: Sequence[str]
    columns: Sequence[str] = ()
    is_exclusive: bool = False

    @property
    def plural(self) -> str:
        """The noun for the selected media, in messages."""
        return describe_modalities(self.modalities)

    def has_suffix(self, name: str) -> bool:
        """Return whether the file name `name` has an extension of one of `modalities`."""
        return any(PurePosixPath(name).suffix.lower() in SUFFIXES[modality] for modality in self.modalities)


@dataclass
class Row:
    """A row of a table, or a WebDataset sample. A damaged part of a shard is a row whose input has an `error`."""

    inputs: list[Input]

    def list_columns(self) -> Sequence[str]:
        """Return the names that `get_cell` accepts."""
        return ()

    def get_cell(self, column: str) -> Any:
        """Return the value in `column`. A class label is its name."""
        raise KeyError(column)


@dataclass(frozen=True)
class Shard(ABC):
    """A local or remote file of rows, which is read as a stream.

    Attributes:
        name: Its path, or its `hf://` URL with a commit hash.
        selection: Selects the media of each row.
        features: The features of its data set, as `datasets` stores them, if the shard itself may lack them.
    """

    name: str
    selection: Selection
    features: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_remote(self) -> bool:
        """Whether it is on the Hub."""
        return self.name.startswith(HUB_PREFIX)

    @cached_property
    def file(self) -> Input:
        """The shard as a whole."""
        item = Input(self.name, file_id=self.name) if self.is_remote else Input.from_file(Path(self.name))
        return replace(item, shard=self.name)

    def check_columns(self) -> None:
        """Raise `ProvenanceError` if the shard's schema shows that `selection` is invalid for every row."""
        return

    def iter_rows(self) -> Iterator[Row]:
        """Yield the rows, with the original bytes of their media. After a read error, the last row describes it."""
        try:
            with self._open_file() as file:
                yield from self._read_rows(file)
        except Exception as error:  # the decompressors and the HTTP client have no common base class
            yield self._create_error_row("", describe_error(error) or type(error).__name__)

    @abstractmethod
    def write_rows(self, path: Path, rows: Iterable[tuple[Any, list[bytes]]]) -> None:
        """Write a shard of this format, from rows of `iter_rows` and the new content of each of their inputs."""

    @abstractmethod
    def _read_rows(self, file: BinaryIO) -> Iterator[Row]: ...

    def _open_file(self) -> Any:
        return HfFileSystem().open(self.name) if self.is_remote else open_input(Path(self.name))

    def _create_input(self, location: str, content: bytes, file_name: str) -> Input:
        """`location` is appended to the shard's name. The content's format is detected if `file_name` has none."""
        suffix = PurePosixPath(file_name).suffix if self.selection.has_suffix(file_name) else detect_suffix(content)
        file_id, modified = self.file.file_id + location, self.file.modified
        return Input(self.name + location, content, suffix, file_id, len(content), modified, shard=self.name)

    def _create_error_row(self, location: str, cause: str) -> Row:
        name = self.name + location
        error = f"cannot read {name}: {cause}"
        return Row([Input(name, file_id=self.file.file_id + location, error=error, shard=self.name)])
