"""Loads the app's registries, and reloads those that have been republished."""

import logging
import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock, Thread
from time import monotonic
from typing import Any

import numpy as np

from ..core import PathLike, ProvenanceError
from ..hub.download import fetch_commit_hash, is_hub_id
from ..media.audio.spectrograms import SAMPLING_RATE
from ..registry import Registries, Registry
from .catalog import Catalog, RegistrySource

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 10  # between two requests to the Hub, or two attempts to load one version
RELOAD_TIMEOUT_SECONDS = 10  # after which requests use the earlier version, while the reload continues
_WARM_UP_INPUTS = {"image": ((64, 64, 3), None), "audio": ((2 * SAMPLING_RATE,), SAMPLING_RATE)}  # shape, sampling rate


def _load_registry(name_or_path: PathLike, **hub_options: Any) -> Registry:
    """Also attribute noise. Weights load on first use, where a corrupt file would fail every registry's checks."""
    registry = Registry.from_pretrained(name_or_path, **hub_options)
    shape, sampling_rate = _WARM_UP_INPUTS[registry.codebook.modality]
    registry.attribute(np.random.default_rng(0).random(shape, np.float32), sampling_rate=sampling_rate)
    return registry


def _get_directory_version(directory: Path) -> Hashable:
    statuses = {path.name: path.stat() for pattern in ("*.json", "*.safetensors") for path in directory.glob(pattern)}
    return frozenset((name, status.st_ino, status.st_size, status.st_ctime_ns) for name, status in statuses.items())


class _RegistryLoader:
    """Keeps the last version of one source that could be loaded, and the error of the last attempt."""

    def __init__(self, source: RegistrySource) -> None:
        self.source = source
        self.registry: Registry | None = None
        self.error: str | None = None
        # A directory that disappears must not be replaced by a Hub repository of the same name.
        self._is_remote = is_hub_id(source.name_or_path)
        self._version: Hashable = None
        self._next_poll_time = -math.inf
        self._lock, self._thread, self._deadline = Lock(), Thread(), -math.inf

    def start_refresh(self) -> None:
        """Run `refresh` in a thread, unless one is running. The Hub client's downloads have no overall timeout."""
        with self._lock:
            if not self._thread.is_alive():
                self._thread = Thread(target=self.refresh, daemon=True)
                self._deadline = monotonic() + RELOAD_TIMEOUT_SECONDS
                self._thread.start()

    def wait_for_refresh(self) -> None:
        with self._lock:
            thread, deadline = self._thread, self._deadline
        thread.join(max(deadline - monotonic(), 0))

    def refresh(self) -> None:
        """Load the source if it has changed. A failure is logged once, and keeps the earlier version."""
        try:
            self._refresh_repository() if self._is_remote else self._refresh_directory()
        except (ProvenanceError, OSError) as error:
            if self.registry and str(error) != self.error:
                logger.warning(f"warning: {self.source.label} keeps its earlier version: {error}")
            self.error = str(error)

    def _should_poll(self) -> bool:
        if is_due := monotonic() >= self._next_poll_time:
            self._next_poll_time = monotonic() + POLL_INTERVAL_SECONDS
        return is_due

    def _refresh_directory(self) -> None:
        version = _get_directory_version(directory := Path(self.source.name_or_path))
        if version != self._version or (self.error and self._should_poll()):
            self._version = version
            self.registry, self.error = _load_registry(directory), None

    def _refresh_repository(self) -> None:
        if not self._should_poll():
            return
        repo_id, tokens, errors = str(self.source.name_or_path), self.source.tokens or [None], []
        for token in tokens:
            try:
                if (commit_hash := fetch_commit_hash(repo_id, token)) != self._version:
                    # The first load names no revision, so that the cache records the commit for an offline start.
                    revision = commit_hash if self.registry else None
                    self.registry = _load_registry(repo_id, token=token, revision=revision)
                self._version, self.error = commit_hash, None
                return
            except ProvenanceError as error:
                errors.append(error)
        if not self.registry:
            with suppress(ProvenanceError):
                self.registry = _load_registry(repo_id, local_files_only=True)
        raise errors[0]


class CatalogLoader:
    """Serves the current version of every readable registry. It is thread-safe.

    Raises:
        ProvenanceError: If none of `sources` can be loaded.
    """

    def __init__(self, sources: Sequence[RegistrySource]) -> None:
        self._loaders = [_RegistryLoader(source) for source in sources]
        for loader in self._loaders:
            loader.refresh()
        reasons = [f"{x.source.label} is not being checked: {x.error}" for x in self._loaders if not x.registry]
        if len(reasons) == len(sources):
            raise ProvenanceError("no registry could be loaded\n" + "\n".join(reasons))
        for reason in reasons:
            logger.warning(f"warning: {reason}")

    def load_catalog(self) -> Catalog:
        """Reload the registries that have changed, and return all of them."""
        for loader in self._loaders:
            loader.start_refresh()
        for loader in self._loaders:
            loader.wait_for_refresh()
        states = [(loader, loader.registry) for loader in self._loaders]
        model_ids = {loader: registry.codebook.model_id for loader, registry in states if registry}
        return Catalog(
            Registries(registry for _, registry in states if registry),
            unchecked_models=tuple(loader.source.label for loader, registry in states if not registry),
            confidential_models=frozenset(x for loader, x in model_ids.items() if not loader.source.concept_details),
            stale_models=frozenset(x for loader, x in model_ids.items() if loader.error),
        )
