"""Each image family against its stock pipeline, on tiny random components."""

import numpy as np
import pytest
import torch
from diffusers import (
    AutoPipelineForImage2Image,
    AutoPipelineForInpainting,
    AutoPipelineForText2Image,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)
from PIL import Image

from diffusers_provenance import DualMarkAudioPipeline, ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.pipelines.families import FAMILIES, IMAGE, Family

from ..helpers.images import create_photo
from ..helpers.latent_models import (
    create_random_vae,
    create_stock_pipeline,
    create_watermarked_pipeline,
    generate_images,
)
from ..helpers.mirror_models import create_table_pipeline


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl", "vq"])
def test_the_same_seed_gives_the_stock_output(family, tmp_path):
    stock = create_stock_pipeline(family)
    stock.save_pretrained(tmp_path)
    expected = generate_images(stock, eta=0.0)
    assert expected.std() > 0.01
    for pipeline in (WatermarkedLDMPipeline.from_pretrained(tmp_path), WatermarkedLDMPipeline.from_pipe(stock)):
        assert isinstance(pipeline, WatermarkedLDMPipeline)
        assert isinstance(pipeline, type(stock)) or family == "vq"
        assert pipeline.denoiser is pipeline.unet
        np.testing.assert_allclose(generate_images(pipeline), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "option", "dtype"),
    [("sd1", "dtype", torch.float16), ("sdxl", "torch_dtype", torch.bfloat16), ("vq", "dtype", torch.bfloat16)],
)
def test_half_precision_is_close_to_float32(family, option, dtype, tmp_path):
    stock = create_stock_pipeline(family)
    stock.save_pretrained(tmp_path)
    half = WatermarkedLDMPipeline.from_pretrained(tmp_path, **{option: dtype})
    latents = torch.randn(1, 3, 16, 16, generator=torch.manual_seed(0))
    assert half.unet.dtype == half.vae.dtype == dtype
    expected = generate_images(WatermarkedLDMPipeline.from_pipe(stock), latents=latents)
    assert np.abs(generate_images(half, latents=latents.to(dtype)) - expected).mean() < 0.05


@pytest.mark.parametrize("family", ["sdxl", "vq"])
def test_offloading_does_not_change_the_output(family):
    pipeline = WatermarkedLDMPipeline.from_pipe(create_stock_pipeline(family))
    expected = generate_images(pipeline)
    pipeline.enable_model_cpu_offload(device="cpu")
    np.testing.assert_allclose(generate_images(pipeline), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_auto_pipelines_convert_a_loaded_model(family, tmp_path):
    stock = create_stock_pipeline(family, create_random_vae(latent_channels=4))  # inpainting needs 4 channels
    WatermarkedLDMPipeline.from_pipe(stock).save_pretrained(tmp_path)
    pipeline = WatermarkedLDMPipeline.from_pretrained(tmp_path)
    image_options = {"image": create_photo(0, (32, 32)), "strength": 0.5, "num_inference_steps": 2}
    for auto_class, options in [
        (AutoPipelineForText2Image, {"num_inference_steps": 1}),
        (AutoPipelineForImage2Image, image_options),
        (AutoPipelineForInpainting, image_options | {"mask_image": Image.new("L", (32, 32), 255)}),
    ]:
        actual, expected = auto_class.from_pipe(pipeline), auto_class.from_pipe(stock)
        assert type(actual) is type(expected)
        assert actual.unet is pipeline.unet
        np.testing.assert_allclose(generate_images(actual, **options), generate_images(expected, **options), atol=1e-4)


def test_from_pipe_shares_the_weights_and_keeps_the_metadata():
    pipeline = create_watermarked_pipeline("sd1").to(dtype=torch.bfloat16)
    shared = WatermarkedLDMPipeline.from_pipe(pipeline)
    assert (shared.unet, shared.labels, shared.unet.dtype) == (pipeline.unet, pipeline.labels, torch.bfloat16)
    assert shared.config.requires_safety_checker is False
    assert WatermarkedLDMPipeline.from_pipe(pipeline, unet=create_stock_pipeline("sd1").unet).marks is None


def test_from_pipe_names_the_public_class_of_another_family():
    with pytest.raises(ProvenanceError, match="use WatermarkedLDMPipeline"):
        DualMarkAudioPipeline.from_pipe(create_stock_pipeline("sd1"))
    with pytest.raises(ProvenanceError, match="use MirrorDiffusionPipeline"):
        WatermarkedLDMPipeline.from_pipe(create_table_pipeline())


def test_a_new_family_is_one_mapping_entry(monkeypatch, tmp_path):
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "attention_head_dim": 8}
    sizes |= {"in_channels": 12, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
    vae, transformer = create_random_vae(shift_factor=0.1), FluxTransformer2DModel(**sizes).eval()
    stock = FluxPipeline(FlowMatchEulerDiscreteScheduler(), vae, None, None, None, None, transformer)
    stock.save_pretrained(tmp_path / "stock")
    monkeypatch.delitem(FAMILIES, "FluxPipeline")
    with pytest.raises(ProvenanceError, match="FluxPipeline is not supported"):
        WatermarkedLDMPipeline.from_pretrained(tmp_path / "stock")

    monkeypatch.setitem(FAMILIES, "FluxPipeline", Family(IMAGE, "transformer"))
    WatermarkedLDMPipeline.from_pretrained(tmp_path / "stock").save_pretrained(tmp_path / "saved")
    pipeline = WatermarkedLDMPipeline.from_pretrained(tmp_path / "saved")
    assert isinstance(pipeline, FluxPipeline)
    assert pipeline.denoiser is pipeline.transformer
    options = {"prompt_embeds": torch.ones(1, 2, 8), "pooled_prompt_embeds": torch.ones(1, 8), "height": 8, "width": 8}
    expected = generate_images(stock, None, **options)
    np.testing.assert_allclose(generate_images(pipeline, None, **options), expected, atol=1e-4)
