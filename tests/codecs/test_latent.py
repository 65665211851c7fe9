"""The latent echo, and the decoder that a registry stores for it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from diffusers_provenance import ProvenanceError, Registry
from diffusers_provenance.codecs import ImageLatentDecoder, LatentEcho
from diffusers_provenance.media.image.reading import DecodedImage, load_image
from diffusers_provenance.models.autoencoders import AutoencoderAdapter

from ..helpers.images import create_image_registry, create_photo, get_names
from ..helpers.latent_models import create_invertible_vae

SIZE = (96, 96)


@torch.no_grad()
def generate_image(registry, concept):
    autoencoder = AutoencoderAdapter(create_invertible_vae())
    latents = LatentEcho().embed_payload(
        autoencoder.encode(load_image(create_photo(0, SIZE)).pixels), registry.get_payloads([concept])
    )
    return DecodedImage(autoencoder.decode(latents).clamp(0, 1)).to_pil()


@pytest.fixture
def latent_registry(registry):
    registry.add_decoder(ImageLatentDecoder.from_autoencoder(create_invertible_vae(), SIZE))
    return registry


@given(st.integers(0, 2**31), st.sampled_from([3, 4, 8, 16]), st.integers(24, 40), st.integers(24, 40))
def test_the_echo_is_detected_in_any_shape_and_after_a_crop(seed, channels, height, width):
    registry = create_image_registry()
    x = torch.randn(1, channels, height, width, generator=torch.manual_seed(seed))
    marked = LatentEcho().embed_payload(x, registry.get_payloads(["bo"]))
    for latents, expected in ((marked, ["bo"]), (marked[..., 3:, 1:], ["bo"]), (x, [])):
        (result,) = registry.detector.detect_batch(LatentEcho().decode_logits(latents).numpy(), fpr=1e-4)
        assert get_names(result) == expected


def test_a_saved_registry_detects_latent_watermarks_without_the_model(latent_registry, tmp_path):
    image = generate_image(latent_registry, ["ana", "cy"])
    assert create_image_registry().attribute(image).verdict == "not-found"
    latent_registry.save_pretrained(tmp_path)
    loaded = Registry.from_pretrained(tmp_path)
    assert sorted(get_names(loaded.attribute(image))) == ["ana", "cy"]
    assert loaded.with_random_key().attribute(image).verdict == "not-found"
    for unmarked in (create_photo(0, SIZE), Image.new("RGB", SIZE, "grey"), create_photo(0, (5, 400))):
        assert loaded.attribute(unmarked).verdict == "not-found"


@pytest.mark.parametrize(
    "attack",
    [
        lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        lambda image: image.resize((384, 384), Image.Resampling.LANCZOS),
        lambda image: image.crop((5, 9, 96, 96)),
    ],
)
def test_the_search_inverts_a_flip_a_rescaling_and_a_crop(latent_registry, attack):
    assert get_names(latent_registry.attribute(attack(generate_image(latent_registry, "bo")))) == ["bo"]


def test_saving_a_stale_copy_keeps_a_decoder_that_was_added_in_the_meantime(latent_registry, tmp_path):
    latent_registry.save_pretrained(tmp_path)
    create_image_registry(["ana", "di"]).save_pretrained(tmp_path)
    assert get_names(Registry.from_pretrained(tmp_path).attribute(generate_image(latent_registry, "ana"))) == ["ana"]


def test_a_missing_or_corrupt_decoder_is_an_error(latent_registry, tmp_path):
    latent_registry.save_pretrained(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"junk")
    with pytest.raises(ProvenanceError, match="corrupt"):
        Registry.from_pretrained(tmp_path).attribute(create_photo(0, SIZE))
    file.unlink()
    with pytest.raises(ProvenanceError, match="missing"):
        Registry.from_pretrained(tmp_path)
