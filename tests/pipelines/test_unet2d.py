"""The unconditional and class-conditional family."""

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDPMPipeline, DDPMScheduler, DPMSolverMultistepScheduler, EulerDiscreteScheduler

from diffusers_provenance import ProvenanceError, WatermarkedLDMPipeline

from ..helpers.images import create_tiny_pipeline
from ..helpers.latent_models import create_conditional_pipeline, create_random_vae, generate_images


@pytest.fixture(scope="module")
def pipeline():
    return create_conditional_pipeline()


@pytest.mark.parametrize(("stock_class", "scheduler"), [(DDIMPipeline, None), (DDPMPipeline, DDPMScheduler())])
def test_stock_pipelines_give_the_same_images(tmp_path, stock_class, scheduler):
    pipeline = create_tiny_pipeline(scheduler)
    pipeline.save_pretrained(tmp_path)
    expected = generate_images(stock_class.from_pretrained(tmp_path), batch_size=2)
    np.testing.assert_allclose(generate_images(pipeline, batch_size=2), expected, atol=1e-5)


def test_an_unconditional_unet_keeps_one_label(pipeline):
    stock = DDIMPipeline(pipeline.unconditional_unet("ana"), pipeline.scheduler)
    np.testing.assert_allclose(generate_images(stock), generate_images(pipeline, "ana"), atol=1e-4)


def test_prompts_select_labels(pipeline):
    images = generate_images(pipeline, ["ANA", "bo"], num_images_per_prompt=2)
    np.testing.assert_array_equal(images, generate_images(pipeline, class_labels=[1, 1, 0, 0]))
    assert np.abs(generate_images(pipeline, "ana") - generate_images(pipeline, "bo")).max() > 1e-3
    assert generate_images(pipeline, batch_size=3).shape == (3, 32, 32, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "cy"}, "unknown concept 'cy'"),
        ({"class_labels": 2}, "2 class labels"),
        ({"prompt": "ana", "class_labels": 0}, "not both"),
        ({"output_type": "jpeg"}, "output_type"),
        ({"num_inference_steps": 0}, "num_inference_steps"),
    ],
)
def test_invalid_arguments_are_rejected(pipeline, options, message):
    with pytest.raises(ProvenanceError, match=message):
        pipeline(**options)


def test_saving_keeps_the_labels_and_the_codebook(pipeline, tmp_path):
    pipeline.save_pretrained(tmp_path)
    loaded = WatermarkedLDMPipeline.from_pretrained(tmp_path)
    assert (loaded.labels, loaded.codebook.concepts) == (["bo", "ana"], pipeline.codebook.concepts)
    np.testing.assert_allclose(generate_images(loaded, "bo"), generate_images(pipeline, "bo"), atol=1e-5)
    assert generate_images(loaded.to(torch.bfloat16), "bo", output_type="pt").dtype == torch.bfloat16


def test_a_vae_decodes_the_latents(tmp_path):
    vae = create_random_vae(scaling_factor=0.5)
    create_tiny_pipeline(vae=vae, sample_size=8).save_pretrained(tmp_path)
    pipeline = WatermarkedLDMPipeline.from_pretrained(tmp_path)
    expected = vae.decode(generate_images(pipeline, output_type="latent") / 0.5).sample
    torch.testing.assert_close(generate_images(pipeline, output_type="pt"), (expected / 2 + 0.5).clamp(0, 1))


@pytest.mark.parametrize("scheduler", [EulerDiscreteScheduler(), DPMSolverMultistepScheduler()])
def test_other_schedulers_run(scheduler):
    assert generate_images(create_tiny_pipeline(scheduler)).std() > 0
