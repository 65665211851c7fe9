"""What users of stock pipelines expect: `DiffusionPipeline`, callbacks, `torch.compile`, copying and pickling."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, EulerDiscreteScheduler
from safetensors.torch import load_file

from diffusers_provenance import DualMarkAudioPipeline, MirrorDiffusionPipeline, ProvenanceError
from diffusers_provenance.mirror import Cube
from diffusers_provenance.pipelines.auto import load_pipeline

from ..helpers.audio_models import create_stock_audio_pipeline
from ..helpers.images import create_tiny_pipeline
from ..helpers.latent_models import (
    create_conditional_pipeline,
    create_lora_pipeline,
    create_random_vae,
    create_watermarked_pipeline,
)
from ..helpers.mirror_models import create_mirror_image_pipeline, create_polytope_registry, create_table_pipeline
from . import load_with_diffusers
from .load_with_diffusers import generate_sample


def create_audio_pipeline(family="audioldm", **overrides):
    return DualMarkAudioPipeline.from_pipe(create_stock_audio_pipeline(family), **overrides)


FACTORIES = {
    "unet2d": create_conditional_pipeline,
    "table": create_table_pipeline,
    "audioldm": create_audio_pipeline,
    "sd1": lambda: create_watermarked_pipeline("sd1"),
}


def test_diffusers_alone_samples_correctly_or_says_what_to_call(hub, tmp_path):
    loadable = {
        "ddim": create_tiny_pipeline(),
        "ddpm": create_tiny_pipeline(DDPMScheduler()),
        "sd1": create_watermarked_pipeline("sd1"),
        "audioldm": create_audio_pipeline(),
    }
    instructed = {
        "euler": (create_tiny_pipeline(EulerDiscreteScheduler()), "WatermarkedLDMPipeline"),
        "conditional": (create_conditional_pipeline(), "WatermarkedLDMPipeline"),
        "latent": (create_tiny_pipeline(vae=create_random_vae()), "WatermarkedLDMPipeline"),
        "conditional-latent": (create_conditional_pipeline(create_random_vae()), "WatermarkedLDMPipeline"),
        "lora": (create_lora_pipeline("acme/base"), "WatermarkedLDMPipeline"),
        "griffin-lim": (create_audio_pipeline(vocoder=None), "DualMarkAudioPipeline"),
        "table": (create_table_pipeline(), "MirrorDiffusionPipeline"),
        "cube": (create_mirror_image_pipeline(Cube(-1, 1)), "MirrorDiffusionPipeline"),
        "dual": (create_mirror_image_pipeline(registry=create_polytope_registry()), "MirrorDiffusionPipeline"),
    }
    for name, pipeline in (loadable | {name: pipeline for name, (pipeline, _) in instructed.items()}).items():
        (pipeline.save_adapter if name == "lora" else pipeline.save_pretrained)(tmp_path / name)
    for name in ("conditional", "lora", "table"):
        instructed[name][0].push_to_hub(f"acme/{name}")
        instructed[f"acme/{name}"] = instructed[name]
    assert not any(tmp_path.rglob("*.py"))

    command = [sys.executable, load_with_diffusers.__file__, "results.json", *loadable, *instructed]
    subprocess.run(command, cwd=tmp_path, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    for name, pipeline in loadable.items():
        expected = generate_sample(pipeline)
        np.testing.assert_allclose(results[name], expected, atol=0.01 * expected.std(), err_msg=name)
    for name, (_, class_name) in instructed.items():
        assert f"Load this model with diffusers_provenance.{class_name}.from_pretrained()" in results[name], name


@pytest.mark.parametrize(
    ("name", "arguments", "tensor_name"),
    [
        ("unet2d", {"prompt": "ana"}, "class_labels"),
        ("table", {"prompt": "north"}, "latents"),
        ("audioldm", {"prompt": "a harp", "audio_length_in_s": 0.2}, "prompt_embeds"),
    ],
)
def test_callbacks_read_and_replace_the_requested_tensors(name, arguments, tensor_name):
    pipeline, calls = FACTORIES[name](), []

    def generate(callback, **options):
        options |= {"num_inference_steps": 2, "generator": torch.manual_seed(1), "output_type": "np"}
        return pipeline(**arguments, callback_on_step_end=callback, **options)[0]

    def record_call(caller, step, timestep, tensors):
        calls.append((caller, step, tuple(tensors)))
        return tensors

    def zero_tensors(caller, step, timestep, tensors):
        return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}

    names, expected = pipeline._callback_tensor_inputs, generate(record_call)
    np.testing.assert_array_equal(generate(record_call, callback_on_step_end_tensor_inputs=names), expected)
    assert calls == [(pipeline, step, keys) for keys in (("latents",), names) for step in (0, 1)]
    assert not np.array_equal(generate(zero_tensors, callback_on_step_end_tensor_inputs=[tensor_name]), expected)
    with pytest.raises(ProvenanceError, match="callback_on_step_end_tensor_inputs must be among"):
        generate(record_call, callback_on_step_end_tensor_inputs=["mask"])


@pytest.mark.parametrize("name", FACTORIES)
def test_a_compiled_denoiser_samples_and_saves(name, tmp_path):
    pipeline = FACTORIES[name]()
    expected, labels = generate_sample(pipeline), pipeline.labels
    pipeline.denoiser = torch.compile(pipeline.denoiser, backend="eager")
    assert pipeline.unet is pipeline.denoiser
    pipeline = type(pipeline).from_pipe(pipeline)
    # Tracing a UNet takes seconds, so only the smallest model is traced. The others still run through the wrapper.
    with torch.compiler.set_stance("default" if name == "table" else "force_eager"):
        np.testing.assert_allclose(generate_sample(pipeline), expected, atol=1e-5)
    if name == "unet2d":
        assert pipeline.unconditional_unet("ana").class_embedding is None
    pipeline.save_pretrained(tmp_path)
    loaded = load_pipeline(tmp_path)
    assert pipeline.labels == loaded.labels == labels
    np.testing.assert_allclose(generate_sample(loaded), expected, atol=0.01 * expected.std())


def test_a_compiled_lora_saves_the_same_tensor_names(tmp_path):
    pipeline = create_lora_pipeline("acme/base")
    pipeline.save_adapter(tmp_path / "eager")
    pipeline.unet = torch.compile(pipeline.unet, backend="eager")
    pipeline.save_adapter(tmp_path / "compiled")
    for path in (tmp_path / "eager").glob("*.safetensors"):
        assert load_file(tmp_path / "compiled" / path.name).keys() == load_file(path).keys()


@pytest.mark.parametrize("name", [*FACTORIES, "projected"])
def test_a_copy_gives_the_same_samples(name):
    if name == "projected":
        pipeline = MirrorDiffusionPipeline.project(create_tiny_pipeline(), create_polytope_registry(), "ana")
    else:
        pipeline = FACTORIES[name]()
    expected = generate_sample(pipeline)
    for duplicate in (copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))):
        assert type(duplicate) is type(pipeline)
        assert duplicate.unet is not pipeline.unet
        assert (duplicate.labels, duplicate.marks) == (pipeline.labels, pipeline.marks)
        np.testing.assert_array_equal(generate_sample(duplicate), expected)
