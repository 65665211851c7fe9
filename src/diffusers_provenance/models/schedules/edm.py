"""The forward process and preconditioning of Karras et al. (2022), "EDM", which Playground 2.5 uses."""

import math
from typing import override

import torch
from diffusers import SchedulerMixin
from torch import Tensor

from ...core import ProvenanceError
from .base import NoiseSchedule

# The distribution of `log(sigma / sigma_data)` in the paper, where `P_mean = -1.2` and `sigma_data = 0.5`.
_LOG_SIGMA_MEAN, _LOG_SIGMA_STD = -1.2 - math.log(0.5), 1.2
_ANGLE_EXPONENT = 1.5  # favours low noise levels, as the other schedules do
_OUTPUT_SIGNS = {"epsilon": 1, "v_prediction": -1}  # of `c_out`
_TIMESTEP_TOLERANCE = 0.02  # covers rounding to bfloat16


class EDMSchedule(NoiseSchedule):
    """The process `x_t = c_in * (x_0 + sigma * noise)`, whose timesteps are `c_noise`, as in `scheduler.timesteps`.

    `x_t` includes `c_in`, and the target is the network's raw output. A training loop must therefore call neither
    `precondition_inputs` nor `precondition_outputs`. The mean squared error of that output is the paper's loss.
    """

    def __init__(self, scheduler: SchedulerMixin, *, uniform_timesteps: bool = False) -> None:
        super().__init__(scheduler, uniform_timesteps=uniform_timesteps)
        config = scheduler.config
        if config.prediction_type not in _OUTPUT_SIGNS:
            raise ProvenanceError(f"cannot train an EDM model whose prediction type is {config.prediction_type!r}")
        self.sigma_data, self._output_sign = float(config.sigma_data), _OUTPUT_SIGNS[config.prediction_type]
        self.sigma_range = float(config.sigma_min), float(config.sigma_max)
        self._timestep_range = scheduler.precondition_noise(torch.tensor(self.sigma_range)).tolist()

    @classmethod
    @override
    def matches_scheduler(cls, scheduler: SchedulerMixin) -> bool:
        return hasattr(scheduler, "precondition_noise")

    @override
    def sample_timesteps(self, uniform: Tensor, *, shift: float | None = None) -> Tensor:
        minimum, maximum = self.sigma_range
        if self.uniform_timesteps:
            sigma = minimum * (maximum / minimum) ** uniform
        else:
            sigma = self.sigma_data * (_LOG_SIGMA_MEAN + _LOG_SIGMA_STD * torch.special.ndtri(uniform)).exp()
        return self.scheduler.precondition_noise(sigma.clamp(minimum, maximum)).float()

    @override
    def check_timesteps(self, timesteps: Tensor) -> None:
        (minimum, maximum), (lower, upper) = self._get_extremes(timesteps), self._timestep_range
        if not (lower - _TIMESTEP_TOLERANCE <= minimum and maximum <= upper + _TIMESTEP_TOLERANCE):
            expected = f"values of scheduler.timesteps, in [{lower:.3g}, {upper:.3g}], and not indices or sigmas"
            raise ProvenanceError(f"timesteps must be {expected}, got {minimum:g} to {maximum:g}")

    def get_sigmas(self, timesteps: Tensor) -> Tensor:
        """Return the noise's standard deviation before `c_in` scales it: the inverse of `precondition_noise`."""
        return (4 * self._promote_dtype(timesteps)).exp()

    @override
    def get_scales(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        sigma = self.get_sigmas(timesteps)
        c_in = (sigma.square() + self.sigma_data**2).rsqrt()
        return c_in, c_in * sigma

    @override
    def get_target(self, noisy: Tensor, clean: Tensor, timesteps: Tensor) -> Tensor:
        skip_scale, c_out = self._get_output_scales(timesteps, noisy)
        return (clean - skip_scale * noisy) / c_out

    @override
    def predict_clean_sample(self, model_output: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        skip_scale, c_out = self._get_output_scales(timesteps, noisy)
        return skip_scale * noisy + c_out * model_output

    def _get_output_scales(self, timesteps: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return `c_skip / c_in` and `c_out`."""
        alpha, sigma = self.broadcast_scales(timesteps, samples)
        return self.sigma_data**2 * alpha, self._output_sign * self.sigma_data * sigma


class CosineEDMSchedule(EDMSchedule):
    """Stable Audio's variant, of `CosineDPMSolverMultistepScheduler`, where `c_noise = atan(sigma) * 2 / pi`."""

    @classmethod
    @override
    def matches_scheduler(cls, scheduler: SchedulerMixin) -> bool:
        # By name, because the class can be imported only if torchsde is installed.
        return any(base.__name__ == "CosineDPMSolverMultistepScheduler" for base in type(scheduler).__mro__)

    @override
    def sample_timesteps(self, uniform: Tensor, *, shift: float | None = None) -> Tensor:
        """Sample `c_noise` itself, as Stable Audio's training does. EDM's log-normal omits its high sigmas."""
        lower, upper = self._timestep_range
        return (lower + (upper - lower) * (uniform if self.uniform_timesteps else uniform**_ANGLE_EXPONENT)).float()

    @override
    def get_sigmas(self, timesteps: Tensor) -> Tensor:
        return (self._promote_dtype(timesteps).clamp(max=self._timestep_range[1]) * math.pi / 2).tan()
