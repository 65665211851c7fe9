"""The Bonferroni corrections over regions, streams, decoders and registries. Each test fails without its correction."""

import numpy as np
import pytest
import torch

from diffusers_provenance import Registries, Registry
from diffusers_provenance.codecs import ImageLatentDecoder, RippleCodec, Scan
from diffusers_provenance.media.audio.reading import AudioStream
from diffusers_provenance.registry.handlers import AudioStreams
from diffusers_provenance.registry.handlers.audio_regions import REGION_STRIDE

from ..helpers.audio import create_audio_registry
from ..helpers.images import create_image_registry, create_photo, get_names
from ..helpers.latent_models import create_invertible_vae


def replace_scan(registry, scan):
    """Return a copy of `registry` whose codec analyses every region with the function `scan`."""

    class StubCodec(RippleCodec):
        def scan(self, batch):
            return scan(batch)

    return Registry(registry.codebook, registry._key, StubCodec())


def create_mel(region_count):
    """Return a spectrogram in which each bin's value is the index of its frame."""
    return torch.arange((region_count + 1) * REGION_STRIDE)[:, None].expand(-1, 64)


def test_false_positives_stay_under_the_rate_over_many_regions():
    """The logits of the regions are independent, which is the worst case for the union bound."""
    region_count, key_count, fpr = 40, 30, 0.2
    logits = torch.randn(region_count, 384, generator=torch.manual_seed(0))

    def scan(batch):
        rows = logits[batch[:, 0, 0, 0] // REGION_STRIDE]
        return Scan.from_tensors(rows, lambda indices: rows[list(indices), None])

    handlers = (replace_scan(create_audio_registry(seed=seed), scan).handler for seed in range(key_count))
    verdicts = [handler.attribute_mel(create_mel(region_count), fpr).verdict for handler in handlers]
    assert key_count - verdicts.count("not-found") <= fpr * key_count


@pytest.fixture
def two_concept_registry():
    """In every region, it decodes "ana" directly and "bo" at another alignment, which only the peak search finds."""
    registry = create_audio_registry()
    noise = torch.randn(2, 384, generator=torch.manual_seed(0))
    rows = torch.tensor([[0.8], [0.7]]) * registry.get_payloads(["ana", "bo"]) + noise

    def scan(batch):
        return Scan.from_tensors(rows[[0] * len(batch)], lambda indices: rows.expand(len(indices), -1, -1))

    return replace_scan(registry, scan)


def assert_p_values_scale(result, reference, factor):
    assert get_names(result) == get_names(reference) != []
    actual, expected = ([r.p_value, *(match.p_value for match in r.concepts)] for r in (result, reference))
    np.testing.assert_allclose(np.divide(actual, expected), factor)


def test_p_values_are_multiplied_by_the_region_count(two_concept_registry):
    result, reference = (two_concept_registry.handler.attribute_mel(create_mel(count), 1e-6) for count in (5, 1))
    assert get_names(reference) == ["ana", "bo"]
    assert_p_values_scale(result, reference, 5)


def test_p_values_are_multiplied_by_the_stream_count(two_concept_registry):
    stream = AudioStream.from_samples(np.zeros((1, 8000), np.float32), 16_000)
    result, reference = (two_concept_registry.attribute(AudioStreams((stream,) * count)) for count in (3, 1))
    assert_p_values_scale(result, reference, 3)


def test_p_values_are_multiplied_by_the_decoder_count(registry):
    reference = registry.attribute(marked := registry.mark(create_photo(0, (96, 96)), "ana"))
    registry.add_decoder(ImageLatentDecoder.from_autoencoder(create_invertible_vae(), (96, 96)))
    assert_p_values_scale(registry.attribute(marked), reference, 2)


def test_p_values_are_multiplied_by_the_registry_count(registry):
    marked = registry.mark(create_photo(0, (96, 96)), "ana")
    registries = Registries([registry, create_image_registry(seed=1), create_image_registry(seed=2)])
    assert_p_values_scale(registries.attribute(marked), registry.attribute(marked), 3)
