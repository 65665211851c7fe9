"""Builds the READMEs of models, registries, codecs and Spaces from the templates in `hub_cards/`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import RepoCard

from ..core import LICENCE_KEYS, Codebook, ModelCardMetadata
from ..core.model_files import KOHYA_LORA_FILE, LORA_FILE, MIRROR_FILE
from ..hub.uploads import RemoteRepository
from ..pipelines.usage import describe_usage
from ..pipelines.watermark_metadata import WatermarkMetadata
from ..reporting.templating import render_template

README_FILE = "README.md"
MAX_TABLE_ROWS = 100
_TAGS = ["diffusers-provenance", "watermark"]
_BEGIN, _END = "<!-- provenance:begin (rewritten on publishing) -->", "<!-- provenance:end -->"
_GENERATED_SECTION = re.compile(f"^{re.escape(_BEGIN)}$.*?^{re.escape(_END)}$", re.DOTALL | re.MULTILINE)


def build_card(
    remote: RemoteRepository,
    template: str,
    values: Mapping[str, object],
    front_matter: Mapping[str, Any] = {},
    defaults: Mapping[str, object] = {},
) -> dict[str, bytes]:
    """Rewrite the generated section of a repository's README, and keep whatever its owner added.

    Args:
        remote: The repository.
        template: A file name in `hub_cards/`.
        values: The template's variables, apart from `repo_id`.
        front_matter: Fields that replace the owner's. `None` removes a field, and `tags` are merged.
        defaults: Fields that the owner's replace.

    Returns:
        The new content, under the key `README_FILE`.
    """
    readme = remote.read_file(README_FILE).decode().replace("\r\n", "\n")
    card = RepoCard(readme or "---\n{}\n---\n", ignore_metadata_errors=True)
    section = f"{_BEGIN}\n{render_template(template, repo_id=remote.repo_id, **values)}\n{_END}"
    text, match_count = _GENERATED_SECTION.subn(lambda _: section, card.text, count=1)
    body = text if match_count else f"{text.rstrip()}\n\n{section}\n"
    existing = card.data.to_dict()
    tags = list(dict.fromkeys([*(existing.get("tags") or ()), *front_matter.get("tags", _TAGS)]))
    fields = {k: v for k, v in {**defaults, **existing, **front_matter, "tags": tags}.items() if v is not None}
    return {README_FILE: f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)}---\n{body}".encode()}


def _build_evaluation_results(repo_id: str, task: str, measured: Mapping[str, float]) -> list[object] | None:
    metrics = [{"type": name.replace(" ", "_"), "name": name, "value": value} for name, value in measured.items()]
    dataset = {"name": "Fresh samples from pure noise", "type": "generated-samples"}
    result = {"task": {"type": task}, "dataset": dataset, "metrics": metrics}
    return [{"name": repo_id.rpartition("/")[2], "results": [result]}] if metrics else None


def build_model_card(
    remote: RemoteRepository,
    directory: Path,
    watermark: WatermarkMetadata | None,
    metadata: ModelCardMetadata,
    codebook: Codebook | None,
    has_kohya_file: bool,
) -> dict[str, bytes]:
    """Call `build_card` for the model in `directory`. `watermark`, `metadata` and `codebook` are as published."""
    usage = describe_usage(directory, watermark)
    values = {
        "usage": usage,
        "mirror": json.loads(path.read_bytes()) if (path := directory / MIRROR_FILE).exists() else None,
        "watermark": watermark,
        "metadata": metadata,
        "codebook": codebook,
        "example_concept": codebook and next(iter(codebook.active_names), ""),
        "has_details": codebook is not None and codebook.concepts != codebook.without_details().concepts,
        "lora_files": {"diffusers": LORA_FILE, "kohya": KOHYA_LORA_FILE} if has_kohya_file else None,
        "max_rows": MAX_TABLE_ROWS,
    }
    tags = [*(_TAGS if codebook else _TAGS[:1]), *(["lora"] if watermark and watermark.base else [])]
    results = _build_evaluation_results(remote.repo_id, usage.task, metadata.measured)
    front_matter: dict[str, Any] = {"library_name": "diffusers", "tags": tags, "model-index": results}
    front_matter |= {"base_model": metadata.base_model} if metadata.base_model else {}
    front_matter |= dict.fromkeys(LICENCE_KEYS) | metadata.licence
    return build_card(remote, "model.md", values, front_matter, {"pipeline_tag": usage.task})
