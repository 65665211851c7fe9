"""MDM-proj and MDM-dual."""

import pytest
import torch
from diffusers import DDIMPipeline

from diffusers_provenance import CannotCarryMark, MirrorDiffusionPipeline, ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.mirror import Cube

from ..helpers.images import create_photo, create_tiny_pipeline, get_names
from ..helpers.latent_models import create_stock_pipeline
from ..helpers.mirror_models import create_mirror_image_pipeline, create_polytope_registry


@pytest.fixture(scope="module")
def registry():
    return create_polytope_registry()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mdm_proj_watermarks_every_output(registry, dtype):
    pipeline = MirrorDiffusionPipeline.project(create_stock_pipeline("sd1"), registry, "cy").to(dtype=dtype)
    for output_type in ("pil", "np", "pt"):
        images, _ = pipeline(["a", "b"], num_inference_steps=1, output_type=output_type, return_dict=False)
        assert [get_names(result) for result in registry.attribute(images)] == [["cy"]] * 2


def test_mdm_proj_returns_nothing_without_a_watermark(registry, tmp_path):
    pipeline = MirrorDiffusionPipeline.project(create_stock_pipeline("sd1"), registry, "cy")
    with pytest.raises(ProvenanceError, match="unmarked samples"):
        pipeline("a", output_type="latent")
    with pytest.raises(CannotCarryMark):
        pipeline("a", height=8, width=8, num_inference_steps=1)
    with pytest.raises(ProvenanceError, match="unmarked images"):
        pipeline.save_pretrained(tmp_path)
    pipeline = MirrorDiffusionPipeline.project(DDIMPipeline.from_pipe(create_tiny_pipeline()), registry, "ana")
    output = pipeline(num_inference_steps=2)
    assert output["images"] is output.images
    assert get_names(registry.attribute(output.images[0])) == ["ana"]


@pytest.mark.parametrize("unet_config", [{}, {"num_class_embeds": 2}, {"in_channels": 6}], ids=str)
def test_mdm_dual_needs_its_registry_and_does_not_save_it(registry, unet_config, tmp_path):
    directory, options = tmp_path / "model", {"concept": "bo", "num_inference_steps": 2}
    options |= {"image": create_photo(0, (48, 40))} if "in_channels" in unet_config else {}
    create_mirror_image_pipeline(registry=registry, **unet_config).save_pretrained(directory)
    assert not any(registry.codec.seed.encode() in path.read_bytes() for path in directory.rglob("*.*"))
    with pytest.raises(ProvenanceError, match="secret tokens"):
        MirrorDiffusionPipeline.from_pretrained(directory)(**options)
    with pytest.raises(ProvenanceError, match="dual space"):
        WatermarkedLDMPipeline.from_pretrained(directory)

    registry.save_pretrained(tmp_path / "registry")
    pipeline = MirrorDiffusionPipeline.from_pretrained(directory, registry=tmp_path / "registry", dtype=torch.bfloat16)
    assert pipeline.codebook.names == registry.codebook.names
    for output_type in ("pil", "np", "pt"):
        images = pipeline(**options, batch_size=2, output_type=output_type).images
        assert [get_names(result) for result in registry.attribute(images)] == [["bo"]] * 2
    with pytest.raises(ProvenanceError, match="unmarked samples"):
        pipeline(**options, output_type="latent")


def test_images_in_a_cube_have_a_likelihood():
    pipeline = create_mirror_image_pipeline(Cube(-1, 1))
    images = pipeline(batch_size=2, num_inference_steps=2, output_type="pt").images
    assert images.shape == (2, 3, 32, 32)
    assert pipeline.log_likelihood(2 * images - 1, num_timesteps=3).isfinite().all()
