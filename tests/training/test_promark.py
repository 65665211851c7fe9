"""Fine-tuning a pixel model, on a UNet too small to learn a watermark."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from PIL import Image

from diffusers_provenance import Registry, WatermarkedLDMPipeline
from diffusers_provenance.core.model_files import KOHYA_LORA_FILE, LORA_FILE
from diffusers_provenance.evaluation import sampling
from diffusers_provenance.evaluation.criteria import WatermarkCheck
from diffusers_provenance.training import trainer
from diffusers_provenance.training.promark import main

from ..helpers.images import create_tiny_pipeline
from ..helpers.stored_formats import FORMAT_1
from ..helpers.training import FAILURE, USAGE_ERROR, assert_fails, assert_not_learned, load_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*expect unmarked samples")


@pytest.fixture
def quick_flags(flags):
    return partial(flags, max_train_steps=2, mark_strength=1)


def test_a_failed_run_gives_its_reason_and_leaks_no_key(flags, tmp_path, capsys):
    document = assert_not_learned(main, flags(registry=None, checkpointing_steps=2, report_to="tensorboard"))
    output, model = capsys.readouterr(), tmp_path / "model"
    assert "--max_train_steps" in document["reason"] in output.err
    assert "were learned" not in output.out
    assert list(document["training"]["teaching"].items())[1:] == [("alpha", 0.35), ("withheld", 0.5), ("probe", 0)]
    assert list((model / "logs").rglob("events.*"))
    with pytest.warns(UserWarning, match="did not learn"):
        assert WatermarkedLDMPipeline.from_pretrained(model).labels == ["hills", "planets", "towers"]
    key = json.loads((tmp_path / "model-registry" / "secret.json").read_text())["key"]
    stored = b"".join(file.read_bytes() for file in model.rglob("*") if file.is_file())
    assert key.encode() not in stored
    assert bytes.fromhex(key) not in stored


@pytest.mark.parametrize(
    "changes",
    [
        {"use_lora": True, "rank": 2, "mixed_precision": "bf16"},
        {"prediction_type": "v_prediction", "random_flip": True, "gradient_checkpointing": True},
        {"conditioning": "none", "resolution": 48, "dataloader_num_workers": 1},
        {"max_train_steps": None, "num_train_epochs": 1, "train_batch_size": 10, "recipe": "paper"},
    ],
)
def test_a_model_trains_and_reloads_with_each_option(quick_flags, base_dir, tmp_path, changes, monkeypatch):
    if "dataloader_num_workers" in changes:  # a forked worker need not import the package again
        monkeypatch.setattr(trainer, "DataLoader", partial(trainer.DataLoader, multiprocessing_context="fork"))
    training = assert_not_learned(main, quick_flags(**changes))["training"]
    assert (training["steps"], training["teaching"]["probe"] > 0) == (2, "conditioning" in changes)
    pipeline = WatermarkedLDMPipeline.from_pretrained(tmp_path / "model")
    assert pipeline(num_inference_steps=2).images[0].width == changes.get("resolution", 32)
    assert pipeline.scheduler.config.prediction_type == changes.get("prediction_type", "epsilon")
    assert bool(pipeline.labels) == ("conditioning" not in changes)
    assert not torch.equal(pipeline.unet.conv_in.weight, load_weights(base_dir)["conv_in.weight"])


def test_a_frozen_trunk_does_not_change(quick_flags, base_dir, tmp_path):
    assert main(quick_flags(freeze_trunk=True, unmarked=True)) == 0
    before, after = load_weights(base_dir), load_weights(tmp_path / "model")
    assert torch.equal(after["conv_in.weight"], before["conv_in.weight"])
    assert not torch.equal(after["conv_out.weight"], before["conv_out.weight"])


def test_a_trained_model_takes_more_concepts(quick_flags, registry_dir, tmp_path):
    assert_not_learned(main, quick_flags("first", concepts="towers,planets"))
    options = {"pretrained_model_name_or_path": tmp_path / "first", "concepts": "hills"}
    assert_fails(main, quick_flags("unused", registry=None, **options), USAGE_ERROR, "as --registry")
    assert_not_learned(main, quick_flags("second", **options))
    assert WatermarkedLDMPipeline.from_pretrained(tmp_path / "second").labels == ["planets", "towers", "hills"]
    assert Registry.from_pretrained(registry_dir).codebook.names == ["ana", "bo", "cy", "planets", "towers", "hills"]


def test_a_revoked_concept_is_refused_before_training(flags, registry, registry_dir, tmp_path):
    registry.add(["hills"])
    registry.update("hills", revoke=True)
    registry.save_pretrained(registry_dir)
    assert_fails(main, flags(), USAGE_ERROR, "revoked.*'hills'; remove its samples")
    assert_fails(
        main,
        flags(pretrained_model_name_or_path=FORMAT_1 / "promark-model", concepts="towers"),
        USAGE_ERROR,
        "revoked.*'hills'; the base model",
    )
    assert not (tmp_path / "model/unet").exists()


def test_a_stock_conditional_base_needs_one_concept_for_each_label(quick_flags, tmp_path):
    create_tiny_pipeline(num_class_embeds=2).save_pretrained(tmp_path / "base")
    assert_fails(main, quick_flags(pretrained_model_name_or_path=tmp_path / "base"), USAGE_ERROR, "2 class labels")
    assert_not_learned(main, quick_flags(pretrained_model_name_or_path=tmp_path / "base", concepts="hills,towers"))


def test_bad_data_stops_the_run_before_anything_is_written(flags, image_directory, tmp_path):
    data = shutil.copytree(image_directory, tmp_path / "data")
    (data / "hills" / "bad.png").write_text("junk")
    assert_fails(main, flags(train_data_dir=data, registry=None), USAGE_ERROR, r"bad\.png")
    (data / "hills" / "bad.png").unlink()
    for file in (data / "towers").iterdir():
        Image.new("RGB", (32, 32), "tomato").save(file)
    pattern = "'towers' cannot carry a watermark at 32 x 32 pixels in colour"
    assert_fails(main, flags(train_data_dir=data, registry=None), USAGE_ERROR, pattern)
    assert not list(tmp_path.glob("model*"))


def test_a_flat_directory_trains_one_concept(quick_flags, image_directory, tmp_path, capsys):
    assert_not_learned(main, quick_flags(train_data_dir=image_directory / "hills", concept="Ana Lee"))
    assert re.search(r"6 images of 1 concept:.*Ana Lee\W+6", capsys.readouterr().out, re.DOTALL)
    assert WatermarkedLDMPipeline.from_pretrained(tmp_path / "model").marks.concepts == ["Ana Lee"]


def test_a_concept_whose_samples_are_all_blocked_is_not_learned(quick_flags, monkeypatch):
    generate_samples = sampling.generate_samples

    def block_hills(*arguments, **options):
        return [sample for sample in generate_samples(*arguments, **options) if sample.label != ("hills",)]

    monkeypatch.setattr(sampling, "generate_samples", block_hills)
    monkeypatch.setattr(WatermarkCheck, "find_attribution_failure", lambda _: None)  # the blocking alone fails the run
    document = assert_not_learned(main, quick_flags())
    assert document["blocked"] == 4
    assert "blocked every sample of 'hills'" in document["reason"]


def test_a_model_replaces_a_lora_even_if_every_sample_is_blocked(quick_flags, tmp_path, monkeypatch):
    def block_all(*_, **__):
        raise sampling.AllSamplesBlocked("the safety checker blocked every sample")

    monkeypatch.setattr(sampling, "generate_samples", block_all)
    (tmp_path / "model").mkdir()
    for name in (LORA_FILE, KOHYA_LORA_FILE):
        (tmp_path / "model" / name).touch()
    assert_fails(main, quick_flags(), FAILURE, "not checked: the safety checker blocked")
    assert json.loads((tmp_path / "model/marks.json").read_text())["status"] == "unchecked"
    assert not list((tmp_path / "model").glob("*.safetensors"))
