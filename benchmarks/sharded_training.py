"""Trains, resumes and saves a small Stable Diffusion with and without FSDP, and compares the weights.

accelerate launch --use_fsdp --num_processes 1 benchmarks/sharded_training.py [any flags of train_promark.py]

It runs on one node, with any number of ranks. Pass `--mixed_precision` to test another precision.
"""

import argparse
import os
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from training_loop import write_inputs

from diffusers_provenance import MarksNotLearned
from diffusers_provenance.training.arguments import parse_arguments
from diffusers_provenance.training.finetuning import preparation
from diffusers_provenance.training.promark import ProMarkConfig, train_promark

# A large epsilon keeps Adam from amplifying rounding errors.
FLAGS = ["--adam_epsilon=1e-2", "--learning_rate=1e-2", "--lr_warmup_steps=0", "--max_train_steps=6"]
FLAGS += ["--checkpointing_steps=3", "--num_validation_images=1", "--num_inference_steps=1", "--quality_model=none"]


def compute_weight_difference(first_checkpoint: Path, second_checkpoint: Path) -> float:
    first, second = (load_file(path / "state.safetensors") for path in (first_checkpoint, second_checkpoint))
    return max(float((first[key] - second[key]).abs().max()) for key in first if key.startswith("weight/"))


def main() -> None:
    _, training_flags = argparse.ArgumentParser(description=__doc__).parse_known_args()
    with (
        tempfile.TemporaryDirectory() as temporary_path,
        patch.object(preparation, "choose_strength", return_value=(1.0, {})),  # it rejects a random autoencoder
        patch.object(Accelerator, "end_training"),  # keeps the process group for the next run
    ):
        directory = Path(temporary_path)
        flags = [*write_inputs(directory, "tiny"), f"--registry={directory / 'registry'}", *FLAGS, *training_flags]
        for method, name in product(["full", "lora"], ["sharded", "resumed", "replicated"]):
            os.environ["ACCELERATE_USE_FSDP"] = str(name != "replicated").lower()
            options = [f"--output_dir={directory / method / name}", *(["--use_lora"] if method == "lora" else [])]
            if name == "resumed":
                options.append(f"--resume_from_checkpoint={directory / method / 'sharded/checkpoint-3'}")
            with suppress(MarksNotLearned):
                train_promark(parse_arguments(ProMarkConfig, flags + options))
        for method in ["full", "lora"] if torch.distributed.get_rank() == 0 else []:
            expected = directory / method / "replicated/checkpoint-6"
            for name in ("sharded/checkpoint-6", "resumed/checkpoint-6", "replicated/checkpoint-3"):
                difference = compute_weight_difference(directory / method / name, expected)
                print(f"{method}: {name} differs from replicated/checkpoint-6 by {difference:.1e}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
