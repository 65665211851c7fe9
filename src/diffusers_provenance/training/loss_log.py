"""Collects the losses on the device, and reads several steps at once: each read waits for the device and all ranks."""

import math

import torch
from accelerate import Accelerator
from torch import Tensor

from ..core import ProvenanceError

_SMOOTHING_FACTOR = 0.95


class LossLog:
    """Sends each step's mean loss terms to the trackers, and detects divergence.

    Args:
        accelerator: The run's process group and trackers.
        step: The number of steps before the first one that is logged.

    Attributes:
        smoothed: The moving average of each term, up to the last `flush`.
    """

    def __init__(self, accelerator: Accelerator, step: int) -> None:
        self._accelerator, self._step = accelerator, step
        self._passes: list[dict[str, Tensor]] = []
        self.smoothed: dict[str, float] = {}

    def append(self, terms: dict[str, Tensor]) -> None:
        """Record the per-sample terms of one forward pass."""
        self._passes.append({name: term.detach() for name, term in terms.items()})

    def flush(self, step: int) -> None:
        """Log the steps up to `step`, averaged over their passes and the ranks. Every rank must call this.

        Raises:
            ProvenanceError: The loss of one of these steps is not finite.
        """
        names, steps = list(self._passes[0]), range(self._step + 1, step + 1)
        columns = [torch.stack([terms[name] for terms in self._passes]).view(len(steps), -1) for name in names]
        means = self._accelerator.reduce(torch.stack([x.float().mean(dim=1) for x in columns], dim=1), "mean")
        self._passes, self._step = [], step
        for logged_step, row in zip(steps, means.tolist(), strict=True):
            logs = dict(zip(names, row, strict=True))
            if not math.isfinite(logs["loss"]):
                raise ProvenanceError(f"the loss became {logs['loss']} at step {logged_step}: lower the learning rates")
            self._accelerator.log(logs, step=logged_step)
            for name, value in logs.items():
                self.smoothed[name] = value + _SMOOTHING_FACTOR * (self.smoothed.get(name, value) - value)
