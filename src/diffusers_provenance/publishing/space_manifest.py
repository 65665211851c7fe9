"""A Space's `registries.json`, and the secrets that contain the registries' tokens."""

import hashlib
import os
import re
from typing import Literal

from pydantic import RootModel

from ..core import Record, parse_record

MANIFEST_FILE = "registries.json"
TOKEN_SECRET = "REGISTRY_TOKEN"


class SpaceRegistry(Record):
    """A registry that a Space serves."""

    repo_id: str
    model_id: str | None = None  # unknown for an entry of version 1
    concept_details: bool = False

    @property
    def secret_name(self) -> str:
        """The name of the Space secret with the token. The digest separates ids that differ only in punctuation."""
        repo_id = self.repo_id.upper()
        digest = hashlib.sha256(repo_id.encode()).hexdigest()[:8].upper()
        return f"{TOKEN_SECRET}_{re.sub('[^A-Z0-9]', '_', repo_id)}_{digest}"

    def list_tokens(self) -> list[str]:
        """Return this registry's token, then the other registries' tokens, since a token may cover several."""
        names = [self.secret_name, *sorted(name for name in os.environ if name.startswith(TOKEN_SECRET))]
        return list(dict.fromkeys(os.environ[name] for name in names if os.environ.get(name)))


class SpaceManifest(Record):
    """The content of `registries.json`."""

    format_version: Literal[2] = 2
    registries: tuple[SpaceRegistry, ...] = ()

    @classmethod
    def from_bytes(cls, data: bytes) -> SpaceManifest:
        """Parse a manifest of either format version."""
        if data.lstrip().startswith(b"["):  # version 1 is a list of repository ids
            repo_ids = parse_record(RootModel[list[str]], data, MANIFEST_FILE).root
            return cls(registries=tuple(SpaceRegistry(repo_id=repo_id) for repo_id in repo_ids))
        return parse_record(cls, data, MANIFEST_FILE)

    def add_registry(self, registry: SpaceRegistry) -> SpaceManifest:
        """Return a copy in which `registry` replaces the entry for the same repository, or is appended."""
        entries = {entry.repo_id.casefold(): entry for entry in (*self.registries, registry)}
        return SpaceManifest(registries=tuple(entries.values()))

    def to_bytes(self) -> bytes:
        """Return the content of `registries.json`."""
        return self.model_dump_json(indent=1).encode()
