"""The names of the files in a model directory."""

from pathlib import Path

CARD_FILE = "card.json"
INDEX_FILE = "model_index.json"
# `load_lora_weights` prefers a name that ends with `LORA_FILE`, so this one must not.
KOHYA_LORA_FILE = "kohya_lora_weights.safetensors"
LORA_FILE = "pytorch_lora_weights.safetensors"
MARKS_FILE = "marks.json"
MIRROR_FILE = "mirror.json"


def is_model_directory(directory: Path) -> bool:
    """Return whether `directory` contains a saved pipeline or LoRA."""
    return (directory / INDEX_FILE).exists() or (directory / MARKS_FILE).exists()
