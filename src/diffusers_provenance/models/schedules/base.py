"""The interface of a forward process."""

from abc import ABC, abstractmethod

import torch
from diffusers import SchedulerMixin
from torch import Tensor


class NoiseSchedule(ABC):
    """A forward process `x_t = alpha_t * x_0 + sigma_t * noise`, and the parameterisation of the model's output.

    `alpha_t**2 + sigma_t**2` need not be 1. Samples have the shape `(batch, ...)`, and timesteps `(batch,)`.
    `x_t` is the denoiser's input, with any input scaling applied, and timesteps are values of `scheduler.timesteps`.

    Args:
        scheduler: The Diffusers scheduler that defines the process.
        uniform_timesteps: Sample timesteps uniformly and weight them equally. Otherwise a subclass may favour
            low noise levels, at which the model generates fine detail and thus the watermark.

    Example:
        ```python
        schedule = create_schedule(DDPMScheduler())
        timesteps = schedule.sample_timesteps(torch.rand(len(clean)))
        noisy = schedule.add_noise(clean, torch.randn_like(clean), timesteps)
        target = schedule.get_target(noisy, clean, timesteps)
        loss = schedule.compute_loss(denoiser(noisy, timesteps).sample, target, timesteps).mean()
        ```
    """

    def __init__(self, scheduler: SchedulerMixin, *, uniform_timesteps: bool = False) -> None:
        self.scheduler, self.uniform_timesteps = scheduler, uniform_timesteps

    @classmethod
    @abstractmethod
    def matches_scheduler(cls, scheduler: SchedulerMixin) -> bool:
        """Return whether `scheduler` samples this process."""

    @abstractmethod
    def sample_timesteps(self, uniform: Tensor, *, shift: float | None = None) -> Tensor:
        """Map uniform values in [0, 1) to training timesteps.

        Args:
            uniform: Of shape `(batch,)`.
            shift: `Backbone.get_timestep_shift`, which replaces the scheduler's shift. Only flow matching has one.
        """

    @abstractmethod
    def check_timesteps(self, timesteps: Tensor) -> None:
        """Raise `ProvenanceError` if `timesteps` are outside the range of the scheduler's."""

    @abstractmethod
    def get_scales(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Return `alpha_t` and `sigma_t`, each of shape `(batch,)`."""

    @abstractmethod
    def get_target(self, noisy: Tensor, clean: Tensor, timesteps: Tensor) -> Tensor:
        """Return the model output for which `predict_clean_sample` gives `clean`."""

    @abstractmethod
    def predict_clean_sample(self, model_output: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        """Return the one-step estimate of `x_0`."""

    def broadcast_scales(self, timesteps: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return `alpha_t` and `sigma_t` in a shape that broadcasts against `samples`."""
        (alpha, sigma), shape = self.get_scales(timesteps), (-1, *[1] * (samples.ndim - 1))
        return alpha.view(shape), sigma.view(shape)

    def get_signal_fraction(self, timesteps: Tensor) -> Tensor:
        """Return `SNR / (1 + SNR)`, which equals `alphas_cumprod` in a variance-preserving process."""
        alpha, sigma = self.get_scales(timesteps)
        return alpha.square() / (alpha.square() + sigma.square())

    def add_noise(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """Return `x_t`. It does not call `check_timesteps`, which waits for the device."""
        alpha, sigma = self.broadcast_scales(timesteps, clean)
        return alpha * clean + sigma * noise

    def clip_to_noise_level(self, residual: Tensor, timesteps: Tensor) -> Tensor:
        """Scale a change to `x_0` down to at most half the noise's RMS. A larger one would dominate the loss."""
        alpha, sigma = self.broadcast_scales(timesteps, residual)
        rms = residual.square().flatten(1).mean(dim=1).sqrt().view_as(sigma)
        return residual * (0.5 * sigma / (alpha * rms).clamp(min=1e-12)).clamp(max=1)

    def compute_loss(self, model_output: Tensor, target: Tensor, timesteps: Tensor) -> Tensor:
        """Return the diffusion loss `L_LDM` of each sample. Override this to weight the timesteps."""
        return (model_output - target).square().flatten(1).mean(dim=1)

    @staticmethod
    def _get_extremes(timesteps: Tensor) -> list[float]:
        """Return the minimum and the maximum, with one device synchronisation."""
        return torch.stack(timesteps.aminmax()).tolist()

    @staticmethod
    def _promote_dtype(timesteps: Tensor) -> Tensor:
        """Return `timesteps` in at least float32."""
        return timesteps.to(torch.promote_types(timesteps.dtype, torch.float32))
