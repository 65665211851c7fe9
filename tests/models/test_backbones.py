from types import SimpleNamespace

import pytest
import torch

from diffusers_provenance import ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.models.backbones import create_backbone

from ..helpers.images import create_tiny_pipeline
from ..helpers.latent_models import create_stock_pipeline, generate_images


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_training_calls_the_denoiser_as_sampling_does(family):
    pipeline, calls = WatermarkedLDMPipeline.from_pipe(create_stock_pipeline(family)), []
    pipeline.unet.register_forward_hook(lambda _, inputs, outputs: calls.append((*inputs, outputs[0])))
    generate_images(pipeline)  # with guidance, so the batch has the empty prompt and "a fox"
    backbone, (noisy, timestep, expected) = create_backbone(pipeline), calls[0]
    conditioning = backbone.encode_prompts(["", "a fox"])
    assert all(len(tensor) == 2 for tensor in conditioning.values())
    assert noisy.shape[1:] == backbone.latent_shape
    torch.testing.assert_close(backbone.run_denoiser(backbone.denoiser, noisy, timestep, conditioning), expected)


def test_sdxl_receives_the_original_size_and_the_crop():
    pipeline, calls = WatermarkedLDMPipeline.from_pipe(create_stock_pipeline("sdxl")), []
    pipeline.unet.register_forward_hook(lambda _, inputs, outputs: calls.append((*inputs, outputs[0])))
    generate_images(pipeline, height=32, width=48, original_size=(601, 903), crops_coords_top_left=(3, 7))
    backbone, (noisy, timestep, expected) = create_backbone(pipeline), calls[0]
    sizes = backbone.encode_sizes(torch.tensor([[601, 903]] * 2), torch.tensor([[3, 7]] * 2))
    conditioning = backbone.encode_prompts(["", "a fox"]) | sizes
    torch.testing.assert_close(backbone.run_denoiser(backbone.denoiser, noisy, timestep, conditioning), expected)


@pytest.mark.parametrize(("old_count", "new_count"), [(None, 3), (2, 5), (None, 300)])
def test_adding_labels_changes_no_output(old_count, new_count):
    backbone = create_backbone(create_tiny_pipeline(num_class_embeds=old_count))
    noisy, timesteps, labels = torch.randn(2, 3, 32, 32), torch.tensor([5, 700]), torch.tensor([0, 1])

    def run_denoiser():
        return backbone.run_denoiser(backbone.denoiser, noisy, timesteps, backbone.encode_labels(labels))

    expected = run_denoiser()
    backbone.add_labels(new_count, [(str(label),) for label in range(old_count or 0, new_count)])
    torch.testing.assert_close(run_denoiser(), expected)
    assert len(backbone.denoiser.class_embedding.weight.unique(dim=0)) == new_count


def test_an_unsupported_denoiser_is_rejected():
    with pytest.raises(ProvenanceError, match="whose denoiser is a Linear"):
        create_backbone(SimpleNamespace(denoiser=torch.nn.Linear(1, 1)))
    with pytest.raises(ProvenanceError, match="1 or 3 channels, got 6 and 3"):
        create_backbone(create_tiny_pipeline(in_channels=6))
