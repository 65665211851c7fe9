"""A model's trainable weights with their optimizer and their moving average, replicated or sharded over the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..core import ProvenanceError
from ..runtime import CPU
from .config import TrainerConfig
from .distributed import broadcast_json, propagate_errors
from .sharding import copy_from_main_process, create_sharded_copy, gather_tensor, is_fsdp_requested

LARGE_PARAMETER_COUNT = 100_000_000
_AVERAGING_FACTOR = 15  # so the average covers about the last tenth of the steps so far


class ModelOptimizer:
    """Trains the parameters that `learning_rates` names. Every rank must call each method, in the same order.

    Args:
        model: Only those parameters may require gradients. It has the result after `finish`.
        learning_rates: The peak rate of each trainable parameter, by name.
        config: The options of the optimizer.
        accelerator: The run's process group.

    Attributes:
        scaler: The gradient scaler, which is enabled for float16 only.
    """

    def __init__(
        self, model: nn.Module, learning_rates: dict[str, float], config: TrainerConfig, accelerator: Accelerator
    ) -> None:
        self._model, self._config, self._accelerator = model, config, accelerator
        self._is_sharded = is_fsdp_requested() and torch.distributed.is_initialized()
        trained = create_sharded_copy(model, accelerator) if self._is_sharded else model.to(accelerator.device)
        self._parameters = {name: weight for name, weight in trained.named_parameters() if name in learning_rates}
        if self._is_sharded:  # as DDP does
            for name, parameter in self._parameters.items():
                copy_from_main_process(parameter, model.get_parameter(name) if accelerator.is_main_process else None)
        # `evaluation_mode` only omits Accelerate's own DDP or FSDP wrapper.
        self._wrapper = accelerator.prepare_model(trained, device_placement=False, evaluation_mode=self._is_sharded)
        self.scaler = accelerator.scaler or torch.amp.GradScaler(enabled=False)

        groups = [
            {"params": [x for name, x in self._parameters.items() if learning_rates[name] == rate], "lr": rate}
            for rate in sorted(set(learning_rates.values()))
        ]
        betas, decay = (config.adam_beta1, config.adam_beta2), config.adam_weight_decay
        self.optimizer = torch.optim.AdamW(groups, betas=betas, eps=config.adam_epsilon, weight_decay=decay, fused=True)
        is_small = sum(map(Tensor.numel, self._parameters.values())) < LARGE_PARAMETER_COUNT
        use_ema = is_small if config.use_ema is None else config.use_ema
        self._averages = {name: weight.detach().clone() for name, weight in self._parameters.items()} if use_ema else {}

    def run_step(self, step: int, compute_loss: Callable[[nn.Module], Tensor]) -> None:
        """Take optimizer step number `step`, counted from 1, with one call of `compute_loss` for each forward pass."""
        pass_count, scaler = self._config.gradient_accumulation_steps, self.scaler
        for pass_index in range(pass_count):
            # Without synchronisation, FSDP would keep the whole gradient on each rank.
            should_sync = self._is_sharded or pass_index == pass_count - 1
            with nullcontext() if should_sync else self._accelerator.no_sync(self._wrapper):
                loss = compute_loss(self._wrapper)
                scaler.scale(loss / pass_count if pass_count > 1 else loss).backward()
        parameters = list(self._parameters.values())
        if self._config.max_grad_norm:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(parameters, self._config.max_grad_norm)
        scaler.step(self.optimizer)
        scaler.update()
        self.optimizer.zero_grad()
        if self._averages:
            update_averages = get_ema_multi_avg_fn(max(0.0, 1 - _AVERAGING_FACTOR / step))
            update_averages(list(self._averages.values()), parameters, None)

    @contextmanager
    def use_final_weights(self) -> Iterator[None]:
        """Within the block, the model is as it would be after `finish`."""
        self._expose_final_weights()
        try:
            yield
        finally:
            if self._is_sharded:
                self._model.to(CPU)
            else:
                self._swap_averages()
            self._model.train()

    def finish(self) -> None:
        """Give the model its final weights, which are the averages if there are any, in evaluation mode."""
        self.optimizer.state.clear()  # makes room for the gathered weights
        self._expose_final_weights()
        self._accelerator.unwrap_model(self._wrapper, keep_fp32_wrapper=False)

    @torch.no_grad()
    def _expose_final_weights(self) -> None:
        self._model.eval()
        if not self._is_sharded:
            self._swap_averages()
            return
        for name, weight in (self._averages or self._parameters).items():
            self._model.get_parameter(name).copy_(gather_tensor(weight))
        if self._accelerator.is_main_process:
            self._model.to(self._accelerator.device)

    def _swap_averages(self) -> None:
        for name, average in self._averages.items():
            parameter = self._parameters[name]
            parameter.data, average.data = average.data, parameter.data

    def gather_state(self) -> dict[str, Tensor]:
        """Return a checkpoint's tensors on the main process's CPU, and nothing on the other ranks."""
        tensors: dict[str, Tensor] = {}
        for key, tensor in self._get_live_tensors().items():
            full = gather_tensor(tensor)
            tensors |= {key: full.cpu()} if self._accelerator.is_main_process else {}
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """Restore every rank from the main process's `tensors`, one at a time.

        Raises:
            ProvenanceError: A tensor is missing or has another shape.
        """
        accelerator = self._accelerator
        for name in broadcast_json(accelerator, [name for name in self._parameters if f"step/{name}" in tensors]):
            parameter = self._parameters[name]
            moments = {slot: torch.empty_like(parameter) for slot in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = moments | {"step": torch.zeros((), device=parameter.device)}
        targets = self._get_live_tensors()
        with propagate_errors(accelerator):
            for key, target in targets.items() if accelerator.is_main_process else ():
                if key not in tensors or tensors[key].shape != target.shape:
                    finding = f"{key} is missing or has another shape"
                    raise ProvenanceError(f"the checkpoint does not fit this model: {finding}")
        for key, target in targets.items():
            copy_from_main_process(target, tensors.get(key))

    def _get_live_tensors(self) -> dict[str, Tensor]:
        """Return the weights, their averages and the optimizer's state, under their checkpoint keys."""
        tensors = {f"average/{name}": average for name, average in self._averages.items()}
        for name, parameter in self._parameters.items():
            slots = {"weight": parameter.detach(), **self.optimizer.state[parameter]}
            tensors |= {f"{slot}/{name}": tensor for slot, tensor in slots.items()}
        return tensors
