"""The fast image filters equal their definitions, and presence maps locate a codeword."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusers_provenance.codecs.dsp import image as dsp
from diffusers_provenance.codecs.dsp import presence
from diffusers_provenance.codecs.echo import coarse

sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))


@settings(max_examples=40)
@given(sizes, sizes, st.sampled_from([torch.contiguous_format, torch.channels_last]))
def test_resize_equals_antialiased_bicubic_interpolation(size, new_size, memory_format):
    x = torch.rand(2, 3, *size, dtype=torch.float64, generator=torch.manual_seed(0)).to(memory_format=memory_format)
    expected = F.interpolate(x.contiguous(), new_size, mode="bicubic", antialias=True)
    torch.testing.assert_close(dsp.resize(x, new_size), expected)


@given(st.integers(1, 1000))
def test_a_fast_fft_size_is_the_next_multiple_of_4_without_a_large_prime_factor(length):
    fast_lengths = [4 * 2**a * 3**b * 5**c * 7**d for a, b, c, d in product(range(9), range(6), range(4), range(3))]
    assert dsp.get_fast_fft_size([length, 64]) == (min(x for x in fast_lengths if x >= length), 64)


@settings(max_examples=20)
@given(sizes)
def test_the_envelope_applies_a_gaussian_window_to_the_autocorrelation(size):
    x = torch.randn(2, 3, *size, dtype=torch.float64, generator=torch.manual_seed(0)).cumsum(dim=3)
    power = dsp.compute_power(torch.fft.rfft2(x))
    rows, columns = (torch.fft.fftfreq(length, 1 / length, dtype=torch.float64) for length in size)
    window = torch.exp(-0.5 * (rows[:, None] ** 2 + columns**2) / 2.5**2)
    smoothed = torch.fft.rfft2(torch.fft.irfft2(power, size) * window).real.clamp(min=0)
    expected = smoothed + 1e-3 * power.mean(dim=(2, 3), keepdim=True) + 1e-3
    torch.testing.assert_close(dsp.compute_envelope(power, size), expected, rtol=1e-3, atol=0)


def test_the_direct_presence_sums_to_the_correlation_of_the_logits():
    generator = torch.manual_seed(0)
    x, payloads = torch.rand(2, 3, 96, 120, generator=generator), torch.randn(2, 384, generator=generator).sign()
    x += coarse.compute_residual(x, payloads, 1e-2, coarse.DEFAULT_GAINS)
    expected = (coarse.decode_logits(x) * payloads).sum(dim=1)
    torch.testing.assert_close(coarse.compute_presence(x, payloads)[:, 0].sum(dim=(1, 2)), expected, rtol=0.05, atol=0)


def test_the_statistics_of_a_presence_map_find_its_box():
    maps = torch.ones(2, 2, 24, 24)
    maps[1, 0] = F.pad(torch.ones(6, 12), (3, 9, 18, 0))
    boxes = presence.find_boxes(maps)
    assert boxes.tolist() == [[0, 0, 1, 1], [0.125, 0.75, 0.625, 1]]
    assert presence.score_boxes(maps, boxes).tolist() == pytest.approx([24, 72**0.5])
    assert presence.measure_unevenness(maps).tolist() == pytest.approx([0, 63**0.5], abs=1e-3)


@settings(max_examples=20)
@given(sizes, st.sampled_from([0.6, 1.0, 1.4, 2.0]))
def test_blur_multiplies_by_gaussian_matrices_whose_rows_sum_to_one(size, sigma):
    x = torch.rand(2, 3, *size, generator=torch.manual_seed(0))
    offsets = (torch.arange(length)[:, None] - torch.arange(length) for length in size)
    vertical, horizontal = (F.normalize((-0.5 * (y / sigma) ** 2).exp() * (y.abs() <= 3 * sigma), p=1) for y in offsets)
    torch.testing.assert_close(dsp.blur(x, sigma), vertical @ x @ horizontal.T)
