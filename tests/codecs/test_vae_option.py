"""`Registry.create` with `vae=`, and with an invalid codec or autoencoder."""

import json

import pytest

from diffusers_provenance import ProvenanceError, Registry

from ..helpers.cli import run_cli
from ..helpers.images import compute_psnr, create_photo
from ..helpers.latent_models import create_invertible_vae


def test_an_echo_tuned_to_an_autoencoder_survives_it(tmp_path):
    create_invertible_vae().save_pretrained(tmp_path / "vae")
    (tmp_path / "photos").mkdir()
    for seed in range(4):
        create_photo(seed, (256, 256)).crop((0, 0, 64, 64)).save(tmp_path / "photos" / f"{seed}.png")
    registry, image = Registry.create(model_id="m", concepts=["ana"], vae=tmp_path / "vae"), create_photo(0)
    registry.save_pretrained(tmp_path / "registry")
    assert compute_psnr(registry.mark(image, "ana"), image) >= 37
    options = ["--files", tmp_path / "photos", "--vae", tmp_path / "vae", "--size", 256, "--output", tmp_path / "out"]
    assert run_cli("evaluate", tmp_path / "registry", *options) == 0
    assert json.loads((tmp_path / "out/report.json").read_text())["results"]["autoencoder, then JPEG 75"]["right"] >= 3


@pytest.mark.parametrize(("options", "message"), [({"codec": "dct"}, "must be 'echo'"), ({"vae": "empty"}, "not a")])
def test_an_invalid_codec_or_autoencoder_is_rejected(options, message, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ProvenanceError, match=message):
        Registry.create(model_id="m", **options)
