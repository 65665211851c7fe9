"""The loop and its checkpoints, on a UNet too small to learn a watermark."""

import math
import re
import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from diffusers_provenance import ProvenanceError
from diffusers_provenance.training import trainer
from diffusers_provenance.training.config import TrainerConfig
from diffusers_provenance.training.promark import main

from ..helpers.images import create_image_registry, create_tiny_pipeline
from ..helpers.training import FAILURE, USAGE_ERROR, assert_fails, assert_not_learned, load_weights

SCRIPT = Path(__file__).parents[2] / "train_scripts" / "train_promark.py"
# A GPU sums in no fixed order, and convolves with fewer bits.
GPU_TOLERANCE = 1e-4 if torch.cuda.is_available() else 0


@pytest.mark.parametrize("use_ema", [None, False])
def test_the_result_is_the_moving_average_of_the_weights(use_ema, tmp_path):
    model, history = nn.Linear(1, 1, bias=False), []
    nn.init.zeros_(model.weight)

    def compute_losses(model, batch):
        history.append(model.weight.item())
        return {"loss": -model(batch["x"])}

    # With a constant gradient, each Adam step equals the learning rate.
    config = TrainerConfig(output_dir=str(tmp_path), max_train_steps=40, lr_scheduler="constant", use_ema=use_ema)
    task = trainer.TrainingTask(model, {"weight": 1.0}, [{"x": torch.ones(1)}] * 160, compute_losses, 1, 0, {})
    assert trainer.train_model(config, task, trainer.create_accelerator(config)) == 40
    assert history == pytest.approx(range(40), abs=1e-3)
    average = 0
    for step in range(1, 41):
        average += min(1, 15 / step) * (step - average)
    assert model.weight.item() == pytest.approx(average if use_ema is None else 40, abs=1e-3)


def test_an_earlier_run_is_neither_overwritten_nor_resumed_with_other_options(flags, tmp_path):
    assert main(flags(checkpointing_steps=1, unmarked=True)) == 0
    assert sorted(path.name for path in (tmp_path / "model").glob("check*")) == ["checkpoint-3", "checkpoint-4"]
    create_image_registry(seed=1).save_pretrained(tmp_path / "other")
    for changes, pattern in [
        ({}, "already has a model or a run"),
        ({"resume_from_checkpoint": "latest", "alpha": 3}, "its alpha was None"),
        ({"resume_from_checkpoint": "latest", "registry": tmp_path / "other"}, "its key was"),
        ({"resume_from_checkpoint": "latest", "max_train_steps": 3}, "already past the 3 steps"),
    ]:
        assert_fails(main, flags(unmarked=True, **changes), USAGE_ERROR, pattern)
    assert main(flags(overwrite_output_dir=True, unmarked=True, max_train_steps=1)) == 0
    assert not list((tmp_path / "model").glob("check*"))


@contextmanager
def limit_file_size(byte_count):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.usefixtures("capsys")  # which captures in memory, where the file size limit does not apply
def test_a_failed_write_is_named_and_keeps_earlier_results(flags, tmp_path):
    output_directory, options = tmp_path / "model", {"unmarked": True, "max_train_steps": 2}

    def read_files():
        return {file: file.read_bytes() for file in output_directory.rglob("*") if file.is_file()}

    assert main(flags(checkpointing_steps=1, **options)) == 0
    expected_files, options["resume_from_checkpoint"] = read_files(), output_directory / "checkpoint-1"
    for interval, path in [(1, output_directory / "checkpoint-2"), (9, output_directory)]:
        pattern = f"cannot write {re.escape(str(path))}: .*too large"
        with limit_file_size(20_000):
            assert_fails(main, flags(checkpointing_steps=interval, **options), FAILURE, pattern)
        assert read_files() == expected_files
    assert main(flags(checkpointing_steps=1, **options)) == 0
    assert [path.name for path in sorted(output_directory.glob("*checkpoint*"))] == ["checkpoint-1", "checkpoint-2"]


