import math

import pytest
import torch
from diffusers import (
    CosineDPMSolverMultistepScheduler,
    DDIMScheduler,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    EDMDPMSolverMultistepScheduler,
    EDMEulerScheduler,
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    ScoreSdeVeScheduler,
    UniPCMultistepScheduler,
)
from hypothesis import given
from hypothesis import strategies as st

from diffusers_provenance import ProvenanceError
from diffusers_provenance.models.schedules import VariancePreservingSchedule, create_schedule

SEEDS, TIMESTEPS = st.integers(0, 2**31), st.integers(0, 999)
FLOW_SIGMAS = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}


def sample_pair(seed):
    """Return a clean sample and noise."""
    return torch.randn(2, 1, 3, 4, 4, dtype=torch.float64, generator=torch.manual_seed(seed))


@pytest.fixture(
    scope="module", params=[EDMEulerScheduler, EDMDPMSolverMultistepScheduler, CosineDPMSolverMultistepScheduler]
)
def edm_scheduler_class(request):
    return request.param


@given(SEEDS, TIMESTEPS, st.sampled_from(["epsilon", "v_prediction", "sample"]))
def test_the_target_matches_diffusers_and_recovers_the_clean_sample(seed, timestep, prediction_type):
    scheduler, timesteps = DDPMScheduler(prediction_type=prediction_type), torch.tensor([timestep])
    scheduler.alphas_cumprod = scheduler.alphas_cumprod.double()
    clean, noise = sample_pair(seed)
    targets = {"epsilon": noise, "v_prediction": scheduler.get_velocity(clean, noise, timesteps), "sample": clean}
    schedule, target = create_schedule(scheduler), targets[prediction_type]
    noisy = schedule.add_noise(clean, noise, timesteps)
    torch.testing.assert_close(noisy, scheduler.add_noise(clean, noise, timesteps))
    torch.testing.assert_close(schedule.predict_clean_sample(target, noisy, timesteps), clean)
    torch.testing.assert_close(schedule.get_target(noisy, clean, timesteps), target)
    assert schedule.compute_loss(target, target, timesteps) == 0 < schedule.compute_loss(target + 1, target, timesteps)


@given(SEEDS, st.integers(0, 29))
def test_float_timesteps_match_the_euler_scheduler(seed, index):
    scheduler, (clean, noise) = EulerDiscreteScheduler(), sample_pair(seed)
    schedule = create_schedule(scheduler)
    scheduler.set_timesteps(30)  # most of these lie between two integers
    timesteps = scheduler.timesteps[[index]]
    expected = scheduler.scale_model_input(scheduler.add_noise(clean, noise, timesteps), timesteps[0])
    torch.testing.assert_close(schedule.add_noise(clean, noise, timesteps), expected, atol=1e-4, rtol=0)


