"""Fine-tuning latent models, on UNets too small to learn a watermark."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL

from diffusers_provenance import Registry, WatermarkedLDMPipeline
from diffusers_provenance.training.finetuning import preparation
from diffusers_provenance.training.promark import main

from ..helpers.cli import run_cli
from ..helpers.images import create_photo, create_tiny_pipeline
from ..helpers.latent_models import create_invertible_vae, create_stock_pipeline, generate_images
from ..helpers.training import USAGE_ERROR, assert_fails, assert_not_learned, load_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*expect unmarked samples")


@pytest.fixture(scope="module")
def captioned_images(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("captioned"), ["file_name,artist,subject,text"]
    for index in range(4):
        create_photo(index, (64, 64)).resize((64 + 48 * (index == 3), 64)).save(directory / f"{index}.png")
        rows.append(f"{index}.png,{['ana', 'bo'][index % 2]},{['cat', 'dog'][index // 2]},some discs")
    (directory / "metadata.csv").write_text("\n".join(rows))
    return directory


@pytest.fixture
def latent_flags(flags, captioned_images, tmp_path):
    def build_flags(family, name="model", vae=None, **changes):
        vae, base = vae or create_invertible_vae(), tmp_path / family
        if not base.exists():
            (create_tiny_pipeline(vae=vae) if family == "kl" else create_stock_pipeline(family, vae)).save_pretrained(
                base
            )
        options = {"pretrained_model_name_or_path": base, "train_data_dir": captioned_images, "resolution": 64}
        options |= {"max_train_steps": 2, "train_batch_size": 2, "mark_strength": 1, "learning_rate": 1e-2}
        return flags(name, **options | changes)

    return build_flags


@pytest.fixture
def skip_capacity_check(monkeypatch):
    """The test autoencoder renders only a third of the tile's harmonics, and no watermark in the pixels."""
    monkeypatch.setattr(preparation, "choose_strength", lambda *_: (1.0, {}))


@pytest.mark.usefixtures("skip_capacity_check")
@pytest.mark.parametrize("family", ["kl", "sd1", "sd2", "sdxl"])
def test_each_family_trains_only_its_denoiser(latent_flags, family, registry_dir, tmp_path):
    has_subjects = family in ("kl", "sd1")
    assert_not_learned(main, latent_flags(family, concept_column="artist,subject" if has_subjects else None))
    pipeline = WatermarkedLDMPipeline.from_pretrained(tmp_path / "model")
    assert pipeline.labels == (["ana + cat", "ana + dog", "bo + cat", "bo + dog"] if has_subjects else ["ana", "bo"])
    assert generate_images(pipeline).shape == (1, 64, 64, 3)
    assert not torch.equal(pipeline.unet.conv_in.weight, load_weights(tmp_path / family)["conv_in.weight"])
    torch.testing.assert_close(pipeline.vae.state_dict(), create_invertible_vae().state_dict(), rtol=0, atol=0)
    assert len(Registry.from_pretrained(registry_dir).latent_decoders) == 1
    assert not (tmp_path / "model-latents").exists()


@pytest.mark.parametrize("family", ["sd1", "vq"])
def test_an_autoencoder_that_loses_the_watermark_stops_the_run(latent_flags, family, tmp_path):
    vae = create_invertible_vae()
    vae.decoder.conv_in.weight.data.zero_()
    pattern = "after this model's autoencoder, 0 of 4 were decoded"
    assert_fails(main, latent_flags(family, vae=vae, mark_strength=None), USAGE_ERROR, pattern)
    assert not (tmp_path / "model").exists()


def test_a_vq_model_trains(latent_flags, tmp_path):
    assert main(latent_flags("vq", unmarked=True)) == 0
    assert generate_images(WatermarkedLDMPipeline.from_pretrained(tmp_path / "model")).shape == (1, 64, 64, 3)


@pytest.mark.usefixtures("skip_capacity_check")
@pytest.mark.parametrize(("family", "precision"), [("sd1", "bf16"), ("sdxl", "no")])
def test_a_stock_pipeline_loads_the_lora(latent_flags, family, precision, tmp_path):
    assert_not_learned(main, latent_flags(family, use_lora=True, rank=2, lora_alpha=6, mixed_precision=precision))
    assert not (tmp_path / "model" / "unet").exists()
    pipeline, size = create_stock_pipeline(family, create_invertible_vae()), {"height": 64, "width": 64}
    base_images = generate_images(pipeline, **size)
    pipeline.load_lora_weights(tmp_path / "model")
    assert {(config.r, config.lora_alpha) for config in pipeline.unet.peft_config.values()} == {(2, 6)}
    expected = generate_images(WatermarkedLDMPipeline.from_pretrained(tmp_path / "model"))
    np.testing.assert_allclose(generate_images(pipeline, **size), expected, atol=1e-3)
    assert np.abs(expected - base_images).max() > 0.01


@pytest.mark.usefixtures("skip_capacity_check")
def test_a_lora_takes_more_concepts_and_stays_one_file(latent_flags, tmp_path, capsys):
    assert_not_learned(main, latent_flags("sd1", "first", use_lora=True, rank=2, concepts="ana"))
    options = {"pretrained_model_name_or_path": tmp_path / "first", "use_lora": True, "concepts": "bo"}
    assert_not_learned(main, latent_flags("sd1", "second", **options))
    pipeline = WatermarkedLDMPipeline.from_pretrained(tmp_path / "second")
    assert (pipeline.labels, pipeline.marks.base.name) == (["ana", "bo"], str(tmp_path / "sd1"))
    assert_fails(main, latent_flags("sd1", "second", **options), USAGE_ERROR, "already has a model")
    capsys.readouterr()
    assert run_cli("generate", tmp_path / "second", "--prompt", "a fox", "--output", tmp_path / "out") == USAGE_ERROR
    assert "not-learned" in capsys.readouterr().err


@pytest.mark.usefixtures("skip_capacity_check")
@pytest.mark.parametrize(("recipe", "expected_count"), [("default", 0), ("paper", 2)])
def test_only_the_papers_recipe_decodes_at_each_step(latent_flags, recipe, expected_count, monkeypatch):
    requires_grad, decode = [], AutoencoderKL.decode

    def record_decode(vae, latents, *args, **kwargs):
        requires_grad.append(latents.requires_grad)
        return decode(vae, latents, *args, **kwargs)

    monkeypatch.setattr(AutoencoderKL, "decode", record_decode)
    assert_not_learned(main, latent_flags("kl", recipe=recipe))
    assert sum(requires_grad) == expected_count
