import pytest
import torch

from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.objective.losses import compute_soft_label_loss
from diffusers_provenance.objective.probe import capture_inputs, compute_probe_loss

from ..helpers.images import create_photo, create_tiny_pipeline


@pytest.mark.parametrize("side", [32, 160])
def test_the_soft_label_loss_is_minimal_at_the_strength_of_the_reference(registry, side):
    codec, image = registry.codec, load_image(create_photo(0, (side, side))).pixels
    payloads, other_payloads = registry.get_payloads(["ana", "bo"]).split(1)
    reference = codec.embed_payload(image, payloads)
    estimates = [reference, image, image.lerp(reference, 3), codec.embed_payload(image, other_payloads)]
    matching, *others = (compute_soft_label_loss(codec, estimate, reference, payloads) for estimate in estimates)
    assert matching < min(others)


def test_a_blank_reference_gives_no_gradient(registry):
    estimate = torch.rand(1, 3, 32, 32, requires_grad=True)
    reference = torch.full_like(estimate, 0.5)
    loss = compute_soft_label_loss(registry.codec, estimate, reference, registry.get_payloads(["ana"]))
    loss.backward()
    assert loss == 0 == estimate.grad.abs().sum()


def test_the_probe_trains_the_trunk_and_leaves_no_hook():
    unet, labels = create_tiny_pipeline().unet, torch.tensor([0, 1])
    samples = torch.stack([torch.randn(3, 16, 16) + shift for shift in (-1, 1)])
    optimizer, losses = torch.optim.Adam(unet.parameters(), 1e-2), []
    for _ in range(20):
        with capture_inputs(unet.up_blocks[-1]) as features:
            unet(samples, 9)
        losses.append(compute_probe_loss(features[0], labels, 2).mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4
    assert unet.conv_out.weight.grad is None
    assert not unet.up_blocks[-1]._forward_pre_hooks
