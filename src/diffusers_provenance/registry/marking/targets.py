"""Moves finished outputs to their targets, without destroying any other content."""

import errno
import filecmp
import os
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ...core import ProvenanceError, UnreadableFile, create_temporary_path, format_items, replace_atomically
from ...jobs import DiskIndex, get_file_id
from ...media.media_types import MEDIA_TYPES
from ..registry import Registry


def _identify_target(target: Path) -> list[str]:
    """Return a value that paths share through a symbolic link or a case-insensitive file system, but not hard links."""
    return [unicodedata.normalize("NFC", os.path.realpath(target)).casefold(), get_file_id(target)]


def _move_atomically(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        replace_atomically(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # a subdirectory of the output may be on another file system
            raise
        with create_temporary_path(target) as temporary_path:
            replace_atomically(source.copy(temporary_path), target)


class TargetWriter:
    """Writes the targets of one job. Without `overwrite`, an existing target must equal its replacement, and is kept.

    Its methods raise `ProvenanceError` if a target must not be replaced.
    """

    def __init__(self, registry: Registry, overwrite: bool) -> None:
        self._registry, self._overwrite, self._sources = registry, overwrite, DiskIndex()

    def reserve_target(self, source: str, target: Path) -> None:
        """Record that the existing `target` is the output of `source`."""
        self._sources[_identify_target(target)] = source

    def commit_file(self, source: str, staged: Path, target: Path, concepts: Sequence[str]) -> None:
        """Move a watermarked media file to `target`. Equal means the same concepts and content, up to rounding."""
        registry = self._registry

        def is_equal() -> bool:
            existing_indices, media_type = set(), MEDIA_TYPES[registry.codebook.modality]
            with suppress(UnreadableFile):
                existing_indices = set(map(registry.codebook.index, registry.attribute(target).embedded_names))
            has_concepts = existing_indices == set(map(registry.codebook.index, concepts))
            return has_concepts and registry.handler.run(lambda _: media_type.have_same_content(staged, target))

        self._commit(source, staged, target, is_equal, f"this input with {format_items(concepts)}")

    def commit_shard(self, source: str, staged: Path, target: Path) -> None:
        """Move a shard to `target`. Equal means the same bytes."""
        self._commit(source, staged, target, lambda: filecmp.cmp(staged, target, shallow=False), "this input")

    def _commit(self, source: str, staged: Path, target: Path, is_equal: Callable[[], bool], description: str) -> None:
        if target.exists():
            if other := self._sources.get(_identify_target(target)):
                raise ProvenanceError(f"{target} is also the output of {other}; rename one of them")
            if get_file_id(target) == get_file_id(Path(source)):
                raise ProvenanceError(f"{target} is the input itself; choose another output")
        if self._overwrite or not os.path.lexists(target) or (target.is_file() and not target.stat().st_size):
            _move_atomically(staged, target)
        elif not (target.is_file() and is_equal()):
            conflict = f"{target} exists and differs from the result of marking {description}"
            raise ProvenanceError(f"{conflict}; pass --overwrite to replace it")
        self.reserve_target(source, target)
