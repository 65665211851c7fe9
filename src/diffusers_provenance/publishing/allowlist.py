"""Selects the files of a model directory that may be published."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from ..core import CODEBOOK_FILE
from ..core import model_files as names

_TOP_LEVEL_FILES = {CODEBOOK_FILE, names.INDEX_FILE, names.MARKS_FILE, names.MIRROR_FILE, names.CARD_FILE}
_TOP_LEVEL_FILES |= {names.LORA_FILE, names.KOHYA_LORA_FILE}
_COMPONENT_FILE = re.compile(
    r"(scheduler_|tokenizer_|(video_)?(pre)?processor_|generation_)?config\.json|chat_template\.(jinja|json)"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens)\.json|(merges|vocab)\.txt|(spiece|tokenizer)\.model"
    r"|(diffusion_pytorch_)?model(\.\w+)?(-\d+-of-\d+)?\.safetensors(\.index(\.\w+)?\.json)?"
)


def list_components(model_index: bytes) -> set[str]:
    """Return the components that a `model_index.json` declares as `[library, class]`, or none if it is invalid."""
    with suppress(ValueError, AttributeError):
        entries = json.loads(model_index).items()
        return {name for name, entry in entries if isinstance(entry, list) and len(entry) == 2 and all(entry)}
    return set()


def select_model_files(paths: Iterable[str], components: Collection[str]) -> list[str]:
    """Return the relative `paths` that have an allowlisted name, at the top level or in one of `components`."""

    def is_allowed(path: str) -> bool:
        component, _, name = path.partition("/")
        return path in _TOP_LEVEL_FILES or (component in components and bool(_COMPONENT_FILE.fullmatch(name)))

    return sorted(filter(is_allowed, paths))
