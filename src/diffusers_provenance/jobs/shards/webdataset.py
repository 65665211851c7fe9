"""Reads and writes WebDataset shards: tar archives in which the adjacent members with one stem form a sample."""

import copy
import gzip
import io
import json
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self, override

from ...core import format_items
from ...media.files import is_ignored_file
from ..inputs import MAX_CONTENT_BYTES, Input
from .base import Row, Shard

_MAX_TEXT_BYTES, _BUFFER_BYTES = 4096, 1 << 16


class _Member(NamedTuple):
    info: tarfile.TarInfo
    content: bytes | None  # for a regular file, within the limit of a sample

    @property
    def extension(self) -> str:
        """Everything after the first dot of the file name. It is empty if the member belongs to no sample."""
        name = PurePosixPath(self.info.name).name
        return "" if self.info.isdir() or is_ignored_file(name) else name.partition(".")[2]


class _CheckedTarInfo(tarfile.TarInfo):
    """Records the headers at which `tarfile` would skip members, or stop, without an error."""

    @classmethod
    @override
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            info = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            is_padding = type(error).__name__ == "EOFHeaderError"
            is_end = type(error).__name__ == "EmptyHeaderError" and archive.is_terminated
            archive.is_terminated = is_padding
            if not (is_padding or is_end) and archive.damage_offset is None:
                archive.damage_offset = archive.offset
            raise
        archive.is_terminated = False
        return info


class _CheckedTarFile(tarfile.TarFile):
    tarinfo = _CheckedTarInfo
    is_terminated = False
    damage_offset: int | None = None


@dataclass
class _Sample(Row):
    members: list[_Member]
    media_indices: list[int]

    @override
    def list_columns(self) -> Sequence[str]:
        return list(self._cells)

    @override
    def get_cell(self, column: str) -> Any:
        return self._cells[column]

    @cached_property
    def _cells(self) -> dict[str, Any]:
        """The text of each short member by its extension, and the fields of each JSON member."""
        cells = dict[str, Any]()
        for member in self.members:
            with suppress(ValueError, TypeError, RecursionError):
                if member.content and member.extension.lower().endswith("json"):
                    cells |= dict(json.loads(member.content))
                elif member.content and len(member.content) <= _MAX_TEXT_BYTES:
                    cells[member.extension] = member.content.decode("utf-8-sig").strip()
        return cells


class WebDatasetShard(Shard):
    """A tar archive, which may be compressed with gzip. Nothing is extracted under a member's name."""

    @override
    def write_rows(self, path: Path, rows: Iterable[tuple[_Sample, list[bytes]]]) -> None:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("wb"))
            if path.suffix.lower() != ".tar":  # without a name or a time, equal rows give equal bytes
                file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0))
            archive = stack.enter_context(tarfile.open(fileobj=file, mode="w"))
            for sample, contents in rows:
                replacements = dict(zip(sample.media_indices, contents, strict=True))
                for index, (info, content) in enumerate(sample.members):
                    if (content := replacements.get(index, content)) is not None:
                        info = copy.copy(info)
                        info.type, info.size = tarfile.REGTYPE, len(content)
                    archive.addfile(info, None if content is None else io.BytesIO(content))

    @override
    def _read_rows(self, file: BinaryIO) -> Iterator[Row]:
        options: dict[str, Any] = {"ignore_zeros": True, "stream": True, "bufsize": _BUFFER_BYTES}
        has_media = False
        with _CheckedTarFile.open(fileobj=file, mode="r|*", **options) as archive:
            for position, members in enumerate(_iter_samples(archive)):
                yield (row := self._create_row(position, members))
                has_media |= bool(row.inputs)
        if archive.damage_offset is not None:
            raise tarfile.ReadError(f"it is damaged or truncated at byte {archive.damage_offset:,}")
        if not has_media:
            raise tarfile.ReadError(f"it contains no {self.selection.plural}")

    def _create_row(self, position: int, members: list[_Member]) -> Row:
        if sum(member.info.size for member in members) > MAX_CONTENT_BYTES:
            return self._create_error_row(f"#{position}", f"it exceeds the limit of {MAX_CONTENT_BYTES:,} bytes")
        selection = self.selection
        indices = [i for i, x in enumerate(members) if x.extension and selection.has_suffix(x.info.name)]
        extensions = format_items([members[index].extension for index in indices])
        if selection.columns:
            indices = [index for index, member in enumerate(members) if member.extension in selection.columns]
            if extensions and not indices:
                return self._create_error_row(f"#{position}", f"--column selects none of its members {extensions}")
        elif selection.is_exclusive and len(indices) > 1:
            problem = f"it has {selection.plural} in {extensions}: pass --column for each one to mark"
            return self._create_error_row(f"#{position}", problem)
        inputs = list[Input]()
        for index in indices:
            info, content = members[index]
            location = f"#{position}/{PurePosixPath(info.name)}"
            if content is None:
                return self._create_error_row(location, "it is a link; create the archive with tar --hard-dereference")
            if any(item.name == self.name + location for item in inputs):
                location += f"/{index}"
            inputs.append(self._create_input(location, content, info.name))
        return _Sample(inputs, members, indices)


def _iter_samples(archive: tarfile.TarFile) -> Iterator[list[_Member]]:
    """Group the members. One that belongs to no sample, such as a directory, stays with its neighbours."""
    members, stem, byte_count = list[_Member](), None, 0
    while info := archive.next():
        if extension := _Member(info, None).extension:
            previous_stem, stem = stem, info.name.removesuffix(extension)
            if previous_stem not in (None, stem):
                yield members
                members, byte_count = [], 0
        byte_count += info.size
        content = archive.extractfile(info) if info.isfile() and byte_count <= MAX_CONTENT_BYTES else None
        members.append(_Member(info, content.read() if content else None))
    if members:
        yield members
