"""DDPM's forward process, with epsilon, v or sample prediction."""

from typing import override

import torch
from diffusers import SchedulerMixin
from torch import Tensor

from ...core import ProvenanceError
from .base import NoiseSchedule

# For a new model. The process ends in pure noise, and sampling starts at the last timestep.
DEFAULT_SCHEDULER_CONFIG = {
    "beta_schedule": "squaredcos_cap_v2",
    "prediction_type": "v_prediction",
    "timestep_spacing": "trailing",
}
# Timesteps are `T * u**_TIMESTEP_EXPONENT`: fine detail, and thus the watermark, is generated at low noise.
_TIMESTEP_EXPONENT = 2.5
# At high noise an error in epsilon becomes a colour cast, so its weight rises up to this value.
_MAX_EPSILON_WEIGHT = 10.0
# Scales the loss on x_0 to the magnitude of the other two, so that one watermark loss weight suits all three.
_SAMPLE_WEIGHT = 5.0


class VariancePreservingSchedule(NoiseSchedule):
    """The discrete process with `alpha_t**2 = alphas_cumprod[t]` and `alpha_t**2 + sigma_t**2 = 1`.

    Timesteps are integers, or floats as in `EulerDiscreteScheduler`, between which `alphas_cumprod` is interpolated.
    """

    def __init__(self, scheduler: SchedulerMixin, *, uniform_timesteps: bool = False) -> None:
        super().__init__(scheduler, uniform_timesteps=uniform_timesteps)
        if not self.matches_scheduler(scheduler):
            reason = "it needs alphas_cumprod, without use_flow_sigmas"
            raise ProvenanceError(f"{type(scheduler).__name__} is not variance-preserving: {reason}")
        self.alphas_cumprod: Tensor = scheduler.alphas_cumprod
        self._tables: dict[torch.device, Tensor] = {}  # a copy to a GPU waits for its queued work
        self.prediction_type: str = scheduler.config.get("prediction_type", "epsilon")
        if self.prediction_type not in ("epsilon", "v_prediction", "sample"):
            raise ProvenanceError(f"cannot train a model whose prediction type is {self.prediction_type!r}")
        if scheduler.config.get("timestep_type") == "continuous" and self.prediction_type == "v_prediction":
            raise ProvenanceError("cannot train with timestep_type 'continuous': use an EDMEulerScheduler")
        if self.prediction_type == "epsilon" and self.alphas_cumprod[-1] <= 0:
            raise ProvenanceError("a schedule with zero terminal SNR needs v_prediction, not epsilon")

    @classmethod
    @override
    def matches_scheduler(cls, scheduler: SchedulerMixin) -> bool:
        return hasattr(scheduler, "alphas_cumprod") and not scheduler.config.get("use_flow_sigmas")

    @override
    def sample_timesteps(self, uniform: Tensor, *, shift: float | None = None) -> Tensor:
        count, fraction = len(self.alphas_cumprod), uniform if self.uniform_timesteps else uniform**_TIMESTEP_EXPONENT
        return (count * fraction).long().clamp(max=count - 1)

    @override
    def check_timesteps(self, timesteps: Tensor) -> None:
        (minimum, maximum), last = self._get_extremes(timesteps), len(self.alphas_cumprod) - 1
        if not 0 <= minimum <= maximum <= last:
            raise ProvenanceError(f"timesteps must be in [0, {last}], got {minimum:g} to {maximum:g}")

    @override
    def get_signal_fraction(self, timesteps: Tensor) -> Tensor:
        if (table := self._tables.get(timesteps.device)) is None:
            table = self._tables[timesteps.device] = self.alphas_cumprod.to(timesteps.device)
        if not timesteps.is_floating_point():
            return table[timesteps]
        return table[timesteps.long()].lerp(table[timesteps.ceil().long()], timesteps.frac().to(table.dtype))

    @override
    def get_scales(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        alpha_cumprod = self.get_signal_fraction(timesteps)
        return alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()

    @override
    def get_target(self, noisy: Tensor, clean: Tensor, timesteps: Tensor) -> Tensor:
        alpha, sigma = self.broadcast_scales(timesteps, clean)
        if self.prediction_type == "epsilon":
            return (noisy - alpha * clean) / sigma
        return (alpha * noisy - clean) / sigma if self.prediction_type == "v_prediction" else clean

    @override
    def predict_clean_sample(self, model_output: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        alpha, sigma = self.broadcast_scales(timesteps, noisy)
        if self.prediction_type == "epsilon":
            return (noisy - sigma * model_output) / alpha
        return alpha * noisy - sigma * model_output if self.prediction_type == "v_prediction" else model_output

    @override
    def compute_loss(self, model_output: Tensor, target: Tensor, timesteps: Tensor) -> Tensor:
        error = super().compute_loss(model_output, target, timesteps)
        if self.prediction_type == "epsilon" and not self.uniform_timesteps:
            return error * (1 / self.get_signal_fraction(timesteps)).clamp(max=_MAX_EPSILON_WEIGHT)
        return error * _SAMPLE_WEIGHT if self.prediction_type == "sample" else error
