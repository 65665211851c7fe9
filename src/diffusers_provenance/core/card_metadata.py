"""`card.json`: the base model, licence and metrics that a model card reports."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self
from urllib.parse import unquote

from pydantic import Field
lazy import yaml
lazy from huggingface_hub import constants

from .model_files import CARD_FILE
from .storage import PathLike, Record, is_inside, read_record, write_file

LICENCE_FILE = "MODEL_LICENSE.md"
LICENCE_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_MAX_LICENCE_BYTES = 1 << 20

Licence = dict[str, str | list[str]]  # values by `LICENCE_KEYS`; the Hub allows a list of licence ids


def _parse_licence(readme: bytes) -> Licence:
    """Return the licence fields of a README, which are empty if it has no valid front matter."""
    try:
        metadata = yaml.safe_load(match[1]) if (match := _FRONT_MATTER.match(readme)) else None
    except yaml.YAMLError, ValueError:
        return {}
    values = {key: metadata[key] for key in LICENCE_KEYS if isinstance(metadata, dict) and metadata.get(key)}
    return {key: list(map(str, value)) if isinstance(value, list) else str(value) for key, value in values.items()}


def _read_licence_file(directory: Path, link: str) -> str | None:
    """Return the text that `link` refers to. It gets published, so only a text document inside `directory` is read."""
    path = (directory / unquote(link)).resolve()
    if not is_inside(path, directory) or path.name.startswith(".") or path.suffix.lower() not in ("", ".md", ".txt"):
        return None
    try:
        return path.read_text(encoding="utf-8-sig") if path.stat().st_size <= _MAX_LICENCE_BYTES else None
    except OSError, UnicodeDecodeError:
        return None


class ModelCardMetadata(Record):
    """The content of `card.json`. Version 1 lacks `licence_is_explicit` and `licence_text`."""

    format_version: Literal[1, 2] = 2
    base_model: str | None = None  # a Hub id, and never a local path
    licence: Licence = {}  # noqa: RUF012
    licence_is_explicit: bool = False  # chosen by the model's owner, and not inherited from `base_model`
    licence_text: str | None = None  # published as `LICENCE_FILE`
    measured: dict[str, float] = {}  # noqa: RUF012
    source_repo_id: str | None = Field(default=None, exclude=True)  # the Hub repository it was loaded from

    @classmethod
    def from_directory(cls, name: PathLike, directory: Path) -> Self:
        """Read a model's metadata, or else derive what a fine-tune inherits. The README's licence has priority.

        Args:
            name: The path or Hub id by which the model was requested.
            directory: The local directory of its files.
        """
        repo_id = None if Path(name).is_dir() else str(name)
        readme = (directory / "README.md").read_bytes() if (directory / "README.md").is_file() else b""
        if (directory / CARD_FILE).exists():
            metadata = read_record(cls, directory / CARD_FILE).apply_readme(readme).replace(source_repo_id=repo_id)
        else:
            metadata = cls(base_model=repo_id, licence=_parse_licence(readme), source_repo_id=repo_id)
        if repo_id is None and (link := metadata.external_link) and (text := _read_licence_file(directory, link)):
            return metadata.replace(licence=metadata.licence | {"license_link": LICENCE_FILE}, licence_text=text)
        return metadata.resolve_link(repo_id if metadata.licence_is_explicit else metadata.base_model)

    @property
    def external_link(self) -> str | None:
        """A relative `license_link` whose file is not in `licence_text`."""
        link = self.licence.get("license_link")
        return link if isinstance(link, str) and "://" not in link and not self.licence_text else None

    def resolve_link(self, repo_id: str | None) -> Self:
        """Return a copy in which `external_link` is replaced by the URL of that file in `repo_id`."""
        if not (repo_id and (link := self.external_link)):
            return self
        url = f"{constants.ENDPOINT}/{repo_id}/blob/main/{link.removeprefix('./')}"
        return self.replace(licence=self.licence | {"license_link": url})

    def apply_readme(self, readme: bytes) -> Self:
        """Return a copy with the licence of `readme`, if the owner has set a different one there."""
        licence = _parse_licence(readme)
        return self._override_licence(licence) if licence and licence != self.licence else self

    def select_licence(self, licence_id: str) -> Self:
        """Return a copy under `licence_id`. `license_name` and `license_link` stay only if the id is unchanged."""
        is_unchanged = self.licence.get("license") == licence_id
        return self._override_licence(self.licence if is_unchanged else {"license": licence_id})

    def _override_licence(self, licence: Licence) -> Self:
        text = self.licence_text if licence.get("license_link") == LICENCE_FILE else None
        return self.replace(licence=licence, licence_is_explicit=True, licence_text=text)

    def derive_for_fine_tune(self) -> ModelCardMetadata:
        """Return the initial metadata of a model that is trained from this model."""
        base_model = self.source_repo_id or self.base_model
        return ModelCardMetadata(base_model=base_model, licence=self.licence, licence_text=self.licence_text)

    def with_metrics(self, metrics: Mapping[str, float]) -> Self:
        """Return a copy that reports `metrics`."""
        return self.replace(measured={name: float(value) for name, value in metrics.items()})

    def to_bytes(self) -> bytes:
        """Return the content of `card.json`, in the current format version."""
        return self.replace(format_version=2).model_dump_json(indent=1).encode()

    def save(self, directory: Path) -> None:
        """Write `card.json` into `directory`, atomically."""
        write_file(directory / CARD_FILE, self.to_bytes())
