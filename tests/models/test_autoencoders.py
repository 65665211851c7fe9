"""The autoencoder adapter and its latent spaces."""

import pytest
import torch
from diffusers import AsymmetricAutoencoderKL, VQModel

from diffusers_provenance import ProvenanceError
from diffusers_provenance.models.autoencoders import LATENT_SPACES, AutoencoderAdapter, LatentSpace

from ..helpers.latent_models import create_random_vae
from ..helpers.transformer_models import create_transformer_pipeline


@pytest.fixture
def images():
    return torch.rand(2, 3, 8, 8, generator=torch.manual_seed(0))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_kl_latents_are_normalized(images, is_compiled):
    vae = create_random_vae(scaling_factor=0.5, shift_factor=0.25)
    adapter = AutoencoderAdapter(torch.compile(vae, backend="eager") if is_compiled else vae)
    latents = vae.encode(2 * images - 1).latent_dist.mode()
    torch.testing.assert_close(adapter.encode(images), (latents - 0.25) * 0.5)
    torch.testing.assert_close(adapter.decode((latents - 0.25) * 0.5), (vae.decode(latents).sample + 1) / 2)


def test_vq_latents_have_the_embedding_dimension(images):
    adapter = AutoencoderAdapter(VQModel(block_out_channels=(8,), norm_num_groups=2, vq_embed_dim=5))
    assert adapter.encode(images).shape == (2, adapter.latent_channels, 8, 8) == (2, 5, 8, 8)


def test_the_fingerprint_is_that_of_version_0_4():
    vae = create_random_vae()
    for parameter in vae.parameters():
        torch.nn.init.constant_(parameter, 0.3)
    assert AutoencoderAdapter(vae).fingerprint == "44f49587c057b03b"


def test_the_precision_description_covers_autocast():
    vae = create_random_vae()
    descriptions = {AutoencoderAdapter(vae, autocast=autocast).describe_precision() for autocast in (False, True)}
    with torch.autocast("cpu"):
        assert len(descriptions | {AutoencoderAdapter(vae).describe_precision()}) == 3


def test_per_channel_statistics_are_applied_as_in_the_sdxl_pipeline(images):
    mean, std = [0.5, -1.0, 2.0], [2.0, 4.0, 8.0]
    vae = create_random_vae(scaling_factor=0.5, latents_mean=mean, latents_std=std)
    adapter, latents = AutoencoderAdapter(vae), vae.encode(2 * images - 1).latent_dist.mode()
    normalized = adapter.encode(images)
    mean, std = torch.tensor([mean, std]).view(2, 3, 1, 1)
    torch.testing.assert_close(normalized * std / 0.5 + mean, latents)
    torch.testing.assert_close(adapter.decode(normalized), (vae.decode(latents).sample + 1) / 2)


@pytest.mark.parametrize(
    ("family", "stride", "channel_count"), [("flux2-klein", 16, 128), ("qwen-image", 8, 16), ("sana", 32, 32)]
)
def test_a_bfloat16_autoencoder_keeps_its_fingerprint_and_is_differentiable(family, stride, channel_count, monkeypatch):
    monkeypatch.setattr("diffusers_provenance.models.autoencoders.has_native_bf16", lambda _: True)
    vae = create_transformer_pipeline(family).vae.requires_grad_(False)
    fingerprint, adapter = AutoencoderAdapter(vae).fingerprint, AutoencoderAdapter.for_inference(vae)
    latents = adapter.encode(torch.rand(1, 3, 32, 64)).requires_grad_()
    decoded = adapter.decode(latents)
    decoded.square().sum().backward()

    assert (vae.dtype, adapter.fingerprint) == (torch.bfloat16, fingerprint)
    assert (adapter.stride, adapter.latent_channels) == (stride, channel_count)
    assert (latents.shape, latents.dtype) == ((1, channel_count, 32 // stride, 64 // stride), torch.float32)
    assert (decoded.shape, decoded.dtype) == ((1, 3, 32, 64), torch.float32)
    assert 0 < latents.grad.norm() < torch.inf


def test_a_new_autoencoder_is_one_class_and_one_mapping_entry(images, monkeypatch):
    class AsymmetricLatentSpace(LatentSpace):
        def get_stride(self):
            return 2 ** (len(self.model.config.down_block_out_channels) - 1)

    encoder = {"down_block_types": ("DownEncoderBlock2D",) * 2, "down_block_out_channels": (8, 8)}
    decoder = {"up_block_types": ("UpDecoderBlock2D",) * 2, "up_block_out_channels": (8, 8)}
    model = AsymmetricAutoencoderKL(**encoder, **decoder, norm_num_groups=2)
    with pytest.raises(ProvenanceError, match="got AsymmetricAutoencoderKL"):
        AutoencoderAdapter(model)
    monkeypatch.setitem(LATENT_SPACES, "AsymmetricAutoencoderKL", AsymmetricLatentSpace)
    adapter = AutoencoderAdapter(model)
    assert (adapter.stride, adapter.encode(images).shape) == (2, (2, 4, 4, 4))
    assert adapter.round_trip(images).shape == images.shape