@pytest.fixture
def resumable_flags(flags, tmp_path):
    """The moving average differs from the weights only after 15 steps, and dropout uses the global generator."""
    create_tiny_pipeline(dropout=0.1).save_pretrained(tmp_path / "base")
    options = {"pretrained_model_name_or_path": tmp_path / "base", "mark_strength": 1, "train_batch_size": 1}
    return partial(flags, max_train_steps=20, checkpointing_steps=17, concepts="hills,towers", **options)


def assert_resumes_exactly(flags, directory):
    assert [path.name for path in (directory / "stopped").iterdir()] == ["checkpoint-17"]
    assert_not_learned(main, flags("stopped", resume_from_checkpoint="latest"))
    assert_not_learned(main, flags("uninterrupted"))
    actual, expected = load_weights(directory / "stopped"), load_weights(directory / "uninterrupted")
    torch.testing.assert_close(actual, expected, rtol=0, atol=GPU_TOLERANCE)


def test_a_killed_run_resumes_exactly(resumable_flags, tmp_path):
    # The schedule is constant, so the killed run can be too long to finish first.
    flags = partial(resumable_flags, lr_scheduler="constant")
    with subprocess.Popen([sys.executable, SCRIPT, *flags("stopped", max_train_steps=1000)]) as process:
        while process.poll() is None and not (tmp_path / "stopped/checkpoint-17").exists():
            time.sleep(0.01)
        process.kill()
    assert_resumes_exactly(flags, tmp_path)


def test_ctrl_c_says_how_to_resume_and_a_lora_resumes_exactly(resumable_flags, tmp_path, capsys, monkeypatch):
    flags, save_checkpoint = partial(resumable_flags, use_lora=True, rank=2), trainer.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_checkpoint", save_and_interrupt)
        assert main(flags("stopped")) == 130
    assert "checkpoint-17, run the same command with --resume_from_checkpoint latest" in capsys.readouterr().err
    assert_resumes_exactly(flags, tmp_path)


def test_divergence_names_its_step_and_is_not_checkpointed(tmp_path):
    examples = [{"x": torch.tensor([math.nan if step == 6 else 1.0])} for step in range(1, 21)]
    task = trainer.TrainingTask(
        nn.Linear(1, 1), {"weight": 1.0}, examples, lambda model, batch: {"loss": model(batch["x"])}, 1, 0, {}
    )
    config = TrainerConfig(output_dir=str(tmp_path), max_train_steps=20, train_batch_size=1, checkpointing_steps=4)
    with pytest.raises(ProvenanceError, match="the loss became nan at step 6"):
        trainer.train_model(config, task, trainer.create_accelerator(config))
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-4"]


def test_a_tracker_gets_the_mean_loss_of_every_step(tmp_path):
    examples = [{"x": torch.tensor([float(position)])} for position in range(52)]
    task = trainer.TrainingTask(
        nn.Linear(1, 1), {"weight": 1.0}, examples, lambda model, x: {"loss": model(x["x"]), "x": x["x"]}, 1, 0, {}
    )
    split = {"train_batch_size": 2, "gradient_accumulation_steps": 2}
    config = TrainerConfig(output_dir=str(tmp_path), max_train_steps=13, **split)
    (accelerator := trainer.create_accelerator(config)).log = Mock()
    trainer.train_model(config, task, accelerator)
    logged = [(call.kwargs["step"], call.args[0]["x"]) for call in accelerator.log.call_args_list]
    assert logged == [(step, 4 * step - 2.5) for step in range(1, 14)]


def test_a_checkpoint_of_another_shape_is_refused(tmp_path):
    def train(width):
        examples, rates = [{"x": torch.ones(width)}] * 8, {"weight": 1.0}
        model = nn.Linear(width, 1, bias=False)
        task = trainer.TrainingTask(model, rates, examples, lambda model, batch: {"loss": model(batch["x"])}, 1, 0, {})
        trainer.train_model(config, task, trainer.create_accelerator(config))

    config = TrainerConfig(
        output_dir=str(tmp_path), max_train_steps=2, checkpointing_steps=1, resume_from_checkpoint="latest"
    )
    train(1)
    with pytest.raises(ProvenanceError, match="does not fit this model: average/weight"):
        train(2)
