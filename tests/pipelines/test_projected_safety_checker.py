"""`MirrorDiffusionPipeline.project` on a pipeline with a safety checker."""

import numpy as np
import pytest
import torch

from diffusers_provenance import MirrorDiffusionPipeline
from diffusers_provenance.pipelines.auto import load_pipeline

from ..helpers.images import get_names
from ..helpers.mirror_models import create_polytope_registry
from ..helpers.safety_checker import save_model_with_safety_checker, set_safety_flags


@pytest.fixture(scope="module")
def text_model_directory(tmp_path_factory):
    return save_model_with_safety_checker(tmp_path_factory.mktemp("text-model"))


@pytest.mark.parametrize(("output_type", "return_dict"), [("pil", True), ("np", False), ("pt", False)])
def test_project_passes_a_blocked_image_through(text_model_directory, monkeypatch, output_type, return_dict):
    registry = create_polytope_registry()
    pipeline = MirrorDiffusionPipeline.project(load_pipeline(text_model_directory), registry, ["ana", "bo"])
    set_safety_flags(monkeypatch, 0, 1, 0, 1)
    options = {"num_inference_steps": 1, "height": 64, "width": 64, "generator": torch.manual_seed(0)}
    options |= {"output_type": output_type, "return_dict": return_dict}
    images, flags = pipeline(["a", "b", "c"], **options)[:2]
    assert flags == [False, True, False]
    assert not np.asarray(images[1]).any()
    assert [sorted(get_names(result)) for result in registry.attribute(images)] == [["ana", "bo"], [], ["ana", "bo"]]
    assert pipeline("d", **options)[1] == [True]
