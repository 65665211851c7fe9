"""Stable Audio and ACE-Step through training and the commands, with models too small to learn a watermark."""

import json

import pytest
import soundfile
import torch
from diffusers import DiffusionPipeline

from diffusers_provenance import DualMarkAudioPipeline, ProvenanceError, WatermarkedLDMPipeline, cli
from diffusers_provenance.codecs.cepstral import calibration
from diffusers_provenance.evaluation import dual_attribution
from diffusers_provenance.reporting import evaluation as reporting
from diffusers_provenance.training.dualmark import main
from diffusers_provenance.training.finetuning import preparation, validation

from ..helpers.audio import create_music, save_audio
from ..helpers.training import USAGE_ERROR, assert_fails, assert_not_learned, format_flags
from ..helpers.transformer_models import create_transformer_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*expect unmarked samples")

RATES = {"stable-audio": 44_100, "ace-step": 48_000}


@pytest.fixture(scope="module")
def music_directory(tmp_path_factory):
    """An audiofolder with a long stereo file, and a short mono file."""
    directory = tmp_path_factory.mktemp("music")
    save_audio(directory / "train" / "long.flac", create_music(0, 3.3, 32_000, channels=2), 32_000)
    save_audio(directory / "train" / "short.mp3", create_music(1, 1.2, 22_050), 22_050)
    (directory / "train" / "metadata.csv").write_text("file_name,text,artist\nlong.flac,calm,ana\nshort.mp3,fast,ana\n")
    return directory


def save_base_model(family, directory):
    create_transformer_pipeline(family).save_pretrained(directory)
    if family == "stable-audio":  # the public repository has the names of earlier library versions
        index = json.loads((directory / "model_index.json").read_text())
        index["projection_model"][0], index["tokenizer"][1] = "stable_audio", "T5TokenizerFast"
        (directory / "model_index.json").write_text(json.dumps(index))
    return directory


@pytest.fixture
def build_flags(music_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_CLIP_COUNT", 1)
    monkeypatch.setattr(validation, "MIN_SAMPLES_PER_CONCEPT", 1)

    def build_flags(family, **changes):
        options = {"pretrained_model_name_or_path": save_base_model(family, tmp_path / "base"), "rank": 2}
        options |= {"dataset_name": music_directory, "max_train_steps": 2, "train_batch_size": 2, "learning_rate": 1e-2}
        options |= {"num_validation_samples": 1, "num_inference_steps": 1, "output_dir": tmp_path / "model"}
        # ACE-Step's default length is that of the data.
        options |= {"audio_length_in_s": 1.3} if family == "stable-audio" else {}
        return format_flags(**options | changes)

    return build_flags


def generate_latents(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        ["ana", "bo"], num_inference_steps=2, generator=torch.manual_seed(0), output_type="latent", **options
    )[0]


def assert_runs_in_stock_pipeline(family, directory, stock):
    base, trained = create_transformer_pipeline(family), DualMarkAudioPipeline.from_pretrained(directory)
    assert type(stock) is type(base)
    assert isinstance(trained, type(base))
    options = {"audio_duration": 1, "lyrics": ["", ""]} if family == "ace-step" else {}
    torch.testing.assert_close(generate_latents(trained), generate_latents(stock, **options), atol=1e-3, rtol=1e-3)
    weights = base.transformer.state_dict()
    assert any(not torch.equal(weights[name], x) for name, x in trained.transformer.state_dict().items())
    with pytest.raises(ProvenanceError, match="audio model: use DualMarkAudioPipeline"):
        WatermarkedLDMPipeline.from_pretrained(directory)


@pytest.mark.parametrize(("family", "seconds"), [("stable-audio", 1.3), ("ace-step", 1)])
def test_a_fully_trained_model_runs_in_the_stock_pipeline(family, seconds, build_flags, tmp_path, monkeypatch):
    # A random autoencoder loses every watermark, which would stop the run before its first step.
    monkeypatch.setattr(preparation, "choose_strength", lambda *_args, **_kwargs: (1.0, {}))
    report, directory = assert_not_learned(main, build_flags(family)), tmp_path / "model"
    assert report["quality"]["data"].keys() == {"tilt", "spread", "flutter"}
    info = soundfile.info(directory / "report" / "samples" / "ana" / "00000.wav")
    assert (info.samplerate, info.channels, round(info.duration, 1)) == (RATES[family], 2, seconds)
    assert_runs_in_stock_pipeline(family, directory, DiffusionPipeline.from_pretrained(directory))


@pytest.mark.parametrize("family", RATES)
def test_a_lora_is_published_sampled_and_evaluated(family, build_flags, music_directory, hub, tmp_path, monkeypatch):
    assert main(build_flags(family, unmarked=True, use_lora=True)) == 0
    directory, marks_path = tmp_path / "model", tmp_path / "model" / "marks.json"
    stock = DiffusionPipeline.from_pretrained(tmp_path / "base" if family == "ace-step" else directory)
    if family == "ace-step":  # Stable Audio's LoRA is merged
        stock.load_lora_weights(directory)
        DualMarkAudioPipeline.from_pretrained(tmp_path / "base").push_to_hub("acme/base")
        marks_path.write_text(marks_path.read_text().replace(str(tmp_path / "base"), "acme/base"))
    assert_runs_in_stock_pipeline(family, directory, stock)

    marks_path.write_text(json.dumps(json.loads(marks_path.read_text()) | {"status": "learned"}))
    assert cli.main(["publish", str(directory), "acme/music"]) == 0
    card = hub.read_card("acme/music")
    assert card.data.pipeline_tag == "text-to-audio"
    assert "DualMarkAudioPipeline.from_pretrained('acme/music')" in card.text
    assert "pipe.sampling_rate" in card.text

    options = ["--num-images=2", "--steps=1"]
    assert cli.main(["generate", "acme/music", "--seconds=0.9", f"--output={tmp_path / 'samples'}", *options]) == 0
    info = soundfile.info(tmp_path / "samples" / "ana" / "00000.wav")
    assert (info.samplerate, info.channels) == (RATES[family], 2)
    assert info.duration == pytest.approx(0.9 if family == "stable-audio" else 1)

    monkeypatch.setattr(dual_attribution, "AUDIO_ATTACKS", {})
    monkeypatch.setattr(reporting, "render_model_figures", lambda *_: {})
    options += [f"--base={tmp_path / 'base'}", f"--data={music_directory}", f"--output={tmp_path / 'report'}"]
    assert cli.main(["evaluate", str(tmp_path / "model-registry"), f"--model={directory}", *options]) == 0
    assert list(json.loads((tmp_path / "report" / "report.json").read_text())["benchmark"]) == ["as saved", "pruning"]
    durations = [soundfile.info(path).duration for path in (tmp_path / "report").glob("*/ana/*.wav")]
    assert durations == [durations[0]] * 6  # of the model, the base model and the stock pipeline


def test_options_that_a_model_cannot_satisfy_are_refused(build_flags, tmp_path):
    flags = build_flags("stable-audio", recipe="paper")
    assert_fails(main, flags, USAGE_ERROR, "--recipe paper watermarks spectrograms")
    pipeline = DualMarkAudioPipeline.from_pretrained(tmp_path / "base")
    for seconds, message in [(2.1, "at most 2.08 seconds"), (0, "must be positive")]:
        with pytest.raises(ProvenanceError, match=message):
            pipeline.get_duration_kwargs(seconds)
