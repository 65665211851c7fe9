"""The Accelerate training loop. It is independent of the model, the data and the loss."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from diffusers.optimization import get_scheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate
from tqdm.auto import tqdm

from ..codecs import compute_weight_fingerprint
from ..core import ProvenanceError
from ..core.cpu_contention import limit_spin_waiting
from ..runtime import copy_to_device, raise_mmap_threshold
from .accelerator import create_accelerator
from .checkpoints import (
    CheckpointState,
    delete_checkpoint,
    find_checkpoint,
    list_checkpoints,
    load_checkpoint,
    load_resumed_recipe,
    save_checkpoint,
)
from .config import TrainerConfig
from .distributed import broadcast_json, check_ranks_agree, propagate_errors
from .loss_log import LossLog
from .optimization import ModelOptimizer
from .stream import derive_seed

__all__ = ["Batch", "TrainingTask", "create_accelerator", "get_learning_rates", "load_resumed_recipe", "train_model"]

Batch = dict[str, Tensor]

# Maps a step to the score of the model at that step, where higher is better, or to `None` if training should stop.
type Validator = Callable[[int], float | None]

# A validated run's stages end at these multiples of the task's default length.
STAGE_FACTORS = (1, 2, 4, 8)
_MIN_SCORE_GAIN = 0.02
_SCORES_KEY = "validation_scores"  # in a checkpoint's tensors, once a stage has been scored
_LOGGING_INTERVAL = 10  # in steps


@dataclass(frozen=True)
class TrainingTask:
    """What a training method provides to the loop.

    Attributes:
        model: The module that is trained in place.
        learning_rates: The peak rate of each trainable parameter, by name. The other parameters are frozen.
        examples: An infinite map-style data set, indexed by the position in the training stream.
        compute_losses: Returns per-sample values. `"loss"` is minimised, and all are logged. Its first argument is a
            wrapper or a sharded copy of `model`, whose trained weights it may use only by calling it.
        epoch_size: The number of examples in an epoch.
        default_example_count: The number of examples to train on if no length is configured.
        identity: Further values that must match when a run is resumed.
        prepare_examples: Called on every rank before each stage, with the positions that the rank will train on.
        host_keys: The entries of a batch that stay on the CPU, since reading one back would wait for the device.
    """

    model: nn.Module
    learning_rates: dict[str, float]
    examples: Any
    compute_losses: Callable[[nn.Module, Batch], Batch]
    epoch_size: int
    default_example_count: int
    identity: dict[str, Any]
    prepare_examples: Callable[[range], None] | None = None
    host_keys: tuple[str, ...] = ()


def get_learning_rates(model: nn.Module, learning_rate: float | None, default: float) -> dict[str, float]:
    """Return the same rate for every parameter: `learning_rate`, or `default` if that is `None`."""
    return {name: default if learning_rate is None else learning_rate for name, _ in model.named_parameters()}


@limit_spin_waiting()
def train_model(
    config: TrainerConfig, task: TrainingTask, accelerator: Accelerator, validate: Validator | None = None
) -> int:
    """Train `task.model` in place, and return the number of optimizer steps.

    Args:
        config: The options of the loop.
        task: The model, the data and the loss.
        accelerator: The result of `create_accelerator`.
        validate: Extends a run whose length `config` does not set. The main process calls it after each stage of
            `STAGE_FACTORS` but the last, while `task.model` has the weights that training would end with. The next
            stage runs if the score improved, and restarts the learning-rate schedule.
    """
    raise_mmap_threshold()
    return _Trainer(config, task, accelerator, validate).train()


def _collate_examples(examples: Batch | list[Batch]) -> Batch:
    """A data set with `__getitems__` returns a complete batch."""
    return examples if isinstance(examples, dict) else default_collate(examples)


def _seed_generators(device: torch.device, seed: int) -> None:
    """Seed what dropout uses. `torch.manual_seed` takes half a millisecond, much of a small model's step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class _Trainer:
    def __init__(
        self, config: TrainerConfig, task: TrainingTask, accelerator: Accelerator, validate: Validator | None
    ) -> None:
        self.config, self.task, self.accelerator = config, task, accelerator
        self.batch_size = config.train_batch_size * config.gradient_accumulation_steps * accelerator.num_processes
        example_count = (config.num_train_epochs or 0) * task.epoch_size or task.default_example_count
        step_count = config.max_train_steps or math.ceil(example_count / self.batch_size)
        self.validate = None if config.max_train_steps or config.num_train_epochs else validate
        self.stage_ends = [factor * step_count for factor in STAGE_FACTORS] if self.validate else [step_count]
        self.scores: list[float] = []

        for name, parameter in task.model.train().named_parameters():
            parameter.requires_grad_(name in task.learning_rates)
        # Checkpoints omit the frozen weights, so a run must resume with the same ones.
        frozen = compute_weight_fingerprint(weight for weight in task.model.parameters() if not weight.requires_grad)
        self.recipe = config.get_recipe() | task.identity | {"total batch size": self.batch_size, "base model": frozen}
        intervals = {name: getattr(config, name) for name in ("gradient_accumulation_steps", "checkpointing_steps")}
        check_ranks_agree(accelerator, self.recipe | intervals | {"step count": self.stage_ends[-1]})
        self.model_optimizer = ModelOptimizer(task.model, task.learning_rates, config, accelerator)

    def train(self) -> int:
        config, accelerator, step = self.config, self.accelerator, self._resume()
        accelerator.init_trackers("provenance", {name: str(value) for name, value in config.get_recipe().items()})
        for stage_start, stage_end in pairwise([0, *self.stage_ends]):
            if step > stage_end:
                continue
            self._train_stage(stage_start, step, stage_end)
            step = stage_end
            if step == self.stage_ends[-1] or not self._should_extend(step):
                break
        self.model_optimizer.finish()
        accelerator.end_training()
        return step

    def _train_stage(self, stage_start: int, start: int, end: int) -> None:
        """Take the steps after `start` up to `end`, under a learning-rate schedule that begins at `stage_start`."""
        config, accelerator, optimizer = self.config, self.accelerator, self.model_optimizer.optimizer
        positions = range(start * self.batch_size + accelerator.process_index, end * self.batch_size)
        positions = positions[:: accelerator.num_processes]
        with propagate_errors(accelerator):
            if self.task.prepare_examples:
                self.task.prepare_examples(positions)
        scheduler = get_scheduler(config.lr_scheduler, optimizer, None, config.lr_warmup_steps, end - stage_start)
        get_rate_factor = scheduler.lr_lambdas[0]  # a pure function, so there is no state to save
        batches, log = self._iter_batches(positions), LossLog(accelerator, start)

        def compute_loss(model: nn.Module) -> Tensor:
            log.append(terms := self.task.compute_losses(model, next(batches)))
            return terms["loss"].mean()

        is_hidden = not accelerator.is_main_process
        with tqdm(desc="Training", initial=start, total=end, disable=is_hidden, mininterval=2) as progress:
            for step in range(start + 1, end + 1):
                _seed_generators(accelerator.device, derive_seed(step, config.seed, 100 + accelerator.process_index))
                for group in optimizer.param_groups:
                    group["lr"] = group["initial_lr"] * get_rate_factor(step - stage_start - 0.5)
                self.model_optimizer.run_step(step, compute_loss)
                should_save = step % config.checkpointing_steps == 0 or (self.validate and step == end)
                # Weights that have diverged are neither saved nor returned.
                if should_save or step in (start + 1, end) or step % _LOGGING_INTERVAL == 0:
                    log.flush(step)
                    progress.set_postfix(log.smoothed, refresh=False)
                progress.update()
                if should_save:
                    self._save_checkpoint(step)

    def _should_extend(self, step: int) -> bool:
        """Validate on the main process, and return on every rank whether the score is the best so far."""
        score = None
        with self.model_optimizer.use_final_weights(), propagate_errors(self.accelerator):
            if self.validate and self.accelerator.is_main_process:
                score = self.validate(step)
        score = broadcast_json(self.accelerator, score)
        if score is None or score < max(self.scores, default=-math.inf) + _MIN_SCORE_GAIN:
            return False
        self.scores.append(score)
        return True

    def _iter_batches(self, positions: range) -> Iterator[Batch]:
        loader = DataLoader(
            self.task.examples,
            batch_size=self.config.train_batch_size,
            sampler=positions,
            collate_fn=_collate_examples,
            num_workers=self.config.dataloader_num_workers,
            pin_memory=(device := self.accelerator.device).type == "cuda",
        )
        return (
            {name: x if name in self.task.host_keys else copy_to_device(x, device) for name, x in batch.items()}
            for batch in loader
        )

    def _save_checkpoint(self, step: int) -> None:
        tensors, scaler = self.model_optimizer.gather_state(), self.model_optimizer.scaler.state_dict()
        with propagate_errors(self.accelerator):
            if self.accelerator.is_main_process:
                state = CheckpointState(format_version=1, step=step, recipe=self.recipe, scaler=scaler)
                tensors |= {_SCORES_KEY: torch.tensor(self.scores, dtype=torch.float64)} if self.scores else {}
                save_checkpoint(Path(self.config.output_dir), state, tensors, self.config.checkpoints_total_limit)

    def _resume(self) -> int:
        """Restore the main process's checkpoint on every rank and return its step, or delete stale checkpoints."""
        accelerator, state, tensors = self.accelerator, None, dict[str, Tensor]()
        with propagate_errors(accelerator):
            if accelerator.is_main_process and (checkpoint := find_checkpoint(self.config)):
                state, tensors = load_checkpoint(checkpoint, self.recipe)
                if state.step > self.stage_ends[-1]:
                    raise ProvenanceError(f"{checkpoint} is already past the {self.stage_ends[-1]:,} steps requested")
            elif accelerator.is_main_process:
                for stale in list_checkpoints(Path(self.config.output_dir)):
                    delete_checkpoint(stale)
        if (fields := broadcast_json(accelerator, state and state.model_dump())) is None:
            return 0
        state = CheckpointState(**fields)
        self.model_optimizer.load_state(tensors)
        self.model_optimizer.scaler.load_state_dict(state.scaler)
        self.scores = broadcast_json(accelerator, tensors[_SCORES_KEY].tolist() if _SCORES_KEY in tensors else [])
        return state.step
