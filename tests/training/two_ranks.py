"""Runs under `accelerate launch`: each rank works in its own directory, as on machines without a shared disk."""

import contextlib
import gc
import io
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from random import Random
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch.distributed.tensor import DTensor

from diffusers_provenance import Registry
from diffusers_provenance.codecs import polytope
from diffusers_provenance.core import keys
from diffusers_provenance.training import optimization, trainer
from diffusers_provenance.training.config import TrainerConfig
from diffusers_provenance.training.registries import broadcast_registry


def train_extended_run(directory):
    """Train a weight of 6 x 1 for a default length of 2 steps, and return what this rank observed."""
    config, scores, validated = TrainerConfig(output_dir=directory), {2: 0.0, 4: 0.5, 8: None}, {}
    torch.manual_seed(int(os.environ["RANK"]))  # the initial weights must come from the main process
    model, local_sizes = torch.nn.Linear(1, 6, bias=False), set()

    def compute_losses(wrapper, batch):
        (weight,) = wrapper.parameters()
        local_sizes.add((weight.to_local() if isinstance(weight, DTensor) else weight).numel())
        return {"loss": wrapper(batch["x"]).sum(dim=1)}

    def validate(step):
        validated[step] = model(torch.ones(1)).tolist()
        return scores[step]

    task = trainer.TrainingTask(model, {"weight": 1.0}, [{"x": torch.ones(1)}] * 128, compute_losses, 1, 16, {})
    step_count = trainer.train_model(config, task, trainer.create_accelerator(config), validate)
    weights = model.weight.flatten().tolist()
    return {"step_count": step_count, "validated": validated, "local_sizes": [*local_sizes], "weights": weights}


def run_plan(plan):
    results = {}
    for name, use_fsdp in [("extended with FSDP", True), ("extended", False)]:
        os.environ["ACCELERATE_USE_FSDP"] = str(use_fsdp).lower()
        results[name] = train_extended_run(name)
    for name, (method, use_fsdp, arguments) in plan["runs"].items():
        os.environ["ACCELERATE_USE_FSDP"] = str(use_fsdp).lower()
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            status = import_module(f"diffusers_provenance.training.{method}").main(arguments)
        results[name] = {"status": status, "stderr": stderr.getvalue()}
    os.environ["ACCELERATE_USE_FSDP"] = "false"
    accelerator = Accelerator()
    for directory, marked_file in plan["registries"].items():
        registry = Registry.from_pretrained(directory) if accelerator.is_main_process else None
        result = broadcast_registry(accelerator, registry).attribute(marked_file)
        results[directory] = {"concepts": [match.name for match in result.concepts], "p_value": result.p_value}
    return results


if __name__ == "__main__":
    plan_file = Path(sys.argv[1])
    os.chdir(plan_file.parent / f"rank{os.environ['RANK']}")
    # New secrets are reproducible, and differ between the ranks, so that a missing broadcast is still detected.
    random_bytes = Random(os.environ["RANK"]).randbytes
    keys.secrets = SimpleNamespace(token_bytes=random_bytes)
    polytope.secrets = SimpleNamespace(token_hex=lambda byte_count: random_bytes(byte_count).hex())
    Accelerator.end_training = lambda _: None  # keeps the process group for the next run
    plan = json.loads(plan_file.read_text())
    optimization._AVERAGING_FACTOR = plan["averaging_factor"]
    gc.freeze()  # a run collects garbage several times
    results = run_plan(plan)
    (plan_file.parent / f"results{os.environ['RANK']}.json").write_text(json.dumps(results))
