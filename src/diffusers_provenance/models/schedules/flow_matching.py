"""Rectified flow, the forward process of FLUX, Stable Diffusion 3, Qwen-Image, Sana and ACE-Step."""

from typing import override

from diffusers import SchedulerMixin
from torch import Tensor

from ...core import ProvenanceError
from .base import NoiseSchedule

# Before the shift, `sigma_t = u**_SIGMA_EXPONENT`. This gives about the SNRs of `VariancePreservingSchedule`.
_SIGMA_EXPONENT = 1.5
_CONTINUOUS_LEVEL_COUNT = 1000  # sets the smallest sigma of a scheduler with `T = 1`, whose timesteps are sigmas


class FlowMatchingSchedule(NoiseSchedule):
    """The process with `sigma_t = t / T` and `alpha_t = 1 - sigma_t`, whose model predicts `noise - x_0`.

    Timesteps are floats in `(0, T]`, as in `scheduler.timesteps`. They include the shift, which thus affects only
    `sample_timesteps`.
    """

    def __init__(self, scheduler: SchedulerMixin, *, uniform_timesteps: bool = False) -> None:
        super().__init__(scheduler, uniform_timesteps=uniform_timesteps)
        config = scheduler.config
        if config.get("invert_sigmas"):
            raise ProvenanceError("cannot train with a flow-matching scheduler that has invert_sigmas=True")
        # Only the multistep schedulers, which have `use_flow_sigmas`, read `prediction_type`.
        if config.get("use_flow_sigmas") and (prediction_type := config.prediction_type) != "flow_prediction":
            raise ProvenanceError(f"use_flow_sigmas needs prediction_type 'flow_prediction', got {prediction_type!r}")
        self.timestep_count: int = config.num_train_timesteps
        static_shift = config.flow_shift if hasattr(scheduler, "alphas_cumprod") else config.shift
        self.default_shift: float = 1.0 if config.get("use_dynamic_shifting") else static_shift
        self._is_scale_confirmed = self.timestep_count == 1

    @classmethod
    @override
    def matches_scheduler(cls, scheduler: SchedulerMixin) -> bool:
        # `from_config` keeps another scheduler's settings in `config`, so a setting alone does not identify a class.
        if hasattr(scheduler, "alphas_cumprod"):
            return bool(scheduler.config.get("use_flow_sigmas"))
        return any(base.__name__.startswith("FlowMatch") for base in type(scheduler).__mro__)

    @override
    def sample_timesteps(self, uniform: Tensor, *, shift: float | None = None) -> Tensor:
        shift, fraction = shift or self.default_shift, uniform if self.uniform_timesteps else uniform**_SIGMA_EXPONENT
        level_count = _CONTINUOUS_LEVEL_COUNT if self.timestep_count == 1 else self.timestep_count
        sigma = fraction + (1 - fraction) / level_count
        return (self.timestep_count * shift * sigma / (1 + (shift - 1) * sigma)).clamp(max=self.timestep_count).float()

    @override
    def check_timesteps(self, timesteps: Tensor) -> None:
        minimum, maximum = self._get_extremes(timesteps)
        # A timestep below 1 is valid but rare, so it indicates sigmas only until a larger one has occurred.
        self._is_scale_confirmed |= maximum >= 1
        if not (minimum > 0 and maximum <= self.timestep_count and self._is_scale_confirmed):
            expected = f"values of scheduler.timesteps, in (0, {self.timestep_count}] and not scaled to [0, 1]"
            raise ProvenanceError(f"timesteps must be {expected}, got {minimum:g} to {maximum:g}")

    @override
    def get_scales(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        sigma = self._promote_dtype(timesteps) / self.timestep_count
        return 1 - sigma, sigma

    @override
    def get_target(self, noisy: Tensor, clean: Tensor, timesteps: Tensor) -> Tensor:
        return (noisy - clean) / self.broadcast_scales(timesteps, clean)[1]

    @override
    def predict_clean_sample(self, model_output: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        return noisy - self.broadcast_scales(timesteps, noisy)[1] * model_output
