"""Interprets the directory names of a training set: splits, containers and kohya's repeat prefixes."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ...core import ProvenanceError, format_items
from ..files import decode_directory_name, is_ignored_file

logger = logging.getLogger(__name__)

_TRAINING_SPLITS = {"train", "training", "img"}
_CONTAINERS = _TRAINING_SPLITS | {"images", "audio", "data"}
_EXCLUDED = {"test", "testing", "validation", "reg", "regularization", "regularisation"}
# These are also people's names and subjects, so they are excluded only beside a directory that identifies the layout.
_EXCLUDED_BESIDE = dict.fromkeys(("val", "valid", "dev", "eval", "evaluation"), frozenset({"train", "training"}))
_EXCLUDED_BESIDE |= dict.fromkeys(("log", "model"), frozenset({"img"}))
_REPEAT_PREFIX = re.compile(r"^[1-9][0-9]{0,2}_(?=\S)")  # four digits are a year
_LITERAL_HINT = "--literal_directory_names uses every directory under its own name"


class DirectoryConcepts(NamedTuple):
    """The concepts that the subdirectories of one directory name."""

    by_file: dict[Path, str]  # omits files that are in no such subdirectory
    by_directory: dict[str, str]  # includes empty subdirectories

    def log_prefix_warnings(self) -> None:
        """Log how numeric prefixes in directory names were interpreted."""
        prefixed = [name for name in self.by_directory if _REPEAT_PREFIX.match(name)]
        if stripped := [name for name in prefixed if self.by_directory[name] != decode_directory_name(name)]:
            concepts = list(dict.fromkeys(self.by_directory[name] for name in stripped))
            change = f"Removed kohya's repeat prefixes: {format_items(stripped)} are read as {format_items(concepts)}"
            logger.warning(f"{change}, and the repeat counts are ignored. {_LITERAL_HINT}.")
        elif prefixed:
            names = format_items(prefixed)
            logger.warning(f"The numeric prefix of {names} is part of the concept name, not a repeat count.")


class DirectoryLayout:
    """The directories of a training set. With `literal_names`, no name below `root` has a special meaning."""

    def __init__(self, root: Path, literal_names: bool = False) -> None:
        self.root, self.literal_names = root, literal_names
        self._list_subdirectories = cache(self._scan_subdirectories)

    def find_excluded_directory(self, file: Path) -> Path | None:
        """Return the held-out split or regularization directory that contains `file`, at any depth."""
        parts = () if self.literal_names else self._get_directory_parts(file)
        for depth, name in enumerate(parts):
            if self._is_excluded(parts[:depth], name):
                return self.root.joinpath(*parts[: depth + 1])
        return None

    def select_training_files(self, files: Sequence[Path]) -> list[Path]:
        """Return `files` without those in excluded directories, which a warning names."""
        directories = [self.find_excluded_directory(file) for file in files]
        selected = [file for file, directory in zip(files, directories, strict=True) if directory is None]
        if file_counts := Counter(filter(None, directories)):
            message = f"{file_counts.total():,} files in {format_items(list(file_counts))}"
            if not selected:
                raise ProvenanceError(f"{self.root} has no training data, only {message}; {_LITERAL_HINT}")
            logger.warning(f"Excluded {message}, which are not training data. {_LITERAL_HINT}.")
        return selected

    def read_concepts(self, files: Sequence[Path], *, strict: bool = True) -> DirectoryConcepts:
        """Name concepts after the first level below any containers. `strict` rejects a split beside other names."""
        parts_by_file = {file: self._get_directory_parts(file) for file in files}
        prefix: tuple[str, ...] = ()
        for depth in count():
            names = {parts[depth] for parts in parts_by_file.values() if len(parts) > depth}
            if self.literal_names or len(names) != 1 or min(names).casefold() not in _CONTAINERS:
                break
            prefix += (min(names),)
        if strict and not self.literal_names:
            self._check_no_split(prefix, parts_by_file.values())
        has_repeat_prefixes = not self.literal_names and all(map(_REPEAT_PREFIX.match, names))
        by_directory = {
            name: decode_directory_name(_REPEAT_PREFIX.sub("", name) if has_repeat_prefixes else name)
            for name in sorted(names.union(self._list_subdirectories(prefix)))
            if self.literal_names or not self._is_excluded(prefix, name)
        }
        by_file = {file: by_directory[parts[depth]] for file, parts in parts_by_file.items() if len(parts) > depth}
        return DirectoryConcepts(by_file, by_directory)

    def _check_no_split(self, prefix: tuple[str, ...], file_parts: Iterable[tuple[str, ...]]) -> None:
        """`train` beside `car` is a concept, unless it has subdirectories or a held-out sibling."""
        has_excluded_sibling = any(self._is_excluded(prefix, name) for name in self._list_subdirectories(prefix))
        for parts in file_parts:
            name, *subdirectories = parts[len(prefix) :] or ("",)
            if name.casefold() in _TRAINING_SPLITS and (subdirectories or has_excluded_sibling):
                raise ProvenanceError(
                    f"{self.root.joinpath(*prefix, name)} may be a split or a concept, since other directories beside "
                    f"it have files too: pass that directory as the data, or move the others into it; {_LITERAL_HINT}"
                )

    def _is_excluded(self, parent_parts: tuple[str, ...], name: str) -> bool:
        if required_siblings := _EXCLUDED_BESIDE.get(name.casefold()):
            return any(sibling.casefold() in required_siblings for sibling in self._list_subdirectories(parent_parts))
        return name.casefold() in _EXCLUDED

    def _scan_subdirectories(self, parts: tuple[str, ...]) -> list[str]:
        entries = directory.iterdir() if (directory := self.root.joinpath(*parts)).is_dir() else ()
        return [entry.name for entry in entries if entry.is_dir() and not is_ignored_file(entry.name)]

    def _get_directory_parts(self, file: Path) -> tuple[str, ...]:
        """Return the directories between `root` and `file`; none if a table names a file outside `root`."""
        parts = tuple(os.path.relpath(file, self.root).split(os.sep)[:-1])  # noqa: PTH206
        return () if os.pardir in parts else parts
