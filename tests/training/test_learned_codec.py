"""`train_codec.py` on a tiny autoencoder, and the codec that it writes."""

import json

import pytest
from PIL import Image

from diffusers_provenance import Registry
from diffusers_provenance.training.codec import main, run

from ..helpers.audio import create_music
from ..helpers.cli import run_cli
from ..helpers.images import compute_psnr, create_photo, get_names
from ..helpers.latent_models import create_invertible_vae
from ..helpers.training import FAILURE, USAGE_ERROR, assert_fails, format_flags


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("codec-inputs")
    create_invertible_vae().save_pretrained(directory / "vae")
    (directory / "photos").mkdir()
    for seed in range(8):
        create_photo(seed, (256, 256)).crop((0, 0, 64, 64)).save(directory / "photos" / f"{seed}.png")
    return directory


def build_flags(directory, name, **changes):
    paths = {"vae": directory / "vae", "train_data_dir": directory / "photos", "output_dir": directory / name}
    return format_flags(**paths | {"resolution": 64, "num_validation_images": 2, "train_batch_size": 2} | changes)


@pytest.fixture(scope="module")
def codec_directory(input_directory):
    assert main(build_flags(input_directory, "codec", max_train_steps=120, psnr=34)) == 0
    return input_directory / "codec"


def test_the_report_is_on_held_out_images(codec_directory):
    results = json.loads((codec_directory / "report.json").read_text())["results"]
    assert (results["autoencoder"]["right"], results["control: unmarked"]["not_found"]) == (2, 2)


def test_a_registry_stores_and_uses_the_codec(codec_directory, tmp_path):
    assert run_cli("init", tmp_path / "r", "--model-id", "m", "--concepts", "ana,bo", "--codec", codec_directory) == 0
    registry, image = Registry.from_pretrained(tmp_path / "r"), create_photo(0)
    marked = registry.mark(image, "bo")
    assert compute_psnr(marked, image) >= 33.9
    for attacked in (marked, marked.resize((200, 200)), marked.transpose(Image.Transpose.ROTATE_90)):
        assert get_names(registry.attribute(attacked)) == ["bo"]
    for unmarked in (image, Image.new("RGB", (64, 64), "grey")):
        assert registry.attribute(unmarked).verdict == "not-found"
    assert registry.with_random_key().attribute(marked).verdict == "not-found"


@pytest.mark.parametrize(
    ("name", "changes", "pattern"),
    [
        ("codec", {}, "already has a model or a run"),
        ("unused", {"num_validation_images": 8}, "more than 8 images, but has 8"),
        ("unused", {"resolution": 65}, "--resolution that 2 divides"),
    ],
)
def test_invalid_input_is_rejected(codec_directory, name, changes, pattern):
    assert_fails(main, build_flags(codec_directory.parent, name, **changes), USAGE_ERROR, pattern)


def test_an_untrained_codec_fails_the_run(input_directory):
    arguments = build_flags(input_directory, "untrained", max_train_steps=1, psnr=60, num_validation_images=1)
    assert_fails(main, arguments, FAILURE, "held-out images were attributed")


def test_the_key_of_the_report_depends_only_on_the_seed(input_directory, monkeypatch):
    fingerprints, evaluate_files = [], run.evaluate_files

    def record_fingerprint(registry, *arguments):
        fingerprints.append(registry.codebook.key_fingerprint)
        return evaluate_files(registry, *arguments)

    monkeypatch.setattr(run, "evaluate_files", record_fingerprint)
    for index, seed in enumerate([0, 0, 1]):
        main(build_flags(input_directory, f"seeded-{index}", max_train_steps=1, num_validation_images=1, seed=seed))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_a_learned_codec_watermarks_audio(audio_demo, tmp_path):
    paths = {"vae": audio_demo / "model", "train_data_dir": audio_demo / "data", "output_dir": tmp_path / "codec"}
    options = {"train_batch_size": 2, "num_validation_images": 2}
    assert main(format_flags(**paths, modality="audio", max_train_steps=60, **options)) == 0
    registry = Registry.create(modality="audio", model_id="m", concepts=["ana", "bo"], codec=tmp_path / "codec")
    registry.save_pretrained(tmp_path / "registry")
    registry = Registry.from_pretrained(tmp_path / "registry")
    marked = registry.mark(create_music(0, 8), "bo", sampling_rate=16_000)
    assert get_names(registry.attribute(marked[:, 12_345:], sampling_rate=16_000)) == ["bo"]
