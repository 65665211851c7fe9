"""The reshaping of a transformer's latents."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusers_provenance.training.finetuning.aspect_ratios import reshape_latents


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 30), st.sampled_from([1, 2]))
def test_the_shape_is_valid_and_the_same_for_every_part_of_a_batch(step, height, width, multiple):
    latents = torch.randn(2, 3, height * multiple, width * multiple)
    reshaped = reshape_latents(latents, step, 0, multiple)
    assert 0 < reshaped.numel() <= latents.numel()
    assert [side % multiple for side in reshaped.shape[2:]] == [0, 0]
    assert torch.equal(reshape_latents(latents[1:], step, 0, multiple), reshaped[1:])


def test_both_sides_reach_one_and_a_half_times_their_length():
    shapes = torch.tensor([reshape_latents(torch.zeros(1, 1, 32, 32), step, 0, 2).shape for step in range(200)])
    assert shapes.amax(dim=0).tolist() == [1, 1, 48, 48]
