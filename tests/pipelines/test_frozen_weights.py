"""The precision and the lifetime of the weights that fine-tuning does not train."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from diffusers_provenance import WatermarkedLDMPipeline
from diffusers_provenance.models.backbones import create_backbone
from diffusers_provenance.training.finetuning.model import (
    create_teacher,
    get_lora_parameters,
    release_text_encoders,
    restore_text_encoders,
    save_pipeline,
    use_sampling_precision,
)

from ..helpers.finetuned_models import create_finetuned_pipeline, load_training_pipeline
from ..helpers.latent_models import create_conditional_pipeline


@pytest.mark.parametrize(
    ("family", "precision", "use_lora", "text_dtype", "denoiser_dtype"),
    [
        ("flux-dev", "bf16", True, torch.bfloat16, torch.bfloat16),
        ("flux-dev", "fp16", True, torch.bfloat16, torch.float16),
        ("sdxl", "fp16", False, torch.float16, torch.float32),
    ],
)
def test_frozen_weights_load_in_half_precision(
    get_base_directory, family, precision, use_lora, text_dtype, denoiser_dtype
):
    pipeline, _ = load_training_pipeline(get_base_directory(family), precision, use_lora=use_lora)
    assert (pipeline.text_encoder.dtype, pipeline.text_encoder_2.dtype) == (text_dtype, text_dtype)
    assert (pipeline.denoiser.dtype, pipeline.vae.dtype) == (denoiser_dtype, torch.float32)


def test_a_float16_denoiser_samples_with_bfloat16_text_encoders(get_base_directory):
    pipeline, _ = create_finetuned_pipeline(get_base_directory("flux-dev"), "fp16", use_lora=True, rank=2)
    with use_sampling_precision(pipeline.denoiser, SimpleNamespace(mixed_precision="fp16", device=pipeline.device)):
        images = pipeline("a fox", num_inference_steps=1, max_sequence_length=8, output_type="pt").images
    assert images.isfinite().all()


def test_a_denoiser_that_a_lora_is_merged_into_loads_in_float32(tmp_path):
    create_conditional_pipeline().save_pretrained(tmp_path)
    assert load_training_pipeline(tmp_path, "bf16", use_lora=True)[0].denoiser.dtype == torch.float32


def test_a_full_model_is_saved_with_the_exact_text_encoders(get_base_directory, tmp_path):
    pipeline, options = create_finetuned_pipeline(get_base_directory("flux-dev"), "bf16")
    expected = create_backbone(pipeline).encode_prompts(["a fox"])
    reference = weakref.ref(next(pipeline.text_encoder_2.parameters()).untyped_storage())
    release_text_encoders(pipeline)
    assert reference() is None

    save_pipeline(pipeline, tmp_path, options)
    saved, base = map(WatermarkedLDMPipeline.from_pretrained, (tmp_path, get_base_directory("flux-dev")))
    for name in ("text_encoder", "text_encoder_2", "vae"):
        torch.testing.assert_close(getattr(saved, name).state_dict(), getattr(base, name).state_dict(), rtol=0, atol=0)
    restore_text_encoders(pipeline, options, "bf16")
    torch.testing.assert_close(create_backbone(pipeline).encode_prompts(["a fox"]), expected, rtol=0, atol=0)


def test_a_continued_lora_is_not_rounded_and_its_teacher_shares_the_frozen_weights(get_base_directory, tmp_path):
    first, options = create_finetuned_pipeline(get_base_directory("flux-dev"), "bf16", use_lora=True, rank=2)
    expected = list(get_lora_parameters(first.denoiser).values())
    assert {parameter.dtype for parameter in expected} == {torch.float32}
    save_pipeline(first, tmp_path, options)

    pipeline, options = load_training_pipeline(tmp_path, "bf16", use_lora=True)
    teacher = create_teacher(pipeline.denoiser, "bf16", use_lora=True)
    adapter = get_lora_parameters(pipeline.denoiser)
    torch.testing.assert_close(list(adapter.values()), expected, rtol=0, atol=0)
    for name, parameter in pipeline.denoiser.named_parameters():
        assert (teacher.get_parameter(name).data_ptr() == parameter.data_ptr()) == (name not in adapter)
    release_text_encoders(pipeline)
    restore_text_encoders(pipeline, options, "bf16")
    assert pipeline.text_encoder_2.dtype == torch.bfloat16
