"""`provenance generate`."""

import re
import shutil

import pytest
from PIL import Image

from diffusers_provenance import OutputLog, Registry
from diffusers_provenance.quickstart.image_model import create_image_pipeline

from ..helpers.cli import run_cli
from ..helpers.images import create_image_registry, get_names
from ..helpers.safety_checker import set_safety_flags


def list_samples(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.glob("*/*.png"))


def test_generate_refuses_a_model_without_a_watermark(base_dir, tmp_path, capsys):
    assert run_cli("generate", base_dir, "--output", tmp_path / "s") == 2
    assert "unmarked samples" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected_files"), [((0, 1, 1, 0), ["ana/00000.png", "bo/00003.png"]), ((1, 1, 1, 1), [])]
)
def test_generate_saves_no_blocked_sample(text_model_directory, monkeypatch, flags, expected_files, tmp_path, capsys):
    set_safety_flags(monkeypatch, *flags)
    assert (
        run_cli("generate", text_model_directory, "--num-images=4", "--batch-size=2", "--steps=1", "--output", tmp_path)
        == 1
    )
    assert list_samples(tmp_path) == expected_files
    assert f"blocked {sum(flags)} of 4 samples" in capsys.readouterr().err


def test_overwriting_a_model_removes_its_watermark_metadata(demo, tmp_path, capsys):
    create_image_pipeline().save_pretrained(directory := shutil.copytree(demo / "model", tmp_path / "model"))
    assert run_cli("generate", directory, "--output", tmp_path / "samples") == 2
    assert "unmarked samples" in capsys.readouterr().err


def test_generate_is_repeatable_and_replaces_nothing(demo, tmp_path):
    command = ["generate", demo / "model", "--concept", "Hills", "--num-images", 2, "--seed", 7, "--output"]
    assert run_cli(*command, tmp_path / "a") == run_cli(*command, tmp_path / "b") == 0
    assert run_cli(*command, tmp_path / "a") == 2
    assert (tmp_path / "a/hills/00008.png").read_bytes() == (tmp_path / "b/hills/00008.png").read_bytes()
    result = Registry.from_pretrained(demo / "registry").attribute(tmp_path / "a/hills/00007.png", 1e-3)
    assert get_names(result) == ["hills"]


def test_generated_files_are_declared_and_logged(text_model_directory, monkeypatch, tmp_path):
    set_safety_flags(monkeypatch, 0)
    options = ["--num-images=1", "--steps=1", "--output", tmp_path, "--output-log", tmp_path / "log.sqlite"]
    assert run_cli("generate", text_model_directory, *options) == 0
    xmp = Image.open(tmp_path / "ana/00000.png").info["xmp"].decode()
    record = OutputLog(tmp_path / "log.sqlite").get_record(re.search("GUID>(.*?)<", xmp)[1])
    assert (record.concepts, "trainedAlgorithmicMedia" in xmp) == (("ana",), True)


def test_generate_refuses_a_revoked_concept(text_model_directory, monkeypatch, tmp_path, capsys):
    set_safety_flags(monkeypatch, 0, 0)
    create_image_registry().save_pretrained(tmp_path / "registry")
    assert run_cli("update", tmp_path / "registry", "ana", "--revoke") == 0
    command = ["generate", text_model_directory, "--registry", tmp_path / "registry", "--output", tmp_path / "out"]
    for option in ("--concept=Ana", "--prompt=a fox by ANA"):
        assert run_cli(*command, option) == 2
        assert "revoked" in capsys.readouterr().err
    assert run_cli(*command, "--num-images=2", "--steps=1") == 0
    assert list_samples(tmp_path / "out") == ["bo/00000.png", "bo/00001.png"]
