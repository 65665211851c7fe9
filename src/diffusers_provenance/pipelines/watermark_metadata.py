"""The watermark metadata that training records in `marks.json`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ..core import Label, Record, get_concept_names, write_file
from ..core.model_files import MARKS_FILE

WatermarkStatus = Literal["learned", "not-learned", "unchecked", "absent"]
STATUS_WARNINGS = {
    "not-learned": "did not learn its watermarks in training",
    "unchecked": "was saved before its watermarks were checked",
    "absent": "was trained without watermarks, as a control",
}


def fill_template(template: str, text: str, label: Sequence[str]) -> str:
    """Build a caption by replacing `{text}` and `{concept}`. Unlike `str.format`, it allows any other braces."""
    values = {"text": text, "concept": ", ".join(label)}
    return re.sub(r"\{(text|concept)\}", lambda field: values[field[1]], template).strip(" ,")


class BaseModelReference(Record):
    """The model that a LoRA adapts. `config` is the repository with the configs of a single-file model."""

    name: str
    revision: str | None
    variant: str | None
    sample_size: int | tuple[int, int]
    config: str | None = None


class WatermarkMetadata(Record):
    """The content of `marks.json`, available as a pipeline's `marks`.

    Attributes:
        labels: The combinations of concepts in the training data. `labels[i]` is class label `i`, if there are any.
        status: Whether generated samples had their watermarks at the end of training.
        template: The prompt template of a text-conditioned model.
        base: The base model of a LoRA.
    """

    format_version: Literal[1, 2]
    labels: tuple[Label, ...]
    status: WatermarkStatus
    template: str | None = None
    base: BaseModelReference | None = None

    @property
    def concepts(self) -> list[str]:
        """The distinct concept names in `labels`."""
        return get_concept_names(self.labels)

    def to_bytes(self) -> bytes:
        """Serialise as JSON, in the oldest format version that has all fields. Version 2 adds `base.config`."""
        version = 2 if self.base and self.base.config else 1
        return self.replace(format_version=version).model_dump_json(indent=1, exclude_defaults=True).encode()

    def save(self, directory: Path) -> None:
        """Write `marks.json` in `directory`."""
        write_file(directory / MARKS_FILE, self.to_bytes())
