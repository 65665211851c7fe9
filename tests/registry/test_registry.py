"""Creating, saving, loading and serializing a registry."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from diffusers_provenance import Concept, ProvenanceError, Registry

from ..helpers.images import create_image_registry, create_photo, get_names

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture(scope="module")
def photo():
    return create_photo(0)


def test_a_saved_registry_detects_its_watermarks(registry, photo, tmp_path):
    registry.add(
        [Concept("Zoë", owner="Zoë's studio", licence="CC BY 4.0"), {"name": "di", "url": "https://d.example"}]
    )
    marked = registry.mark(photo, "Zoë")
    registry.save_pretrained(folder=tmp_path / "r")
    loaded = Registry.from_pretrained(tmp_path / "r")
    assert loaded.codebook.concepts == registry.codebook.concepts
    (match,) = loaded.attribute(marked).concepts
    assert (match.name, match.owner, match.licence) == ("Zoë", "Zoë's studio", "CC BY 4.0")


def test_an_unavailable_device_is_an_error(registry):
    for name in ("gpu", "cuda:99"):
        with pytest.raises(ProvenanceError, match=f"cannot use the device '{name}'"):
            registry.to(name)


def test_each_registry_gets_a_new_key():
    first, second = (Registry.create(modality="image", model_id="m", concepts=["a"]) for _ in range(2))
    assert first.codebook.key_fingerprint != second.codebook.key_fingerprint
    assert not torch.equal(first.get_payloads(["a"]), second.get_payloads(["a"]))


def test_a_payload_does_not_depend_on_the_other_concepts():
    assert torch.equal(
        create_image_registry(["ana", "bo"]).get_payloads(["bo"]),
        create_image_registry(["bo", "x", "ana"]).get_payloads(["bo"]),
    )


def test_an_unknown_concept_is_named_with_a_hint(registry, photo):
    with pytest.raises(ProvenanceError, match=r"'anna'.*did you mean 'ana'"):
        registry.mark(photo, "anna")


def test_the_key_stays_in_one_private_file(registry, registry_dir):
    key = json.loads((registry_dir / "secret.json").read_text())["key"]
    assert stat.S_IMODE((registry_dir / "secret.json").stat().st_mode) == 0o600
    assert key not in (registry_dir / "codebook.json").read_text() + repr(registry) + repr(vars(registry))


def test_saving_never_replaces_another_registry(registry_dir):
    expected = (registry_dir / "secret.json").read_bytes()
    with pytest.raises(ProvenanceError, match="another registry"):
        create_image_registry(seed=1).save_pretrained(registry_dir)
    assert (registry_dir / "secret.json").read_bytes() == expected


def test_saving_keeps_the_existing_files_of_a_directory(registry, tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    registry.save_pretrained(tmp_path)
    assert (tmp_path / ".gitignore").read_text().splitlines()[:2] == ["mine", "secret.json"]


def test_a_registry_is_not_saved_into_a_model(registry, base_dir):
    with pytest.raises(ProvenanceError, match="model's directory"):
        registry.save_pretrained(base_dir / "registry")


def test_concurrent_writers_lose_no_concept(registry_dir):
    copies = [Registry.from_pretrained(registry_dir) for _ in range(8)]
    for index, copy in enumerate(copies):
        copy.add([f"new{index}"])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda copy: copy.save_pretrained(registry_dir), copies))
    assert len(Registry.from_pretrained(registry_dir).codebook.names) == 11


def test_a_full_disk_leaves_the_registry_intact(registry, registry_dir, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    registry.add(["di"])
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        registry.save_pretrained(registry_dir)
    assert Registry.from_pretrained(registry_dir).codebook.names == ["ana", "bo", "cy"]
    assert not list(registry_dir.glob("*.partial"))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("codebook.json", '"ana"', '"eve"', "does not match its code"),
        ("codebook.json", "acme/v1", "acme/v2", "does not belong"),
        ("codebook.json", '"format_version": 1', '"format_version": 3', "upgrade"),
        ("codebook.json", '"name"', '"title"', "corrupt"),
        ("secret.json", '"key": "5', '"key": "6', "does not belong"),
        ("secret.json", '"key": "5', '"key": "z', "corrupt"),
        ("secret.json", "}", "", "corrupt"),
    ],
)
def test_corruption_is_an_error_that_does_not_reveal_the_key(registry_dir, file, old, new, message):
    key = json.loads((registry_dir / "secret.json").read_text())["key"]
    path = registry_dir / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ProvenanceError, match=message) as error:
        Registry.from_pretrained(registry_dir)
    assert key[2:12] not in str(error.value)


def test_a_missing_directory_is_an_error(tmp_path):
    with pytest.raises(ProvenanceError, match="nowhere is not a directory"):
        Registry.from_pretrained(tmp_path / "nowhere")
    with pytest.raises(ProvenanceError, match="not a registry"):
        Registry.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "file"), [("latent", "latent.png"), ("learned", "learned.png"), ("polytope", "polytope.png")]
)
def test_a_registry_round_trips_through_bytes(name, file):
    registry = Registry.from_pretrained(FIXTURES / f"{name}-registry")
    replica = Registry.from_bytes(registry.to_bytes())
    assert replica.codebook.to_bytes() == registry.codebook.to_bytes()
    assert replica.attribute(FIXTURES / file) == registry.attribute(FIXTURES / file)
    assert get_names(replica.attribute(FIXTURES / file))


@pytest.mark.parametrize("length", [0, 100, -1])
def test_truncated_bytes_are_an_error(registry, length):
    with pytest.raises(ProvenanceError, match="not the output of"):
        Registry.from_bytes(registry.to_bytes()[:length])


@pytest.mark.parametrize(("concepts", "message"), [("ana", "one entry"), ([["zoe"]], "zoe")])
def test_get_payloads_needs_an_entry_for_each_item(registry, concepts, message):
    with pytest.raises(ProvenanceError, match=message):
        registry.get_payloads(concepts)


def test_a_conversion_warning_points_to_the_caller(registry, photo):
    with pytest.warns(UserWarning, match="converted from CMYK") as records:
        registry.mark(photo.convert("CMYK"), "ana")
    assert records[0].filename == __file__
