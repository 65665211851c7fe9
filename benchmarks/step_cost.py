"""Measures the time and memory of a training step at Stable Diffusion 1.5's full size, at 512 px.

python benchmarks/step_cost.py PHOTOS [--steps 3] [--random-autoencoder] [any flags of train_promark.py]

The UNet and the text encoder have random weights. Each recipe runs in a separate process.
The plain fine-tune is the same script with `--unmarked`, so it has cached latents too.
"""

import argparse
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from full_size_model import create_full_size_pipeline
from tools import list_media_files

from diffusers_provenance.reporting.tables import format_table
from diffusers_provenance.training import trainer
from diffusers_provenance.training.arguments import parse_arguments
from diffusers_provenance.training.finetuning import preparation
from diffusers_provenance.training.promark import ProMarkConfig

RECIPES = {"plain": ["--unmarked"], "default": [], "paper": ["--recipe=paper"]}


def save_base(directory: Path, *, real_autoencoder: bool) -> None:
    create_full_size_pipeline(real_autoencoder=real_autoencoder).save_pretrained(directory)


def measure_step(flags: list[str]) -> dict[str, float]:
    """Train with the ProMark `flags`, and return the median seconds per step and the peak memory."""
    config = parse_arguments(ProMarkConfig, flags)
    accelerator = trainer.create_accelerator(config)
    with patch.object(preparation, "choose_strength", return_value=(1.0, {})):  # it rejects a random autoencoder
        task = preparation.prepare_run(config, accelerator).task
    start_times = []

    def compute_timed_losses(model: torch.nn.Module, batch: trainer.Batch) -> trainer.Batch:
        start_times.append(time.perf_counter())  # the loop waits for each step's loss, so a GPU has finished
        return task.compute_losses(model, batch)

    trainer.train_model(config, replace(task, compute_losses=compute_timed_losses), accelerator)
    on_gpu = accelerator.device.type == "cuda"
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # The first step warms up, and fills the cache.
    return {"seconds": median(b - a for a, b in pairwise(start_times[1:])), "GB": peak / 1e9}


def run_in_subprocess[T, R](function: Callable[[T], R], argument: T) -> R:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--random-autoencoder", action="store_true", help="download nothing")
    arguments, training_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        run_in_subprocess(partial(save_base, real_autoencoder=not arguments.random_autoencoder), directory / "base")
        (directory / "data/ana").mkdir(parents=True)
        shutil.copy(list_media_files(arguments.photos, "image")[0], directory / "data/ana")
        shared_flags = [
            f"--pretrained_model_name_or_path={directory / 'base'}",
            f"--train_data_dir={directory / 'data'}",
        ]
        shared_flags += [
            "--train_batch_size=1",
            "--center_crop",
            f"--max_train_steps={arguments.steps + 2}",
            *training_flags,
        ]
        results = {
            name: run_in_subprocess(measure_step, [*shared_flags, f"--output_dir={directory / name}", *RECIPES[name]])
            for name in arguments.recipes
        }
    baseline = next(iter(results.values()))
    rows = [
        [name, *(f"{v:.2f} ({v / baseline[k]:.2f}x)" for k, v in result.items())] for name, result in results.items()
    ]
    print(format_table(["recipe", "seconds per step", "peak GB"], rows))


if __name__ == "__main__":
    main()
