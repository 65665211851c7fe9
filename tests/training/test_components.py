"""The parts of training that run without the loop."""

import pickle
from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusers_provenance.media.dataset import load_concept_dataset
from diffusers_provenance.media.dataset.concept_dataset import ImageDataset
from diffusers_provenance.media.image.reading import DecodedImage, load_image
from diffusers_provenance.models.backbones import create_backbone
from diffusers_provenance.objective import WatermarkObjective
from diffusers_provenance.training.finetuning.model import add_adapter, get_lora_parameters
from diffusers_provenance.training.finetuning.strength import choose_strength
from diffusers_provenance.training.promark import ProMarkConfig
from diffusers_provenance.training.stream import SampleStream, get_sample_index

from ..helpers.images import create_photo, create_tiny_pipeline


@given(st.integers(0, 2**31), st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_the_stream_samples_groups_and_their_members_equally(seed, sizes):
    groups = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    counts = Counter(get_sample_index(position, groups, seed) for position in range(60 * len(sizes)))
    assert all(counts[index] == 60 // len(group) for group in groups for index in group)


def test_a_worker_process_gets_the_same_stream(image_directory):
    stream = SampleStream(load_concept_dataset(str(image_directory)), (16, 24), 3, 0, True, random_flip=True)
    torch.testing.assert_close(stream[7], pickle.loads(pickle.dumps(stream))[7], rtol=0, atol=0)


def test_the_weakest_decodable_strength_is_chosen(registry):
    backbone, strengths = create_backbone(create_tiny_pipeline()), ProMarkConfig.defaults.strengths
    objective = WatermarkObjective(registry, vae=None, scheduler=backbone.pipeline.scheduler)
    photos = torch.stack([load_image(create_photo(seed, (32, 32))).pixels for seed in range(8)])
    noise = torch.randn(photos.shape, generator=torch.manual_seed(0))

    def choose_for_noise_level(noise_level):
        pixels = (photos + noise_level * (noise - noise.mean(dim=2, keepdim=True))).clamp(0, 1)
        dataset = ImageDataset(
            [("ana",)], np.zeros(8, int), np.arange(8), lambda row: (DecodedImage(pixels[row]), None)
        )
        return choose_strength(objective, backbone, dataset, objective.encode_samples, strengths, "")

    (clean_strength, clean_distortion), (noisy_strength, noisy_distortion) = map(choose_for_noise_level, (0, 0.04))
    assert clean_strength < noisy_strength
    assert clean_distortion["psnr"] > noisy_distortion["psnr"] >= 36


def test_merging_a_lora_keeps_its_effect_and_the_stock_layout():
    backbone, noisy = create_backbone(create_tiny_pipeline()), torch.randn(1, 3, 32, 32)
    unet = backbone.denoiser
    layout, base_output = list(unet.state_dict()), unet(noisy, 9).sample
    lora = add_adapter(backbone, 4, 8)
    for parameter in get_lora_parameters(unet).values():
        parameter.data.normal_(0, 0.05)
    expected = unet(noisy, 9).sample
    lora.merge_and_unload()
    assert list(unet.state_dict()) == layout
    assert not torch.allclose(expected, base_output, atol=1e-2)
    torch.testing.assert_close(unet(noisy, 9).sample, expected, atol=1e-4, rtol=1e-4)
