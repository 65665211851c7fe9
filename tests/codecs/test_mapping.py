"""Registered codecs, and the parsing of stored codecs through the mapping."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from diffusers_provenance import ProvenanceError, Registry
from diffusers_provenance.codecs import (
    CODEC_CLASSES,
    Codec,
    EchoCodec,
    ImageLatentDecoder,
    LearnedCodec,
    load_learned_codec,
    register_codec,
)

from ..helpers.audio import create_music
from ..helpers.images import create_photo, get_names
from ..helpers.latent_models import create_invertible_vae
from ..helpers.toy_codecs import ToyAudioCodec, ToyImageCodec

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"


class EchoSubclass(EchoCodec):
    pass


@pytest.fixture(autouse=True)
def restore_mapping():
    original = dict(CODEC_CLASSES)
    yield
    CODEC_CLASSES.clear()
    CODEC_CLASSES.update(original)


@pytest.mark.parametrize(
    ("cls", "create_source", "options"),
    [
        (ToyImageCodec, lambda: create_photo(0, (128, 96)), {}),
        (ToyAudioCodec, lambda: create_music(0, 5), {"sampling_rate": 16_000}),
    ],
)
def test_a_codec_with_other_bit_counts_marks_saves_reloads_and_attributes(tmp_path, cls, create_source, options):
    register_codec("toy", cls)
    registry = Registry.create(modality=cls.modality, model_id="m", concepts=["ana", "bo"], codec="toy")
    assert registry.get_payloads(["bo"]).shape == (1, cls.model_bit_count + cls.concept_bit_count) != (1, 384)
    marked = registry.mark(source := create_source(), "bo", **options)
    registry.save_pretrained(tmp_path)
    for loaded in (Registry.from_pretrained(tmp_path), Registry.from_bytes(registry.to_bytes())):
        assert type(loaded.codec) is cls
        assert get_names(loaded.attribute(marked, **options)) == ["bo"]
        assert get_names(loaded.audit([marked], **options)) == ["bo"]
        assert loaded.attribute(source, **options).verdict == "not-found"


def test_the_fields_of_a_codec_are_stored(tmp_path):
    register_codec("toy", ToyImageCodec)
    Registry.create(model_id="m", codec=ToyImageCodec(amplitude=0.05)).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "secret.json").read_text())["codec"] == {"name": "toy", "amplitude": 0.05}
    assert Registry.from_pretrained(tmp_path).codec.amplitude == 0.05


def test_the_band_gain_fits_a_short_payload():
    class ShortCodec(ToyAudioCodec):
        concept_bit_count = 30

    codec, mel = ShortCodec(), torch.randn(1, 1, 128, 64, generator=torch.manual_seed(0))
    assert codec.decode_band_gain(mel + codec.compute_residual(mel, torch.ones(1, 54), 25, 0)).shape == (1, 54)


def test_an_unknown_stored_name_is_an_error(tmp_path):
    register_codec("toy", ToyImageCodec)
    Registry.create(model_id="m", codec="toy").save_pretrained(tmp_path)
    del CODEC_CLASSES["toy"]
    with pytest.raises(ProvenanceError, match=r"secret\.json uses the unknown codec 'toy'.*'echo'.*register_codec"):
        Registry.from_pretrained(tmp_path)


def test_a_subclass_is_not_stored_as_its_parent(tmp_path):
    registry = Registry.create(model_id="m", codec=EchoSubclass())
    with pytest.raises(ProvenanceError, match="unregistered codec EchoSubclass"):
        registry.save_pretrained(tmp_path / "registry")
    assert not list(tmp_path.iterdir())
    register_codec("echo-subclass", EchoSubclass)
    registry.save_pretrained(tmp_path)
    assert type(Registry.from_pretrained(tmp_path).codec) is EchoSubclass


def test_codec_json_is_parsed_through_the_mapping(tmp_path):
    class LearnedSubclass(LearnedCodec):
        pass

    directory = shutil.copytree(FIXTURES / "learned-registry", tmp_path / "codec")
    fields = json.loads((directory / "secret.json").read_text())["codec"]
    (directory / "codec.json").write_text(json.dumps(fields | {"name": "custom"}))
    with pytest.raises(ProvenanceError, match=r"codec\.json uses the unknown codec 'custom'"):
        load_learned_codec(directory)
    register_codec("custom", LearnedSubclass)
    load_learned_codec(directory).save(tmp_path)
    assert type(Registry.create(model_id="m", codec=tmp_path).codec) is LearnedSubclass
    for document, message in (({"name": "echo"}, "must describe a learned codec"), ({}, "has no name")):
        (directory / "codec.json").write_text(json.dumps(document))
        with pytest.raises(ProvenanceError, match=message):
            load_learned_codec(directory)


@pytest.mark.parametrize(
    ("name", "cls", "message"),
    [
        ("echo", EchoSubclass, "EchoCodec is already registered as the codec 'echo'"),
        ("other", EchoCodec, "EchoCodec is already registered as the codec 'echo'"),
        ("other", Codec, "subclass of ImageCodec or AudioCodec"),
        ("other", EchoCodec(), "subclass of ImageCodec or AudioCodec"),
    ],
)
def test_an_invalid_registration_is_an_error(name, cls, message):
    register_codec("echo", EchoCodec)  # repeating a registration is allowed
    with pytest.raises(ProvenanceError, match=message):
        register_codec(name, cls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modality": "audio", "codec": "echo"}, "not 'audio'"),
        ({"modality": "video"}, "'image' or 'audio'"),
        ({"codec": "learned"}, "'echo', 'polytope', 'ripple' or a learned codec's directory"),
        ({"codec": "polytope", "vae": "vae"}, "tunes the echo codec"),
    ],
)
def test_an_invalid_codec_argument_is_an_error(options, message):
    with pytest.raises(ProvenanceError, match=message):
        Registry.create(model_id="m", **options)


def test_a_latent_decoder_needs_the_bit_counts_of_the_codec():
    registry = Registry.create(model_id="m", codec=ToyImageCodec())
    with pytest.raises(ProvenanceError, match=r"\(96, 288\).*\(20, 70\)"):
        registry.add_decoder(ImageLatentDecoder.from_autoencoder(create_invertible_vae(), (96, 96)))
