"""Fine-tuning audio models: tiny random ones, and the quickstart's."""

import pytest
import torch

from diffusers_provenance import DualMarkAudioPipeline, Registry
from diffusers_provenance.quickstart.synthetic_audio import write_synthetic_audio
from diffusers_provenance.training.dualmark import main

from ..helpers.audio_models import create_stock_audio_pipeline
from ..helpers.training import USAGE_ERROR, assert_fails, assert_not_learned, format_flags, load_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*expect unmarked samples")


@pytest.fixture(scope="module")
def audio_directory(tmp_path_factory):
    write_synthetic_audio(directory := tmp_path_factory.mktemp("audio"), 1, 3)
    return directory


@pytest.fixture
def audio_flags(audio_directory, tmp_path):
    def build_flags(base, **changes):
        base.save_pretrained(tmp_path / "base")
        options = {"pretrained_model_name_or_path": tmp_path / "base", "train_data_dir": audio_directory}
        options |= {"max_train_steps": 2, "train_batch_size": 2, "num_validation_samples": 1, "num_inference_steps": 1}
        return format_flags(output_dir=tmp_path / "model", **options | changes)

    return build_flags


@pytest.mark.parametrize(("family", "changes"), [("audioldm", {"use_lora": True, "rank": 2}), ("audioldm2", {})])
def test_only_the_denoiser_is_trained(audio_flags, family, changes, tmp_path):
    base = create_stock_audio_pipeline(family)
    assert main(audio_flags(base, unmarked=True, concepts="harp", **changes)) == 0
    trained = DualMarkAudioPipeline.from_pretrained(tmp_path / "model")
    assert trained.marks.template.startswith("This is a {concept} music piece")
    assert not torch.equal(trained.unet.conv_out.weight, base.unet.conv_out.weight)
    assert torch.equal(trained.vae.decoder.conv_out.weight, base.vae.decoder.conv_out.weight)


def test_a_vocoder_that_loses_the_watermark_stops_the_run(audio_flags, tmp_path):
    flags = audio_flags(create_stock_audio_pipeline("audioldm"))
    assert_fails(main, flags, USAGE_ERROR, "autoencoder and vocoder: 0 of 3")
    assert not (tmp_path / "model" / "unet").exists()
    flags = audio_flags(create_stock_audio_pipeline("audioldm", rates=(4, 4)))
    assert_fails(main, flags, USAGE_ERROR, "must be AudioLDM's")


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_further_training_keeps_the_latent_decoder(audio_demo, audio_flags, recipe, tmp_path):
    expected = Registry.from_pretrained(audio_demo / "registry").codebook.readers
    base = DualMarkAudioPipeline.from_pretrained(audio_demo / "model")
    # Samples from a single denoising step carry no watermark.
    assert_not_learned(main, audio_flags(base, registry=audio_demo / "registry", recipe=recipe))
    assert Registry.from_pretrained(audio_demo / "registry").codebook.readers == expected
    assert not torch.equal(load_weights(tmp_path / "model")["conv_out.weight"], base.unet.conv_out.weight)
