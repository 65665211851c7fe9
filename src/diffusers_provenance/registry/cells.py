"""Marks the `{"bytes", "path"}` cells of a `datasets` column with `decode=False`, in their file format."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from ..core import ProvenanceError
from ..jobs.inputs import Input, create_temporary_directory, write_contents
from ..media.media_types import MEDIA_TYPES
from ..media.suffixes import detect_suffix
from .file_marking import mark_files
from .handlers.base import warn_caller
from .sources import is_cell, read_file_object
lazy from .registry import Registry


def _load_cell(index: int, cell: Any, modality: str) -> Input:
    if not is_cell(cell):
        raise ProvenanceError(f"item {index}: expected a dict with bytes or a path like the others, got {cell!r:.50}")
    if isinstance(content := read_file_object(cell), str | os.PathLike):
        return Input.from_file(Path(content))
    suffix = PureWindowsPath(cell.get("path") or "").suffix
    suffix = suffix if suffix.lower() in MEDIA_TYPES[modality].suffixes else detect_suffix(content)
    if not suffix:
        raise ProvenanceError(f"item {index}: its bytes are not {modality} in a supported format")
    return Input("its bytes", content, suffix)


def mark_cells(registry: Registry, cells: Sequence[Any], concepts: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
    """Return the encoded and verified copies. Their `path` is `None`, or `datasets` might store the original file."""
    inputs = [_load_cell(index, cell, registry.codebook.modality) for index, cell in enumerate(cells)]
    with write_contents(inputs) as files, create_temporary_directory() as directory:
        targets = [directory / f"{index}{item.suffix}" for index, item in enumerate(inputs)]
        results = mark_files(registry, list(zip((item.path for item in files), targets, concepts, strict=True)))
        for index, (item, result) in enumerate(zip(files, results, strict=True)):
            if isinstance(result, Exception):
                raise type(result)(f"item {index}: {item.describe_error(result)}")
            for message in result:
                warn_caller(f"item {index}: {message}")
        return [{"bytes": target.read_bytes(), "path": None} for target in targets]
