"""The registries that the app serves: where they come from, and which of them are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core import PathLike
from ..publishing.space_manifest import MANIFEST_FILE, SpaceManifest
from ..registry import Registries


@dataclass(frozen=True)
class RegistrySource:
    """The location of a registry, and how the app presents it."""

    name_or_path: PathLike
    label: str  # identifies the model to visitors if the registry cannot be loaded
    concept_details: bool
    tokens: Sequence[str | None] = field(default=(), repr=False)  # tried in order


@dataclass(frozen=True)
class Catalog:
    """The loaded registries at one time. A request uses one catalog for all of its files.

    Attributes:
        registries: The loaded registries.
        unchecked_models: The labels of the sources that have never been loaded.
        confidential_models: The models whose owners, licences, URLs, output ids and output times are hidden.
        stale_models: The models whose registries are served in an earlier version, because an update failed.
        is_demo: Whether the registries have temporary keys.
    """

    registries: Registries
    unchecked_models: tuple[str, ...] = ()
    confidential_models: frozenset[str] = frozenset()
    stale_models: frozenset[str] = frozenset()
    is_demo: bool = False


def read_space_sources(directory: Path) -> list[RegistrySource]:
    """Return the registries in the manifest of the Space in `directory`, with their tokens from the environment."""
    path = directory / MANIFEST_FILE
    entries = SpaceManifest.from_bytes(path.read_bytes()).registries if path.exists() else ()
    return [
        RegistrySource(entry.repo_id, entry.model_id or entry.repo_id, entry.concept_details, entry.list_tokens())
        for entry in entries
    ]
