"""Grouping images into batches, converting them in strips, and quantizing their colours."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from diffusers_provenance.media.image import reading
from diffusers_provenance.media.image.batches import iter_image_batches
from diffusers_provenance.media.image.channels import apply_edit, compute_displayed_pixels
from diffusers_provenance.media.image.palette import quantize_colours
from diffusers_provenance.runtime import CPU

from ..helpers.images import compute_psnr, create_photo


def test_incomplete_buckets_hold_bounded_memory():
    loaded_count, pending_counts, indices = 0, [], []

    def iter_sources():
        nonlocal loaded_count
        for loaded_count in range(1, 101):
            yield np.zeros((400, 300 + loaded_count % 50), np.uint8)

    for batch in iter_image_batches(iter_sources(), CPU):
        pending_counts.append(loaded_count - len(indices))
        indices += batch.indices
    assert sorted(indices) == list(range(100))
    assert max(pending_counts) <= 16 + 2 * torch.get_num_threads()


@pytest.mark.parametrize("seed", range(4))
def test_an_edit_in_strips_equals_one_interpolation(seed):
    generator = torch.Generator().manual_seed(seed)
    factor, (height, width) = seed + 2, torch.randint(150, 400, (2,), generator=generator).tolist()
    channels = 0.2 + 0.6 * torch.rand(2, 4, height, width, generator=generator)
    channels[:, 3, :, :9] = 0
    pixels = compute_displayed_pixels(channels, factor)
    torch.testing.assert_close(pixels, F.avg_pool2d(compute_displayed_pixels(channels), factor, ceil_mode=True))
    change = 0.1 * torch.rand(pixels.shape, generator=generator)
    expected = channels.clone()
    expected[:, :3, :, 9:] += F.interpolate(change, scale_factor=factor, mode="bilinear")[..., :height, 9:width]
    torch.testing.assert_close(apply_edit(channels, pixels, pixels + change, factor), expected)


@pytest.mark.parametrize("mode", ["RGBA", "L", "I;16"])
def test_an_image_that_is_copied_in_strips_is_unchanged(monkeypatch, mode):
    monkeypatch.setattr(reading, "_STRIP_PIXELS", 500)
    image = create_photo(0, (45, 37)).convert("L" if mode == "I;16" else mode).convert(mode)
    np.testing.assert_array_equal(reading.load_image(image).to_pil(), image)


def test_a_palette_has_less_error_than_median_cut_and_is_stable():
    photo = create_photo(0, (90, 70))
    palette, indices = quantize_colours(photo)
    quantized = Image.fromarray(palette[indices])
    median_cut = photo.quantize(method=Image.Quantize.MEDIANCUT).convert("RGB")
    assert compute_psnr(quantized, photo) > compute_psnr(median_cut, photo)
    palette, indices = quantize_colours(quantized)
    np.testing.assert_array_equal(palette[indices], quantized)
