"""Times training while other processes keep the cores busy.

python benchmarks/busy_cores.py [--busy 0 2] [--seconds 5]

It trains the quickstart's UNet with all threads, with one thread, and with OpenMP's own spin-waiting.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch

import torch

from diffusers_provenance.quickstart.run import create_image_pipeline
from diffusers_provenance.reporting.tables import format_table
from diffusers_provenance.training import trainer
from diffusers_provenance.training.config import TrainerConfig

MAX_STEP_COUNT, BATCH_SIZE = 10_000, 8


@contextmanager
def run_busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def measure_step_rate(seconds: float, thread_count: int, environment: dict[str, str]) -> float:
    """Return the steps per second after the first step."""
    model, times = create_image_pipeline().unet.to(memory_format=torch.channels_last), []

    def compute_losses(model: torch.nn.Module, batch: trainer.Batch) -> trainer.Batch:
        times.append(time.perf_counter())
        if len(times) > 2 and times[-1] > times[1] + seconds:
            raise TimeoutError
        return {"loss": model(batch["sample"], 0).sample.square().mean(dim=(1, 2, 3))}

    examples = [{"sample": torch.randn(3, 32, 32)}] * MAX_STEP_COUNT * BATCH_SIZE
    task = trainer.TrainingTask(
        model, trainer.get_learning_rates(model, None, 1e-5), examples, compute_losses, 1, 1, {}
    )
    torch.set_num_threads(thread_count)
    environment = {"OMP_NUM_THREADS": str(thread_count)} | environment
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, environment), suppress(TimeoutError):
        config = TrainerConfig(output_dir=directory, max_train_steps=MAX_STEP_COUNT, train_batch_size=BATCH_SIZE)
        trainer.train_model(config, task, trainer.create_accelerator(config))
    return (len(times) - 2) / (times[-1] - times[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    core_count = os.process_cpu_count() or 1
    parser.add_argument("--busy", type=int, nargs="+", default=[0, core_count // 2, core_count], help="process counts")
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    # OpenMP has read its variables already, so this one only disables `limit_spin_waiting`.
    settings = {
        "default": (core_count, {}),
        "one thread": (1, {}),
        "spin-waiting": (core_count, {"GOMP_SPINCOUNT": ""}),
    }
    rows = []
    for count in arguments.busy:
        with run_busy_processes(count):
            rows.append([str(count), *(f"{measure_step_rate(arguments.seconds, *x):.2f}" for x in settings.values())])
    print(format_table(["busy processes", *settings], rows, f"Steps per second on {core_count} cores"))


if __name__ == "__main__":
    main()
