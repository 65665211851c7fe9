"""The checks and options of `from_pretrained`, and the files of `save_pretrained`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import HfApi, constants
from safetensors.torch import load_file, save_file

from diffusers_provenance import MirrorDiffusionPipeline, ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.pipelines.auto import load_pipeline
from diffusers_provenance.pipelines.loading import load_autoencoder

from ..helpers.images import create_image_registry, create_tiny_pipeline
from ..helpers.latent_models import (
    create_conditional_pipeline,
    create_lora_pipeline,
    create_random_vae,
    create_watermarked_pipeline,
    generate_images,
)
from ..helpers.mirror_models import create_table_pipeline

UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sd1")
    create_watermarked_pipeline("sd1").save_pretrained(directory)
    return directory


@pytest.fixture
def model_directory(shared_directory, tmp_path):
    return shutil.copytree(shared_directory, tmp_path / "model")


def update_index(directory, entries):
    path = directory / "model_index.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def update_weights(path, changes):
    """`None` removes a tensor."""
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("path", "changes", "message"),
    [
        (UNET_WEIGHTS, {"conv_out.bias": None}, r"missing 'conv_out\.bias'"),
        (UNET_WEIGHTS, {"extra.bias": torch.zeros(1)}, r"unexpected 'extra\.bias'"),
        (UNET_WEIGHTS, {"conv_out.bias": torch.zeros(7)}, r"conv_out\.bias"),
        ("text_encoder/model.safetensors", {"final_layer_norm.bias": None}, r"missing '.*final_layer_norm\.bias'"),
        ("text_encoder/model.safetensors", {"final_layer_norm.bias": torch.zeros(7)}, "mismatched"),
    ],
)
def test_weights_must_match_the_config(model_directory, path, changes, message):
    update_weights(model_directory / path, changes)
    with pytest.raises(ProvenanceError, match=message):
        load_pipeline(model_directory)


def test_a_missing_buffer_is_rejected(tmp_path):
    create_table_pipeline().save_pretrained(tmp_path)
    update_weights(tmp_path / UNET_WEIGHTS, {"statistics": None})
    with pytest.raises(ProvenanceError, match="missing 'statistics'"):
        load_pipeline(tmp_path)


def test_a_standalone_autoencoder_is_checked(tmp_path):
    create_random_vae().save_pretrained(tmp_path)
    assert load_autoencoder(tmp_path).dtype == torch.float32
    update_weights(tmp_path / "diffusion_pytorch_model.safetensors", {"quant_conv.bias": None})
    with pytest.raises(ProvenanceError, match=r"missing 'quant_conv\.bias'"):
        load_autoencoder(tmp_path)


def test_only_safetensors_load(model_directory):
    path = model_directory / UNET_WEIGHTS
    torch.save(load_file(path), path.with_suffix(".bin"))
    path.unlink()
    with pytest.raises(ProvenanceError, match="no safetensors"):
        load_pipeline(model_directory, use_safetensors=False)


@pytest.mark.parametrize(
    "entry",
    [
        ["my_module", "Encoder"],
        ["transformers", "AutoModel"],
        ["transformers", "AutoTokenizer"],
        ["diffusers", "AutoModel"],
        ["diffusers", "DiffusionPipeline"],
        ["diffusers", "ModularPipeline"],
    ],
    ids=".".join,
)
def test_a_component_must_be_a_stock_class(model_directory, entry):
    update_index(model_directory, {"text_encoder": entry})
    with pytest.raises(ProvenanceError, match="not a stock component"):
        load_pipeline(model_directory)


@pytest.mark.parametrize(
    ("file_name", "entries", "options", "message"),
    [
        ("custom.py", {}, {"custom_pipeline": "custom", "trust_remote_code": True}, "'custom_pipeline'"),
        ("unet/diffusers.py", {}, {"trust_remote_code": True}, "'trust_remote_code'"),
        ("unet/diffusers.py", {}, {}, "cannot load"),
        ("None.py", {}, {}, "cannot load"),
        ("custom.py", {"_class_name": ["custom", "Pipeline"]}, {}, "with a stock class"),
    ],
)
def test_code_in_the_repository_is_not_imported(model_directory, file_name, entries, options, message):
    (model_directory / file_name).write_text("raise AssertionError('imported')")
    update_index(model_directory, entries)
    with pytest.raises(ProvenanceError, match=message):
        load_pipeline(model_directory, **options)


def test_a_directory_must_contain_the_right_model(shared_directory, tmp_path):
    with pytest.raises(ProvenanceError, match=r"no model_index\.json"):
        load_pipeline(tmp_path)
    with pytest.raises(ProvenanceError, match="use WatermarkedLDMPipeline"):
        MirrorDiffusionPipeline.from_pretrained(shared_directory)


def test_a_dtype_dict_applies_to_each_component(shared_directory, tmp_path):
    pipeline = load_pipeline(shared_directory, dtype={"unet": torch.bfloat16, "default": torch.float16})
    assert (pipeline.unet.dtype, pipeline.text_encoder.dtype) == (torch.bfloat16, torch.float16)
    create_conditional_pipeline(create_random_vae()).save_pretrained(tmp_path)
    pipeline = load_pipeline(tmp_path, torch_dtype={"unet": torch.bfloat16})
    assert (pipeline.unet.dtype, pipeline.vae.dtype) == (torch.bfloat16, torch.float32)
    assert generate_images(pipeline, "bo", num_inference_steps=1).shape == (1, 64, 64, 3)


def test_replacing_the_denoiser_warns_at_the_call(shared_directory):
    with pytest.warns(UserWarning, match="`unet=` replaces") as records:
        load_pipeline(shared_directory, unet=create_watermarked_pipeline("sd1").unet)
    assert [record.filename for record in records if "unet=" in str(record.message)] == [__file__]


def test_a_hub_id_downloads_only_the_variant(model_directory, hub):
    unet = create_watermarked_pipeline("sd1").unet
    torch.nn.init.ones_(unet.conv_out.bias)
    unet.save_pretrained(model_directory / "unet", variant="fp16", max_shard_size="50KB")
    (model_directory / "None.py").write_text("raise AssertionError('imported')")
    HfApi().create_repo("acme/v1")
    files = [path for path in model_directory.rglob("*") if path.is_file()]
    hub.repos["acme/v1"].commits.append({str(path.relative_to(model_directory)): path.read_bytes() for path in files})

    pipeline = load_pipeline("acme/v1", variant="fp16")
    assert pipeline.labels == ["ana + cy", "cy", "bo"]
    assert pipeline.unet.conv_out.bias.tolist() == [1, 1, 1]
    assert not any(Path(constants.HF_HUB_CACHE).rglob(UNET_WEIGHTS))
    assert load_pipeline("acme/v1", variant="absent").unet.conv_out.bias.tolist() != [1, 1, 1]


def test_a_lora_loads_its_base_model(model_directory, shared_directory, tmp_path):
    pipeline, directory = create_lora_pipeline(model_directory), tmp_path / "lora"
    pipeline.save_adapter(directory)
    expected, fused = generate_images(pipeline), load_pipeline(directory)
    assert np.abs(expected - generate_images(create_watermarked_pipeline("sd1"))).max() > 0.01
    np.testing.assert_allclose(generate_images(fused), expected, atol=1e-4)
    with pytest.raises(ProvenanceError, match="fuse=False"):
        fused.save_adapter(tmp_path / "copy")

    shutil.rmtree(model_directory)
    (directory / "model_index.json").unlink()  # version 0.4.0 wrote none
    unfused = load_pipeline(directory, base_model=shared_directory, fuse=False)
    np.testing.assert_allclose(generate_images(unfused), expected, atol=1e-4)
    with pytest.raises(ProvenanceError, match="would not reload"):
        unfused.save_pretrained(tmp_path / "copy")


def test_saved_files_have_no_pickle_local_path_or_concept_details(tmp_path):
    pipeline = create_conditional_pipeline()
    pipeline.codebook = create_image_registry([{"name": "ana", "owner": "Ana Ltd", "licence": "contract 7"}]).codebook
    pipeline.save_pretrained(tmp_path / "first")
    WatermarkedLDMPipeline.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    assert str(tmp_path) not in (tmp_path / "second/model_index.json").read_text()
    (concept,) = json.loads((tmp_path / "second/codebook.json").read_text())["concepts"]
    assert concept == {"name": "ana", "code": pipeline.codebook.concepts[0].code}

    create_tiny_pipeline().save_pretrained(tmp_path / "second")
    assert load_pipeline(tmp_path / "second").marks is None


def test_a_model_is_not_saved_beside_a_key(registry, tmp_path):
    registry.save_pretrained(tmp_path / "registry")
    with pytest.raises(ProvenanceError, match="registry's key"):
        create_tiny_pipeline().save_pretrained(tmp_path)


def test_pushing_leaves_the_default_visibility_to_the_hub(hub, monkeypatch, tmp_path):
    visibilities, create_repo = [], HfApi.create_repo

    def record_visibility(api, repo_id, **options):
        visibilities.append(options.get("private"))
        return create_repo(api, repo_id, **options)

    monkeypatch.setattr(HfApi, "create_repo", record_visibility)
    pipeline = create_tiny_pipeline()
    pipeline.push_to_hub("acme/a")
    pipeline.save_pretrained(tmp_path / "b", push_to_hub=True, repo_id="acme/b")
    pipeline.push_to_hub("acme/c", private=False)
    assert visibilities == [None, None, False]
