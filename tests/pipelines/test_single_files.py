"""Single-file checkpoints, and the instructions that convert pickled weights."""

import json
import shlex
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import HfApi
from safetensors.torch import load_file, save_file

from diffusers_provenance import ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.pipelines.loading import load_autoencoder
from diffusers_provenance.publishing.repositories import plan_model_upload
from diffusers_provenance.training.finetuning.model import release_text_encoders, restore_text_encoders, save_pipeline

from ..helpers.finetuned_models import create_finetuned_pipeline
from ..helpers.latent_models import create_random_vae, create_stock_pipeline, create_watermarked_pipeline
from ..helpers.single_files import DENOISER_PREFIX, write_single_file
from ..helpers.stored_formats import FORMAT_2


def get_weights(pipeline):
    models = {name: model for name, model in pipeline.components.items() if isinstance(model, torch.nn.Module)}
    return {name: model.state_dict() for name, model in models.items()}


def assert_same_weights(actual, expected):
    torch.testing.assert_close(get_weights(actual), get_weights(expected), rtol=0, atol=0)


def copy_configs(directory, output_directory):
    return shutil.copytree(directory, output_directory, ignore=shutil.ignore_patterns("*.safetensors"))


def upload_directory(hub, repo_id, directory):
    HfApi().create_repo(repo_id)
    paths = [path for path in directory.rglob("*") if path.is_file()]
    hub.repos[repo_id].commits.append({path.relative_to(directory).as_posix(): path.read_bytes() for path in paths})


def run_conversion_command(error):
    """Run the last line of the message in this process, as the shell would pass it to Python."""
    program, flag, code = shlex.split(str(error.value).splitlines()[-1])
    assert (program, flag) == ("python", "-c")
    exec(code, {})


@pytest.fixture
def checkpoint_path(tmp_path):
    (tmp_path / "files").mkdir()
    return write_single_file(create_stock_pipeline("sd1"), tmp_path / "files" / "model.safetensors")


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_a_whole_checkpoint_needs_only_configs(get_base_directory, family, tmp_path):
    stock = create_stock_pipeline(family)
    path = write_single_file(stock, tmp_path / "model.safetensors")
    config = copy_configs(get_base_directory(family), tmp_path / "config")
    pipeline = WatermarkedLDMPipeline.from_single_file(path, config=config)
    assert isinstance(pipeline, type(stock))
    assert_same_weights(pipeline, stock)


@pytest.mark.parametrize("family", ["flux-dev", "sd3", "qwen-image"])
def test_a_transformer_file_takes_the_other_components_from_the_config(get_base_directory, family, tmp_path):
    stock = DiffusionPipeline.from_pretrained(get_base_directory(family))
    torch.nn.init.normal_(stock.transformer.proj_out.weight)
    path = write_single_file(stock, tmp_path / "model.safetensors")
    assert_same_weights(WatermarkedLDMPipeline.from_pretrained(path, config=get_base_directory(family)), stock)
    with pytest.raises(ProvenanceError, match=r"does not match the unet of .*: missing"):
        WatermarkedLDMPipeline.from_pretrained(path, config=get_base_directory("sd1"))


def test_a_file_does_not_inherit_the_watermarks_of_its_config(checkpoint_path, tmp_path):
    create_watermarked_pipeline("sd1").save_pretrained(tmp_path / "config")
    pipeline = WatermarkedLDMPipeline.from_single_file(checkpoint_path, config=tmp_path / "config")
    assert (pipeline.marks, pipeline.codebook) == (None, None)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{DENOISER_PREFIX}out.2.bias", None, r"missing 'conv_out\.bias'"),
        (f"{DENOISER_PREFIX}out.2.bias", torch.zeros(7), r"conv_out\.bias"),
        (f"{DENOISER_PREFIX}middle_block.1.extra.bias", torch.zeros(1), "unexpected"),
        (f"{DENOISER_PREFIX}out.2.scale_weight", torch.ones(1), "is quantised"),
        ("cond_stage_model.transformer.text_model.final_layer_norm.bias", None, "missing 'final_layer_norm"),
    ],
)
def test_tensors_must_match_the_config(get_base_directory, checkpoint_path, tmp_path, key, tensor, message):
    tensors = {name: value for name, value in (load_file(checkpoint_path) | {key: tensor}).items() if value is not None}
    save_file(tensors, path := tmp_path / "changed.safetensors")
    with pytest.raises(ProvenanceError, match=message):
        WatermarkedLDMPipeline.from_single_file(path, config=get_base_directory("sd1"))


def test_invalid_names_and_options_are_rejected(get_base_directory, tmp_path):
    directory, path = get_base_directory("sd1"), tmp_path / "model.safetensors"
    with pytest.raises(ProvenanceError, match="is not a file"):
        WatermarkedLDMPipeline.from_pretrained(path)
    path.write_text("truncated")
    with pytest.raises(ProvenanceError, match="cannot load"):
        WatermarkedLDMPipeline.from_pretrained(path)
    save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ProvenanceError, match=r"cannot infer .* `config=`"):
        WatermarkedLDMPipeline.from_pretrained(path)
    with pytest.raises(ProvenanceError, match="use from_pretrained"):
        WatermarkedLDMPipeline.from_single_file(directory)
    with pytest.raises(ProvenanceError, match="single-file checkpoint only"):
        WatermarkedLDMPipeline.from_pretrained(directory, config=directory)


