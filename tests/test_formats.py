"""The files that earlier releases stored remain readable."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import torch
from PIL import Image

from diffusers_provenance import Codebook, MirrorDiffusionPipeline, Registry, WatermarkedLDMPipeline
from diffusers_provenance.training.promark import main

from .helpers.cli import run_cli
from .helpers.images import create_tiny_pipeline, get_names
from .helpers.stored_formats import FORMAT_1, FORMAT_2, FORMAT_3, WATERMARKED_FILES
from .helpers.training import assert_not_learned, load_weights


@pytest.mark.parametrize(("directory", "file", "concept"), WATERMARKED_FILES)
def test_a_watermarked_file_is_attributed(directory, file, concept):
    result = Registry.from_pretrained(FORMAT_1 / directory).attribute(FORMAT_1 / file)
    assert get_names(result) == [concept]
    assert result.p_value < 1e-7


def test_an_audit_detects_the_spectral_tint():
    """The file is time-reversed, which removes the periodic watermark."""
    assert get_names(Registry.from_pretrained(FORMAT_1 / "audio-registry").audit([FORMAT_1 / "tint.flac"])) == ["bo"]


def test_a_mirror_model_generates_samples():
    pipe = MirrorDiffusionPipeline.from_pretrained(FORMAT_1 / "mirror-model")
    rows = pipe("north", batch_size=500, generator=torch.manual_seed(0)).samples
    assert (rows[:, 3].mean(), (rows[:, 0] == 0).mean()) == pytest.approx((5, 0.3), abs=0.1)


def test_a_watermarked_model_keeps_its_metadata():
    with pytest.warns(UserWarning, match="did not learn"):
        pipe = WatermarkedLDMPipeline.from_pretrained(FORMAT_1 / "promark-model")
    assert (pipe.labels, pipe.codebook.model_id) == (["hills", "planets", "towers"], "acme/v1")
    assert pipe.card_metadata.measured["samples"] == 12


def test_a_checkpoint_is_resumed_with_its_own_key(flags, registry_dir, tmp_path):
    assert run_cli("rotate-key", registry_dir) == 0
    create_tiny_pipeline(block_out_channels=(2, 2), norm_num_groups=1).save_pretrained(tmp_path / "base")
    options = {"pretrained_model_name_or_path": tmp_path / "base", "mark_strength": 1, "max_train_steps": 2}
    assert_not_learned(main, flags(resume_from_checkpoint=FORMAT_1 / "promark-model/checkpoint-2", **options))
    torch.testing.assert_close(
        load_weights(tmp_path / "model"), load_weights(FORMAT_1 / "promark-model"), rtol=0, atol=0
    )
    old_key, new_key = (codebook := Registry.from_pretrained(registry_dir).codebook).key_fingerprints
    assert (Codebook.load(tmp_path / "model").key_fingerprint, codebook.key_fingerprint) == (old_key, new_key)


def test_a_registry_with_a_checksum_is_read():
    assert get_names(Registry.from_pretrained(FORMAT_2 / "registry").attribute(FORMAT_2 / "marked.png")) == ["bo"]


def test_each_octave_of_the_multiscale_layout_is_read():
    """The thumbnail has only the coarsest octave, and the crop needs the finest."""
    registry, image = Registry.from_pretrained(FORMAT_2 / "registry"), Image.open(FORMAT_3 / "multiscale.png")
    for upload in (image, image.convert("L").resize((75, 66)), image.crop((101, 57, 201, 147))):
        assert get_names(registry.attribute(upload)) == ["bo"]


def test_a_tile_that_stable_diffusions_autoencoder_rendered_is_attributed():
    registry, image = Registry.from_pretrained(FORMAT_2 / "tile-registry"), Image.open(FORMAT_2 / "tile.jpg")
    for upload in (image, image.rotate(90).resize((333, 333))):
        assert get_names(registry.attribute(upload)) == ["cy"]


@pytest.mark.parametrize(("file", "concept"), [("covariance.ogg", "cy"), ("probe.flac", "harp")])
def test_an_audio_models_watermark_is_read_without_its_autoencoder(file, concept):
    registry = Registry.from_pretrained(FORMAT_3 / f"{Path(file).stem}-registry")
    (match,) = registry.attribute(FORMAT_3 / file).concepts
    assert (match.name, match.spans) == (
        concept,
        (pytest.approx((0, soundfile.info(FORMAT_3 / file).duration), abs=0.5),),
    )


def test_saving_leaves_a_version_1_secret_unchanged(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "registry", tmp_path / "registry")
    assert run_cli("add", directory, "--concepts", "di") == 0
    assert (directory / "secret.json").read_bytes() == (FORMAT_1 / "registry/secret.json").read_bytes()
    assert Registry.from_pretrained(directory).codebook.names[-1] == "di"


@pytest.mark.parametrize(
    ("source", "file", "concept"),
    [
        (FORMAT_1 / "registry", "grey.png", "bo"),
        (FORMAT_1 / "polytope-registry", "polytope.png", "ana"),
        (FORMAT_1 / "learned-registry", "learned.png", "cy"),
        (FORMAT_1 / "audio-registry", "sound.ogg", "bo"),
        (FORMAT_2 / "registry", "marked.png", "bo"),
    ],
)
def test_an_update_and_a_rotation_migrate_a_registry(tmp_path, source, file, concept):
    directory, original = shutil.copytree(source, tmp_path / "registry"), Registry.from_pretrained(source)
    assert run_cli("rotate-key", directory) == 0
    assert run_cli("update", directory, concept, "--revoke") == 0
    documents = [json.loads((directory / name).read_text()) for name in ("secret.json", "codebook.json")]
    assert [document["format_version"] for document in documents] == [3, 2]
    migrated = Registry.from_pretrained(directory)
    assert migrated.codec.model_dump() == original.codec.model_dump()
    assert tuple(replace(x, revoked=False) for x in migrated.codebook.concepts) == original.codebook.concepts
    (match,) = migrated.attribute(source.parent / file).concepts
    assert (match.name, match.revoked, match.key_fingerprint) == (concept, True, original.codebook.key_fingerprint)


def test_a_registry_without_updates_keeps_its_format(tmp_path):
    Registry.from_pretrained(FORMAT_2 / "registry").save_pretrained(tmp_path)
    for name in ("secret.json", "codebook.json"):
        assert json.loads((tmp_path / name).read_text()) == json.loads((FORMAT_2 / "registry" / name).read_text())


def test_a_rotated_and_updated_registry_is_read():
    registry = Registry.from_pretrained(FORMAT_3 / "registry")
    old, new = (x.concepts[0] for x in registry.attribute([FORMAT_2 / "marked.png", FORMAT_3 / "marked.png"]))
    assert (old.name, old.marked_as, old.revoked, old.key_compromised) == ("ana", ("bo",), True, True)
    assert (new.display_name, new.owner, new.revoked, new.key_compromised) == ("Ana S.", "Second Ltd", False, False)
    assert [entry.new for entry in registry.codebook.history if entry.field == "owner"] == ["First Ltd", "Second Ltd"]


@pytest.mark.parametrize("fixture_directory", [FORMAT_1, FORMAT_2, FORMAT_3])
def test_a_ledger_journal_is_reused(tmp_path, monkeypatch, fixture_directory):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Registry, "iter_attributions")
    Path("outputs").mkdir()
    for name in ("grey.png", "large.jpg"):
        os.utime(shutil.copy(FORMAT_1 / name, "outputs"), ns=(10**18, 10**18))
    shutil.copy(fixture_directory / "files.jsonl", ".")
    assert run_cli("ledger", FORMAT_1 / "registry", "outputs", "--output", ".") == 0
    statement = json.loads(Path("ledger.json").read_text())
    assert {row["name"]: row["files"] for row in statement["contributors"]} == {"ana": 1, "bo": 1, "A studio": 0}
