"""Resolves a path or a Hub id to a local directory, and downloads only the requested file patterns."""

import re
from pathlib import Path
from typing import Any

lazy from huggingface_hub import HfApi, snapshot_download

from ..core import PathLike, ProvenanceError
from .http_errors import describe_hub_error

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_REQUEST_TIMEOUT_SECONDS = 10


def pop_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the download options (`revision`, `token` and so on) from `options`, and return them."""
    return {name: options.pop(name) for name in _HUB_OPTIONS if name in options}


def is_hub_id(name_or_path: PathLike) -> bool:
    """Return whether `name_or_path` is a string of the form `owner/name` that is not an existing path."""
    has_hub_form = isinstance(name_or_path, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name_or_path)
    return bool(has_hub_form) and not Path(name_or_path).exists()


def fetch_commit_hash(repo_id: str, token: str | None) -> str:
    """Return the latest commit of a model repository. Raises `ProvenanceError` if the Hub does not serve it."""
    try:
        return str(HfApi().model_info(repo_id, token=token, timeout=_REQUEST_TIMEOUT_SECONDS).sha)
    except Exception as error:  # the client and its HTTP library have no common base class
        raise ProvenanceError(f"the Hub did not serve {repo_id}: {describe_hub_error(error, repo_id)}") from error


def resolve_directory(name_or_path: PathLike, patterns: list[str], **hub_options: Any) -> Path:
    """Return `name_or_path` if it is a directory, or else a snapshot of that repository's files matching `patterns`.

    Raises:
        ProvenanceError: If it is neither a directory nor a repository that the Hub serves.
    """
    if (path := Path(name_or_path)).is_dir():
        return path
    if not is_hub_id(name_or_path):
        raise ProvenanceError(f"{name_or_path} is not a directory")
    try:
        return Path(snapshot_download(str(name_or_path), allow_patterns=patterns, **hub_options))
    except (OSError, ValueError) as error:
        reason = describe_hub_error(error, str(name_or_path))
        raise ProvenanceError(f"{name_or_path} is not a directory, and the Hub did not serve it: {reason}") from error


def pin_revision(name_or_path: PathLike, directory: Path, hub_options: dict[str, Any]) -> dict[str, Any]:
    """Return options that download further files from the commit of which `directory` is a snapshot."""
    return hub_options if directory == Path(name_or_path) else hub_options | {"revision": directory.name}
