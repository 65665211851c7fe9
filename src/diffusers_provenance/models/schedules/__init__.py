"""Noise schedules. To add one, subclass `NoiseSchedule` in a new module and list it in `SCHEDULE_CLASSES`."""

from diffusers import SchedulerMixin

from ...core import ProvenanceError
from .base import NoiseSchedule
from .edm import CosineEDMSchedule, EDMSchedule
from .flow_matching import FlowMatchingSchedule
from .variance_preserving import DEFAULT_SCHEDULER_CONFIG, VariancePreservingSchedule

# The first class whose `matches_scheduler` is true is used.
SCHEDULE_CLASSES: list[type[NoiseSchedule]] = [
    VariancePreservingSchedule,
    FlowMatchingSchedule,
    CosineEDMSchedule,
    EDMSchedule,
]


def create_schedule(scheduler: SchedulerMixin, *, uniform_timesteps: bool = False) -> NoiseSchedule:
    """Return the forward process of a Diffusers scheduler.

    Args:
        scheduler: The scheduler that the model samples with.
        uniform_timesteps: Sample timesteps uniformly and weight them equally.

    Raises:
        ProvenanceError: The scheduler or its prediction type is not supported.
    """
    for schedule_class in SCHEDULE_CLASSES:
        if schedule_class.matches_scheduler(scheduler):
            return schedule_class(scheduler, uniform_timesteps=uniform_timesteps)
    expected = "a variance-preserving, flow-matching or EDM scheduler"
    raise ProvenanceError(f"cannot train with a {type(scheduler).__name__}: it is not {expected}")