def test_a_lora_of_a_local_file_reloads_and_is_published_without_its_paths(
    get_base_directory, checkpoint_path, tmp_path
):
    config = str(copy_configs(get_base_directory("sd1"), tmp_path / "config"))
    trained, options = create_finetuned_pipeline(checkpoint_path, use_lora=True, rank=2, single_file_config=config)
    release_text_encoders(trained)
    save_pipeline(trained, directory := tmp_path / "lora", options)
    restore_text_encoders(trained, options, "no")
    trained.fuse_lora()
    trained.unload_lora_weights()
    assert_same_weights(WatermarkedLDMPipeline.from_pretrained(directory), trained)

    with pytest.raises(ProvenanceError, match="name its Hub id with --base-model"):
        plan_model_upload(directory, "acme/lora")
    with pytest.raises(ProvenanceError, match="takes its configs from the directory"):
        plan_model_upload(directory, "acme/lora", base_model="org/files/model.safetensors")
    marks = json.loads(plan_model_upload(directory, "acme/lora", base_model="org/base").files["marks.json"])
    assert (marks["format_version"], marks["base"]["name"], "config" in marks["base"]) == (1, "org/base", False)


def test_a_hub_file_infers_its_config(get_base_directory, checkpoint_path, hub, tmp_path):
    checkpoint_path.with_name("README.md").write_text("---\nlicense: mit\n---\n")
    upload_directory(hub, "org/files", checkpoint_path.parent)
    config = copy_configs(get_base_directory("sd1"), tmp_path / "config")
    upload_directory(hub, "stable-diffusion-v1-5/stable-diffusion-v1-5", config)
    trained, options = create_finetuned_pipeline("org/files/model.safetensors", use_lora=True, rank=2)
    assert (trained.card_metadata.base_model, trained.card_metadata.licence) == ("org/files", {"license": "mit"})
    release_text_encoders(trained)
    restore_text_encoders(trained, options, "no")
    trained.push_to_hub("acme/lora")
    trained.fuse_lora()
    trained.unload_lora_weights()
    assert_same_weights(WatermarkedLDMPipeline.from_pretrained("acme/lora"), trained)
    with pytest.raises(ProvenanceError, match=r"org/files has no file other\.safetensors"):
        WatermarkedLDMPipeline.from_single_file("https://huggingface.co/org/files/blob/main/other.safetensors")


def test_a_version_2_marks_file_loads(get_base_directory, checkpoint_path, tmp_path, monkeypatch):
    trained, options = create_finetuned_pipeline(get_base_directory("sd1"), use_lora=True, rank=2)
    save_pipeline(trained, tmp_path / "lora", options)
    shutil.copy(FORMAT_2 / "single-file-lora" / "marks.json", tmp_path / "lora")
    copy_configs(get_base_directory("sd1"), tmp_path / "config")
    monkeypatch.chdir(tmp_path)
    assert WatermarkedLDMPipeline.from_pretrained("lora").sample_shape == (16, 16)


@pytest.mark.parametrize("name", ["it's.ckpt", "org/files/model.bin"])
def test_the_command_converts_a_pickled_file(checkpoint_path, name, hub, tmp_path, monkeypatch):
    tensors, path = load_file(checkpoint_path), checkpoint_path.with_name(name.rpartition("/")[2])
    torch.save({"state_dict": tensors, "global_step": 7} if path.suffix == ".ckpt" else tensors, path)
    upload_directory(hub, "org/files", path.parent)
    expected = {key: tensor.clone() for key, tensor in tensors.items()}
    checkpoint_path.unlink()
    monkeypatch.chdir(path.parent)
    with pytest.raises(ProvenanceError, match="is a pickle") as error:
        WatermarkedLDMPipeline.from_pretrained(name)
    run_conversion_command(error)
    torch.testing.assert_close(load_file(path.with_suffix(".safetensors")), expected, rtol=0, atol=0)


def test_the_command_converts_a_directory_with_bin_weights(get_base_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(get_base_directory("sd1"), "model")
    create_random_vae().save_pretrained("vae")
    for path in list(tmp_path.rglob("*.safetensors")):
        torch.save(load_file(path), path.with_name("pytorch_model.bin" if path.stem == "model" else f"{path.stem}.bin"))
        path.unlink()
    for load_model, name in [(WatermarkedLDMPipeline.from_pretrained, "model"), (load_autoencoder, "vae")]:
        with pytest.raises(ProvenanceError, match=f"then load {name}-safetensors") as error:
            load_model(name)
        run_conversion_command(error)
    assert_same_weights(WatermarkedLDMPipeline.from_pretrained("model-safetensors"), create_stock_pipeline("sd1"))
    torch.testing.assert_close(load_autoencoder("vae-safetensors").state_dict(), create_random_vae().state_dict())
