"""Mirror Diffusion training on images."""

import json

import pytest

from diffusers_provenance import MirrorDiffusionPipeline
from diffusers_provenance.training.mirror import main

from ..helpers.cli import run_cli
from ..helpers.images import get_names
from ..helpers.mirror_models import create_polytope_registry


@pytest.fixture
def registry():
    return create_polytope_registry()


@pytest.fixture
def train_model(base_dir, image_directory, registry_dir, tmp_path):
    def run_training(*arguments):
        paths = {"pretrained_model_name_or_path": base_dir, "train_data": image_directory, "registry": registry_dir}
        options = paths | {"max_train_steps": 2, "num_samples": 3, "output_dir": tmp_path / "model"}
        assert main([*(f"--{name}={value}" for name, value in options.items()), *arguments]) == 0
        return tmp_path / "model"

    return run_training


@pytest.mark.parametrize("conditioning", ["none", "class", "jpeg"])
def test_mdm_dual_is_attributed_and_saves_no_tokens(train_model, conditioning, registry, registry_dir, tmp_path):
    directory = train_model("--constraint=watermark", f"--conditioning={conditioning}")
    assert json.loads((directory / "report/report.json").read_text())["overall"]["right"] == 3
    assert not any(registry.codec.seed.encode() in path.read_bytes() for path in directory.rglob("*") if path.is_file())
    assert MirrorDiffusionPipeline.from_pretrained(directory).is_image_conditioned == (conditioning == "jpeg")
    if conditioning == "none":
        command = ["generate", directory, "--concept=cy", "--num-images=1", "--steps=2", "--output", tmp_path / "out"]
        assert (run_cli(*command), run_cli(*command, "--registry", registry_dir)) == (2, 0)
        assert get_names(registry.attribute(tmp_path / "out/cy/00000.png")) == ["cy"]


def test_a_cube_model_needs_no_registry(train_model):
    pipeline = MirrorDiffusionPipeline.from_pretrained(train_model("--constraint=cube"))
    assert pipeline(batch_size=2, num_inference_steps=2, output_type="pt").images.shape == (2, 3, 32, 32)
