"""`train_promark` on each transformer family, with models too small to learn a watermark."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

from diffusers_provenance import WatermarkedLDMPipeline
from diffusers_provenance.codecs.tile import calibration
from diffusers_provenance.quickstart.synthetic_images import write_synthetic_images
from diffusers_provenance.training.finetuning import loss, preparation
from diffusers_provenance.training.promark import main

from ..helpers.training import assert_not_learned
from ..helpers.transformer_models import TRANSFORMER_FAMILIES, create_transformer_pipeline, get_call_kwargs

pytestmark = pytest.mark.filterwarnings("ignore:.*expect unmarked samples")

# The omitted variants have the backbones of FLUX.1 dev and FLUX.2 klein.
FAMILIES = [family for family in TRANSFORMER_FAMILIES if family not in ("flux-schnell", "flux2-dev")]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    write_synthetic_images(directory := tmp_path_factory.mktemp("images"), 2)
    return directory


@pytest.mark.parametrize(("family", "use_lora"), [(family, index % 2 == 0) for index, family in enumerate(FAMILIES)])
def test_a_trained_model_runs_in_the_stock_pipeline(family, use_lora, flags, tmp_path, monkeypatch):
    # A random autoencoder loses every watermark, which would stop the run before its first step.
    monkeypatch.setattr(preparation, "choose_strength", lambda *_args, **_kwargs: (1.0, {}))
    monkeypatch.setattr(calibration, "_IMAGE_COUNT", 1)
    monkeypatch.setattr(calibration, "_SAMPLES_PER_WEIGHT", 0)
    monkeypatch.setattr(loss, "reshape_latents", reshape_latents := Mock(wraps=loss.reshape_latents))
    base, base_directory, output_directory = create_transformer_pipeline(family), tmp_path / "base", tmp_path / "model"
    base.save_pretrained(base_directory)
    options = {"pretrained_model_name_or_path": base_directory, "resolution": 64, "use_lora": use_lora or None}
    options |= {"max_train_steps": 3, "train_batch_size": 2, "learning_rate": 1e-2, "num_inference_steps": 1}
    assert_not_learned(main, flags(**options))
    assert [call.args[1] for call in reshape_latents.call_args_list] == [2]

    def generate_images(pipeline):
        return pipeline(prompt="a", output_type="np", generator=torch.manual_seed(1), **get_call_kwargs(family)).images

    stock = DiffusionPipeline.from_pretrained(base_directory if use_lora else output_directory)
    if use_lora:
        stock.load_lora_weights(output_directory)
    expected = generate_images(stock)
    assert type(stock) is type(base)
    assert np.abs(expected - generate_images(base)).max() > 1e-3
    actual = generate_images(WatermarkedLDMPipeline.from_pretrained(output_directory))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
