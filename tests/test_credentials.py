"""C2PA manifests, signed with a temporary certificate."""

import json

import pytest
from PIL import Image

from diffusers_provenance.credentials import Signer, read_credentials

from .helpers.audio import create_audio_registry, create_music, save_audio
from .helpers.certificates import write_certificates
from .helpers.cli import run_cli
from .helpers.images import create_photo


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def photo():
    return create_photo(0)


@pytest.fixture
def signing_options(certificates):
    return ["--certificate", certificates / "chain.pem", "--signing-key", certificates / "key.pem"]


@pytest.fixture
def attribute_file(capsys):
    def run_attribute(registry, file, *options):
        capsys.readouterr()
        assert run_cli("attribute", registry, file, "--json", *options) == 0
        return json.loads(capsys.readouterr().out)

    return run_attribute


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".webp"])
def test_a_signed_file_validates_and_keeps_its_watermark_without_the_manifest(
    suffix, registry_dir, photo, certificates, signing_options, attribute_file, tmp_path
):
    photo.save(tmp_path / "in.bmp")
    signed = tmp_path / f"out{suffix}"
    assert run_cli("mark", registry_dir, tmp_path / "in.bmp", signed, "--concept", "ana", *signing_options) == 0
    claimed = {"signer": "Test studio", "ai_generated": False, "model": "acme/v1", "concepts": ["ana"], "agrees": True}
    assert attribute_file(registry_dir, signed)["credentials"] == {"state": "valid", **claimed}
    assert (
        attribute_file(registry_dir, signed, "--trust-anchors", certificates / "root.pem")["credentials"]["state"]
        == "trusted"
    )
    Image.open(signed).save(tmp_path / "stripped.png")
    stripped = attribute_file(registry_dir, tmp_path / "stripped.png")
    assert ("credentials" in stripped, stripped["concepts"][0]["name"]) == (False, "ana")


def test_generated_files_are_declared_ai_generated(demo, audio_demo, signing_options, attribute_file, tmp_path):
    for directory, concept in ((demo, "hills"), (audio_demo, "harp")):
        options = ["--concept", concept, "--num-samples", 1, "--output", tmp_path, *signing_options]
        assert run_cli("generate", directory / "model", *options) == 0
        (file,) = (tmp_path / concept).iterdir()
        credentials = attribute_file(directory / "registry", file, "--fpr", "1e-3")["credentials"]
        assert (credentials["ai_generated"], credentials["concepts"], credentials["agrees"]) == (True, [concept], True)


def test_disagreement_and_tampering_are_flagged(registry, registry_dir, photo, certificates, attribute_file, tmp_path):
    signer = Signer(certificates / "chain.pem", certificates / "key.pem")
    for image in (registry.mark(photo, "bo"), photo):
        image.save(file := tmp_path / "file.jpg", quality=95)
        signer.sign(file, file, registry.codebook, ["ana"])
        assert attribute_file(registry_dir, file)["credentials"]["agrees"] is False
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.write_bytes(data)
    assert read_credentials(file).state == "invalid"


def test_dropping_the_originals_manifest_gives_a_warning(registry, photo, certificates, tmp_path):
    photo.save(source := tmp_path / "in.jpg")
    assert registry.mark_file(source, tmp_path / "out.jpg", "ana") == []
    Signer(certificates / "chain.pem", certificates / "key.pem").sign(source, source, None, ())
    assert "Content Credentials" in registry.mark_file(source, tmp_path / "out.jpg", "ana")[0]


def test_a_file_that_cannot_be_signed_is_not_written(certificates, signing_options, tmp_path, capsys):
    create_audio_registry().save_pretrained(tmp_path / "registry")
    command = ["mark", tmp_path / "registry", save_audio(tmp_path / "in.wav", create_music(0)), "--concept", "ana"]
    assert run_cli(*command, tmp_path / "out/a.ogg", *signing_options) == 1
    assert run_cli(*command, tmp_path / "out/a.wav", *signing_options[:3], certificates / "other.pem") == 2
    assert run_cli(*command, tmp_path / "out/a.wav", *signing_options[:2]) == 2
    assert not list((tmp_path / "out").iterdir())
    assert run_cli(*command, tmp_path / "out/a.mp3", *signing_options) == 0
    assert read_credentials(tmp_path / "out/a.mp3").concepts == ("ana",)
