"""Writes a run's files, so that a failed write has one error type and names its destination."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..core import PathLike, write_file


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Raise an `OSError` that names `path`: safetensors has its own error type, and others name a temporary file."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def save_report(directory: Path, report: Mapping[str, object]) -> None:
    """Write `report` to `directory/report.json`."""
    write_file(directory / "report.json", json.dumps(report, indent=1).encode())
