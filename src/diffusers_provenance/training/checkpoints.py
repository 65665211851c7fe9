"""Checkpoints as safetensors and JSON. Accelerate's format would pickle the optimizer."""

import re
import shutil
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..core import ProvenanceError, Record, read_record, stage_directory
from .config import TrainerConfig
from .outputs import translate_write_errors

_STATE_FILE, _TENSOR_FILE = "state.json", "state.safetensors"


class CheckpointState(Record):
    """The contents of `state.json`: the step, what must match on resuming, and the gradient scaler's state."""

    format_version: Literal[1]
    step: int
    recipe: dict[str, Any]
    scaler: dict[str, Any]


def list_checkpoints(output_directory: Path) -> list[Path]:
    """Return the checkpoint directories in order of their step."""
    paths = [path for path in output_directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.partition("-")[2]))


def find_checkpoint(config: TrainerConfig) -> Path | None:
    """Return the checkpoint that `config` resumes from, if any."""
    if config.resume_from_checkpoint == "latest":
        return next(reversed(list_checkpoints(Path(config.output_dir))), None)
    return Path(config.resume_from_checkpoint) if config.resume_from_checkpoint else None


def delete_checkpoint(checkpoint: Path) -> None:
    """Rename and then delete `checkpoint`, so that a killed process leaves no partial one under a valid name."""
    shutil.rmtree(checkpoint.replace(checkpoint.with_name(f".{checkpoint.name}.partial")))


def save_checkpoint(output_directory: Path, state: CheckpointState, tensors: dict[str, Tensor], limit: int) -> None:
    """Write a checkpoint atomically, and keep the last `limit` up to its step."""
    for stale_path in output_directory.glob(".*.partial"):
        shutil.rmtree(stale_path, ignore_errors=True)
    target = output_directory / f"checkpoint-{state.step}"
    # An existing checkpoint of this step is replaced only after its replacement is on disk.
    replacement, replaced = (output_directory / f".{role}-{target.name}.partial" for role in ("new", "old"))
    with translate_write_errors(target):
        with stage_directory(replacement) as temporary_path:
            cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
            save_file(cpu_tensors, temporary_path / _TENSOR_FILE)
            (temporary_path / _STATE_FILE).write_text(state.model_dump_json(indent=1), encoding="utf-8")
        if target.exists():
            target.replace(replaced)
        replacement.replace(target)
    shutil.rmtree(replaced, ignore_errors=True)
    checkpoints = list_checkpoints(output_directory)
    for checkpoint in checkpoints[: checkpoints.index(target) + 1][:-limit]:
        delete_checkpoint(checkpoint)


def load_checkpoint_state(checkpoint: Path) -> CheckpointState:
    """Read a checkpoint's `state.json`. Raises `ProvenanceError` if it is missing or corrupt."""
    return read_record(CheckpointState, checkpoint / _STATE_FILE)


def load_resumed_recipe(config: TrainerConfig) -> dict[str, Any] | None:
    """Return the recipe of the checkpoint that `config` resumes from, or `None` if there is no such checkpoint."""
    return load_checkpoint_state(checkpoint).recipe if (checkpoint := find_checkpoint(config)) else None


def load_checkpoint(checkpoint: Path, recipe: dict[str, Any]) -> tuple[CheckpointState, dict[str, Tensor]]:
    """Read a checkpoint. Raises `ProvenanceError` if it is corrupt, or was written under another `recipe`."""
    state = load_checkpoint_state(checkpoint)
    for name, stored in state.recipe.items():
        if (current := recipe.get(name)) != stored:
            raise ProvenanceError(f"cannot resume {checkpoint}: its {name} was {stored!r} and is now {current!r}")
    try:
        return state, load_file(checkpoint / _TENSOR_FILE)
    except (OSError, SafetensorError) as error:
        raise ProvenanceError(f"{checkpoint} is corrupt: {error}") from None