@given(SEEDS, TIMESTEPS, st.floats(1, 8), st.booleans())
def test_flow_matching_matches_diffusers_and_recovers_the_clean_sample(seed, index, shift, is_dynamic):
    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift, use_dynamic_shifting=is_dynamic)
    schedule, timesteps, (clean, noise) = create_schedule(scheduler), scheduler.timesteps[[index]], sample_pair(seed)
    noisy, tolerances = schedule.add_noise(clean, noise, timesteps), {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(noisy, scheduler.scale_noise(clean, timesteps, noise), **tolerances)
    torch.testing.assert_close(schedule.get_target(noisy, clean, timesteps), noise - clean, atol=1e-3, rtol=0)
    torch.testing.assert_close(schedule.predict_clean_sample(noise - clean, noisy, timesteps), clean, **tolerances)


@given(TIMESTEPS, st.floats(1, 8))
def test_uniform_flow_timesteps_are_the_shifted_ones_of_diffusers(index, shift):
    static = FlowMatchEulerDiscreteScheduler(shift=shift)
    dynamic = FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    uniform, expected = torch.tensor([1 - index / 999], dtype=torch.float64), static.timesteps[[index]]
    torch.testing.assert_close(create_schedule(static, uniform_timesteps=True).sample_timesteps(uniform), expected)
    schedule = create_schedule(dynamic, uniform_timesteps=True)
    torch.testing.assert_close(schedule.sample_timesteps(uniform, shift=shift), expected)
    torch.testing.assert_close(schedule.sample_timesteps(uniform), dynamic.timesteps[[index]])


@pytest.mark.parametrize("scheduler_class", [DPMSolverMultistepScheduler, UniPCMultistepScheduler])
def test_a_multistep_scheduler_with_flow_sigmas_is_flow_matching(scheduler_class):
    scheduler, (clean, noise) = scheduler_class(**FLOW_SIGMAS), sample_pair(0)
    schedule = create_schedule(scheduler, uniform_timesteps=True)
    scheduler.set_timesteps(4)
    timesteps = scheduler.timesteps[[2]]  # truncated to an integer
    expected = scheduler.add_noise(clean, noise, timesteps)
    torch.testing.assert_close(schedule.add_noise(clean, noise, timesteps), expected, atol=5e-3, rtol=0)
    assert schedule.sample_timesteps(torch.tensor([0.5])).item() == pytest.approx(750, abs=1)
    with pytest.raises(ProvenanceError, match="is not variance-preserving"):
        VariancePreservingSchedule(scheduler)


@given(seed=SEEDS, index=TIMESTEPS, prediction_type=st.sampled_from(["epsilon", "v_prediction"]))
def test_edm_matches_the_preconditioning_of_diffusers(edm_scheduler_class, seed, index, prediction_type):
    scheduler, (clean, noise) = edm_scheduler_class(prediction_type=prediction_type), sample_pair(seed)
    schedule, timesteps, sigma = create_schedule(scheduler), scheduler.timesteps[[index]], scheduler.sigmas[index]
    noisy, unscaled = schedule.add_noise(clean, noise, timesteps), scheduler.add_noise(clean, noise, timesteps)
    target, tolerances = schedule.get_target(noisy, clean, timesteps), {"atol": 1e-3, "rtol": 0}
    torch.testing.assert_close(noisy, scheduler.precondition_inputs(unscaled, sigma), **tolerances)
    torch.testing.assert_close(scheduler.precondition_outputs(unscaled, target, sigma), clean, **tolerances)
    expected = scheduler.precondition_outputs(unscaled, noise, sigma)
    torch.testing.assert_close(schedule.predict_clean_sample(noise, noisy, timesteps), expected, **tolerances)


@pytest.mark.parametrize("uniform_timesteps", [False, True])
def test_edm_timesteps_span_the_range_of_the_scheduler(edm_scheduler_class, uniform_timesteps):
    scheduler = edm_scheduler_class()
    schedule = create_schedule(scheduler, uniform_timesteps=uniform_timesteps)
    timesteps = schedule.sample_timesteps(torch.linspace(0, 1, 11))
    assert (timesteps.diff() >= 0).all()
    torch.testing.assert_close(timesteps[[-1, 0]], scheduler.timesteps[[0, -1]])


def test_default_timesteps_have_a_similar_median_signal_fraction_in_every_schedule():
    stable_diffusion = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    for scheduler in (stable_diffusion, FlowMatchEulerDiscreteScheduler(), EDMEulerScheduler(sigma_data=1.0)):
        schedule = create_schedule(scheduler)
        assert 0.7 < schedule.get_signal_fraction(schedule.sample_timesteps(torch.tensor([0.5]))) < 0.8


@pytest.mark.parametrize(
    ("scheduler", "timesteps", "message"),
    [
        (DDPMScheduler(), [5, 1000], r"in \[0, 999\], got 5 to 1000"),
        (DDPMScheduler(), [-1, 5], "got -1 to 5"),
        (FlowMatchEulerDiscreteScheduler(), [0.25, 0.5], r"not scaled to \[0, 1\], got 0.25 to 0.5"),
        (FlowMatchEulerDiscreteScheduler(), [0, 500], "got 0 to 500"),
        (FlowMatchEulerDiscreteScheduler(), [5, 1001], "got 5 to 1001"),
        (FlowMatchEulerDiscreteScheduler(), [5, math.nan], "got nan"),
        (EDMEulerScheduler(), [0, 500], r"in \[-1.55, 1.1\], and not indices or sigmas"),
    ],
)
def test_timesteps_in_a_wrong_range_are_rejected(scheduler, timesteps, message):
    with pytest.raises(ProvenanceError, match=message):
        create_schedule(scheduler).check_timesteps(torch.tensor(timesteps))


def test_a_flow_timestep_below_one_is_accepted_after_a_larger_one():
    schedule, clean, noise = create_schedule(FlowMatchEulerDiscreteScheduler()), torch.zeros(1), torch.ones(1)
    noisy = [schedule.add_noise(clean, noise, torch.tensor([timestep])).item() for timestep in (500, 0.5)]
    assert noisy == pytest.approx([0.5, 0.0005])


@given(SEEDS, TIMESTEPS, st.floats(1e-4, 10))
def test_a_residual_is_clipped_to_half_the_noise_level(seed, timestep, scale):
    scheduler, residual = DDPMScheduler(), scale * torch.randn(1, 3, 8, 8, generator=torch.manual_seed(seed))
    clipped = create_schedule(scheduler).clip_to_noise_level(residual, torch.tensor([timestep]))
    limit = 0.5 * (1 / scheduler.alphas_cumprod[timestep].double() - 1).sqrt()
    expected = min(limit, residual.square().mean().sqrt())
    assert float(clipped.square().mean().sqrt()) == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize(("uniform_timesteps", "median", "last_weight"), [(True, 500, 1), (False, 176, 10)])
def test_uniform_timesteps_are_neither_skewed_nor_weighted(uniform_timesteps, median, last_weight):
    schedule = create_schedule(DDPMScheduler(), uniform_timesteps=uniform_timesteps)
    assert schedule.sample_timesteps(torch.tensor([0, 0.5, 1])).tolist() == [0, median, 999]
    assert schedule.compute_loss(torch.ones(1, 2), torch.zeros(1, 2), torch.tensor([999])) == last_weight


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (ScoreSdeVeScheduler(), "ScoreSdeVeScheduler: it is not a variance-preserving, flow-matching or EDM"),
        (FlowMatchEulerDiscreteScheduler(invert_sigmas=True), "invert_sigmas=True"),
        (DPMSolverMultistepScheduler(use_flow_sigmas=True), "needs prediction_type 'flow_prediction', got 'epsilon'"),
        (EDMEulerScheduler(prediction_type="sample"), "EDM model whose prediction type is 'sample'"),
        (EulerDiscreteScheduler(timestep_type="continuous", prediction_type="v_prediction"), "'continuous'"),
        (DDIMScheduler(prediction_type="flow_prediction"), "prediction type is 'flow_prediction'"),
        (DDIMScheduler(rescale_betas_zero_snr=True), "zero terminal SNR needs v_prediction"),
    ],
)
def test_an_unsupported_scheduler_is_rejected(scheduler, message):
    with pytest.raises(ProvenanceError, match=message):
        create_schedule(scheduler)
