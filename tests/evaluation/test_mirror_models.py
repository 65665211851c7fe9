"""Sampling and evaluating mirror models through the command line."""

import pytest
from PIL import Image

from diffusers_provenance.mirror import Cube

from ..helpers.cli import run_cli
from ..helpers.images import create_photo, get_names
from ..helpers.mirror_models import create_mirror_image_pipeline, create_polytope_registry, create_table_pipeline

IMAGE_SIZES = [(32, 32), (48, 40)]


@pytest.fixture
def registry():
    return create_polytope_registry()


@pytest.fixture
def image_flags(tmp_path):
    """One `--image` flag for each of `IMAGE_SIZES`."""
    for index, size in enumerate(IMAGE_SIZES):
        create_photo(index, size).save(tmp_path / f"{index}.jpg")
    return [f"--image={tmp_path / f'{index}.jpg'}" for index in range(len(IMAGE_SIZES))]


def test_generate_restores_each_image_at_its_size(image_flags, tmp_path, capsys):
    create_mirror_image_pipeline(Cube(-1, 1), in_channels=6).save_pretrained(tmp_path / "model")
    command = ["generate", tmp_path / "model", "--steps=1", "--output", tmp_path / "samples"]
    assert run_cli(*command) == 2
    assert "needs an image" in capsys.readouterr().err
    assert run_cli(*command, *image_flags) == 0
    assert [Image.open(path).size for path in sorted((tmp_path / "samples").rglob("*.png"))] == IMAGE_SIZES


def test_generate_watermarks_restored_images(registry, registry_dir, image_flags, tmp_path):
    create_mirror_image_pipeline(registry=registry, in_channels=6).save_pretrained(tmp_path / "model")
    options = ["--registry", registry_dir, "--concept=bo", "--steps=1", "--output", tmp_path / "samples"]
    assert run_cli("generate", tmp_path / "model", *options, *image_flags) == 0
    paths = sorted((tmp_path / "samples" / "bo").iterdir())
    assert [get_names(registry.attribute(path)) for path in paths] == [["bo"]] * len(IMAGE_SIZES)


def test_generate_rejects_an_image_for_any_other_model(image_flags, tmp_path, capsys):
    create_mirror_image_pipeline(Cube(-1, 1)).save_pretrained(tmp_path / "model")
    assert run_cli("generate", tmp_path / "model", "--output", tmp_path / "samples", *image_flags) == 2
    assert "--image is only for an image restoration model" in capsys.readouterr().err


def test_evaluate_rejects_a_table_model(registry_dir, tmp_path, capsys):
    create_table_pipeline().save_pretrained(tmp_path / "model")
    assert run_cli("evaluate", registry_dir, "--model", tmp_path / "model", "--output", tmp_path / "report") == 2
    assert "a tabular model has no watermark" in capsys.readouterr().err
    assert not (tmp_path / "report").exists()
