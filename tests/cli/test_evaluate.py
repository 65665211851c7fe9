"""`provenance evaluate`."""

import json
import sys

import pytest
import torch
from transformers import Dinov2Config, Dinov2Model

from ..helpers.audio import create_audio_registry
from ..helpers.cli import run_cli
from ..helpers.images import create_photo
from ..helpers.safety_checker import set_safety_flags


def save_feature_model(directory):
    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=56)
    Dinov2Model(config).save_pretrained(directory)


def test_evaluate_files_reports_attacks_controls_and_distortion(registry_dir, art, two_threads, tmp_path, capsys):
    assert run_cli("evaluate", registry_dir, "--files", art, "--edits", "--output", tmp_path / "output") == 0
    report = json.loads((tmp_path / "output" / "report.json").read_text())
    results = report["results"]
    assert list(report) == ["format_version", "fpr", "concepts", "distortion", "results", "key_fingerprint"]
    assert results["as saved"]["right"] == results["horizontal flip"]["right"] == 3
    assert results["control: unmarked"]["not_found"] == results["control: wrong key"]["not_found"] == 3
    assert report["distortion"]["PSNR"]["least"] > 36
    assert "horizontal flip" in capsys.readouterr().out


def test_evaluate_counts_no_blocked_sample(text_model_directory, registry_dir, monkeypatch, tmp_path):
    (tmp_path / "data").mkdir()
    for seed in range(2):
        create_photo(seed, (64, 64)).save(tmp_path / "data" / f"{seed}.png")
    command = ["evaluate", registry_dir, "--model", text_model_directory, "--num-images=6", "--steps=1"]
    quality = ["--unmarked", text_model_directory, "--data", tmp_path / "data", "--quality-model=fake"]
    set_safety_flags(monkeypatch, 1, 0, 0, 0, 0, 0, *(0, 0, 1, 1, 0, 0))
    monkeypatch.setattr(
        "diffusers_provenance.cli.evaluate.load_feature_extractor",
        lambda *_: lambda images: torch.stack(images).mean(dim=(2, 3)).double(),
    )
    assert run_cli(*command, *quality, "--output", tmp_path / "report") == 0
    report = json.loads((tmp_path / "report" / "report.json").read_text())
    assert report["blocked"] == {"model": 1, "unmarked": 2}
    assert [report["results"][name]["total"] for name in ("model", "control: unmarked")] == [5, 4]
    assert report["kid"]["model - unmarked"]["value"] == pytest.approx(0)  # the same model, on the shared seeds

    set_safety_flags(monkeypatch, *[1] * 6)
    assert run_cli(*command, "--output", tmp_path / "empty") == 1
    assert not (tmp_path / "empty").exists()


@pytest.mark.parametrize("name", ["report.json", "contact_sheet.png"])
def test_evaluate_replaces_no_file_of_the_user(text_model_directory, registry_dir, name, tmp_path, capsys):
    (output_directory := tmp_path / "output").mkdir()
    (output_directory / name).write_text("{}")
    options = ["--num-images=1", "--steps=1", "--output", output_directory]
    assert run_cli("evaluate", registry_dir, "--model", text_model_directory, *options) == 2
    assert name in capsys.readouterr().err
    assert {path.name: path.read_text() for path in output_directory.iterdir()} == {name: "{}"}


@pytest.mark.parametrize(("options", "reference_count"), [([], 2), (["--literal-directory-names"], 4)])
def test_literal_directory_names_includes_a_held_out_split(
    base_dir, registry_dir, options, reference_count, tmp_path, capsys
):
    for seed, name in enumerate(["ana", "ana", "test", "test"]):
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        create_photo(seed, (32, 32)).save(tmp_path / "data" / name / f"{seed}.png")
    save_feature_model(tmp_path / "features")
    command = ["evaluate", registry_dir, "--model", base_dir, "--num-images=3", "--steps=1", "--output", tmp_path / "e"]
    assert run_cli(*command, "--data", tmp_path / "data", "--quality-model", tmp_path / "features", *options) == 0
    assert f"Against {reference_count} training" in " ".join(capsys.readouterr().out.split())


def test_evaluating_an_audio_model_names_the_missing_extra_before_loading_it(monkeypatch, tmp_path, capsys):
    create_audio_registry().save_pretrained(tmp_path / "registry")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run_cli("evaluate", tmp_path / "registry", "--model", tmp_path / "model", "--output", tmp_path / "e") == 2
    assert "[train]" in capsys.readouterr().err


def test_evaluate_reports_controls_and_quality(demo, base_dir, tmp_path):
    save_feature_model(tmp_path / "features")
    models = ["--model", demo / "model", "--unmarked", base_dir, "--base", base_dir]
    quality = ["--data", demo / "data", "--quality-model", tmp_path / "features", "--paper-protocol"]
    assert (
        run_cli("evaluate", demo / "registry", *models, *quality, "--num-images", 12, "--output", tmp_path / "e") == 0
    )
    report = json.loads((tmp_path / "e" / "report.json").read_text())
    assert min(report["results"].pop("model")["right"], report["paper_protocol"]["right"]) >= 10
    assert [control["not_found"] for control in report["results"].values()] == [12, 12, 12]
    assert report["kid"]["model"]["value"] < report["kid"]["base"]["value"]
    assert report["kid"]["model - unmarked"]["value"] < 0
