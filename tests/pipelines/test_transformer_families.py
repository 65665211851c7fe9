"""Saving, loading, calling and publishing the transformer families, against their stock pipelines."""

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from diffusers_provenance import ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.core.model_files import KOHYA_LORA_FILE
from diffusers_provenance.publishing.repositories import plan_model_upload
from diffusers_provenance.training.finetuning.model import save_pipeline

from ..helpers.cli import run_cli
from ..helpers.finetuned_models import create_finetuned_pipeline
from ..helpers.transformer_models import TRANSFORMER_FAMILIES

# FLUX.1 [schnell] has the classes of FLUX.1 [dev].
DISTINCT_FAMILIES = [family for family in TRANSFORMER_FAMILIES if family != "flux-schnell"]


def generate_images(pipeline, **options):
    defaults = {"prompt": "a fox", "num_inference_steps": 2, "output_type": "np", "generator": torch.manual_seed(1)}
    return pipeline(**{"max_sequence_length": 16} | defaults | options).images


def get_stock_kwargs(family, side):
    binning = {"use_resolution_binning": False} if family == "sana" else {}
    return {"height": side, "width": side} | binning


@pytest.mark.parametrize("use_lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_a_saved_model_gives_the_stock_output_at_its_trained_size(get_base_directory, family, use_lora, tmp_path):
    base_directory = get_base_directory(family)
    trained, options = create_finetuned_pipeline(base_directory, use_lora=use_lora, rank=2, lora_alpha=5)
    side = trained.sample_shape[0]
    expected = generate_images(trained)
    assert expected.shape == (1, side, side, 3)
    save_pipeline(trained, tmp_path, options)

    loaded = WatermarkedLDMPipeline.from_pretrained(tmp_path)
    np.testing.assert_allclose(generate_images(loaded), expected, atol=1e-4)
    stock = DiffusionPipeline.from_pretrained(base_directory if use_lora else tmp_path)
    assert isinstance(loaded, type(stock))
    if use_lora:
        assert np.abs(generate_images(stock, **get_stock_kwargs(family, side)) - expected).max() > 0.01
        stock.load_lora_weights(tmp_path)
    np.testing.assert_allclose(generate_images(stock, **get_stock_kwargs(family, side)), expected, atol=1e-4)

    saved_names = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert KOHYA_LORA_FILE not in saved_names
    assert set(plan_model_upload(tmp_path, "acme/v1", base_model="org/base").files) == saved_names


@pytest.mark.parametrize("family", ["flux2-klein", "sana"])
def test_arguments_override_the_trained_size(get_base_directory, family):
    pipeline, _ = create_finetuned_pipeline(get_base_directory(family))
    side = pipeline.sample_shape[0]
    assert generate_images(pipeline, width=2 * side).shape == (1, side, 2 * side, 3)
    latents = generate_images(pipeline, output_type="latent")
    assert latents.shape[1] == pipeline.vae.config.latent_channels


@pytest.mark.parametrize("family", ["flux-dev", "qwen-image"])
def test_guidance_kwargs_change_the_output(get_base_directory, family):
    pipeline, _ = create_finetuned_pipeline(get_base_directory(family))
    options = {"prompt": ["a fox", "a cat"], "max_sequence_length": 256}  # longer than Qwen-Image's prompt template
    low, default, high = (
        generate_images(pipeline, **options, **pipeline.get_guidance_kwargs(scale, 2)) for scale in (1.0, None, 9.0)
    )
    assert min(np.abs(low - default).max(), np.abs(high - default).max()) > 1e-4


def test_flux_pads_prompts_to_the_tokenizers_length_by_default(get_base_directory):
    pipeline, _ = create_finetuned_pipeline(get_base_directory("flux-dev"))
    pipeline.tokenizer_2.model_max_length = 16
    actual = pipeline("a fox", num_inference_steps=2, output_type="np", generator=torch.manual_seed(1)).images
    np.testing.assert_array_equal(actual, generate_images(pipeline))


def test_the_generate_command_samples_a_lora_at_its_trained_size(get_base_directory, tmp_path):
    pipeline, options = create_finetuned_pipeline(get_base_directory("qwen-image"), use_lora=True, rank=2)
    save_pipeline(pipeline, tmp_path / "lora", options)
    flags = ["--prompt", "a fox", "--num-images", 2, "--steps", 2, "--guidance-scale", 3, "--dtype", "bfloat16"]
    assert run_cli("generate", tmp_path / "lora", "--output", tmp_path / "samples", *flags) == 0
    sizes = [Image.open(path).copy().size for path in (tmp_path / "samples").rglob("*.png")]
    assert sizes == [pipeline.sample_shape] * 2


def test_a_published_model_loads_and_its_card_names_the_prompt(get_base_directory, hub):
    pipeline, _ = create_finetuned_pipeline(get_base_directory("flux2-klein"))
    pipeline.push_to_hub("acme/v1")
    loaded = WatermarkedLDMPipeline.from_pretrained("acme/v1")
    np.testing.assert_allclose(generate_images(loaded), generate_images(pipeline), atol=1e-4)
    assert "pipe(prompt=" in hub.read_card("acme/v1").text  # the first positional argument is an image


def test_a_flow_matching_model_has_no_prediction_type(get_base_directory):
    with pytest.raises(ProvenanceError, match="--prediction_type does not apply"):
        create_finetuned_pipeline(get_base_directory("flux-dev"), prediction_type="epsilon")
