"""Key rotation: detection under every key, the shared false-positive rate, and the durability of keys."""

import json
import os
import shutil
from itertools import count

import numpy as np
import pytest
from PIL import Image

from diffusers_provenance import CannotCarryMark, ProvenanceError, Registry
from diffusers_provenance.core import key_ring
from diffusers_provenance.reporting import charts

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.cli import run_cli
from ..helpers.images import create_image_registry, create_photo, get_names, read_tree


@pytest.fixture(scope="module")
def unmarked():
    return create_photo(0, (96, 96))


@pytest.fixture(scope="module")
def old_image(unmarked):
    return create_image_registry().mark(unmarked, "ana")


def get_key(result):
    return result.key_fingerprint, result.key_compromised


def test_each_result_names_its_key(registry, registry_dir, unmarked, old_image):
    assert run_cli("rotate-key", registry_dir) == 0
    rotated = Registry.from_pretrained(registry_dir)
    old_key, new_key = rotated.codebook.key_fingerprints
    new_image = rotated.mark(unmarked, "bo")
    assert (old_key, registry.attribute(new_image).verdict) == (registry.codebook.key_fingerprint, "not-found")
    assert run_cli("rotate-key", registry_dir, "--mark-compromised", old_key) == 0
    results = Registry.from_bytes(Registry.from_pretrained(registry_dir).to_bytes()).attribute(
        [old_image, new_image, unmarked]
    )
    assert list(map(get_names, results)) == [["ana"], ["bo"], []]
    assert list(map(get_key, results)) == [(old_key, True), (new_key, False), (new_key, False)]
    assert get_key(results[0].apply_threshold(1e-9)) == get_key(results[0].concepts[0]) == (old_key, True)
    assert (results[0].to_dict()["key_fingerprint"], results[0].to_dict()["key_compromised"]) == (old_key, True)
    assert (registry_dir / "secret.json").stat().st_mode & 0o777 == 0o600


def test_the_keys_share_the_false_positive_rate(registry):
    photo = create_photo(0, (32, 32))  # too small for a search to find stronger evidence
    weak = Image.blend(photo, registry.mark(photo, "ana"), 0.6)
    p_value = registry.attribute(weak, 0.5).concepts[0].p_value
    registry.rotate_key()
    registry.rotate_key()
    assert registry.attribute(weak, 3.1 * p_value).concepts[0].p_value / p_value == pytest.approx(3)
    assert not registry.attribute(weak, 2.9 * p_value).concepts


def test_an_image_is_decoded_once(registry, old_image, tmp_path, monkeypatch):
    old_image.save(tmp_path / "old.png")
    calls, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *args, **kwargs: calls.append(args) or open_image(*args, **kwargs))
    registry.attribute(tmp_path / "old.png")
    single_key_count = len(calls)
    registry.rotate_key()
    registry.attribute(tmp_path / "old.png")
    assert len(calls) == 2 * single_key_count > 0


def test_a_new_watermark_is_verified_at_its_part_of_the_rate(registry):
    registry.rotate_key()
    logits = 0.5 * registry.get_payloads(["ana"]).numpy() + np.random.default_rng(0).normal(size=(1, 384))
    plain, verified = (x.detect_batch(logits, fpr=0.1)[0] for x in (registry.detector, registry.handler.detector))
    assert verified.p_value / plain.p_value == pytest.approx(2)


def test_marking_checks_the_source_under_every_key(registry, old_image):
    new_key = registry.rotate_key(compromised=True)
    with pytest.raises(CannotCarryMark, match="already carries the mark of 'ana'"):
        registry.mark(old_image, "bo")
    result = registry.attribute(registry.mark(old_image, "ana"))
    assert (get_names(result), get_key(result)) == (["ana"], (new_key, False))


def test_a_recording_keeps_the_spans_of_both_keys():
    registry = create_audio_registry()
    first = registry.mark(create_music(0, 3), "ana", sampling_rate=16_000)
    registry.rotate_key(compromised=True)
    second = registry.mark(create_music(1, 3), "bo", sampling_rate=16_000)
    result = registry.attribute(np.concatenate([first, second], axis=-1), sampling_rate=16_000)
    ana, bo = sorted(result.concepts, key=lambda match: match.name)
    assert (ana.key_compromised, bo.key_compromised, get_key(result)) == (True, False, get_key(ana))
    assert ana.spans[0][0] < 1 < 5 < bo.spans[-1][1]


def test_an_audit_covers_every_key(registry):
    old_image = registry.mark(create_photo(0, (160, 160)), "ana")
    expected = registry.audit([old_image])
    registry.rotate_key(compromised=True)
    audit = registry.audit(iter([old_image]))
    assert get_key(audit) == (expected.key_fingerprint, True)
    assert audit.p_values["ana"] / expected.p_values["ana"] == pytest.approx(2)
    assert audit.concepts[0].p_value == audit.curve[-1].p_values["ana"] == audit.p_values["ana"]
    both = registry.audit([old_image, registry.mark(create_photo(1, (160, 160)), "bo")])
    assert sorted(match["name"] for match in json.loads(json.dumps(both.to_dict()))["concepts"]) == ["ana", "bo"]


def test_an_audit_replaces_its_report_from_before_a_rotation(registry_dir, old_image, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "check_support", lambda: False)
    old_image.save(tmp_path / "old.png")
    command = "audit", registry_dir, tmp_path / "old.png", "--output", tmp_path / "audit"
    assert [run_cli(*command), run_cli("rotate-key", registry_dir, "--compromised"), run_cli(*command)] == [0, 0, 0]
    assert json.loads((tmp_path / "audit/audit.json").read_text())["key_compromised"]


def test_copies_that_rotate_independently_lose_no_key(registry, registry_dir):
    stale, first, second = (Registry.from_pretrained(registry_dir) for _ in range(3))
    keys = registry.codebook.key_fingerprint, first.rotate_key(compromised=True), second.rotate_key()
    for copy in (second, first, stale):
        copy.save_pretrained(registry_dir)
    for codebook in (stale.codebook, Registry.from_pretrained(registry_dir).codebook):
        assert (codebook.key_fingerprints, codebook.key_fingerprint) == (keys, keys[2])
        assert codebook.compromised_keys == keys[:1]


def test_saving_a_copy_with_an_earlier_key_keeps_the_newest(registry, registry_dir, unmarked):
    old_key, new_key = registry.codebook.key_fingerprint, registry.rotate_key()
    (earlier := registry.with_key(old_key)).save_pretrained(registry_dir)
    assert Registry.from_pretrained(registry_dir).codebook.key_fingerprint == new_key
    assert registry.attribute(Registry.from_bytes(earlier.to_bytes()).mark(unmarked, "bo")).key_fingerprint == old_key


def test_a_compromised_key_never_marks(registry, monkeypatch):
    registry.mark_key_compromised(old_key := registry.codebook.key_fingerprint)
    assert registry.codebook.key_fingerprint != old_key
    with pytest.raises(ProvenanceError, match=f"no key with the fingerprint 'abc'; it has '{old_key}'"):
        registry.mark_key_compromised("abc")
    monkeypatch.setattr(key_ring, "MAX_KEY_COUNT", 2)
    with pytest.raises(ProvenanceError, match="at most 2 keys"):
        registry.rotate_key()


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_a_crash_at_any_write_loses_no_key(registry, registry_dir, tmp_path, monkeypatch, function_name):
    """Each copy is the directory as a killed process would leave it."""
    function, indices = getattr(os, function_name), count()

    def copy_and_call(*arguments):
        shutil.copytree(registry_dir, tmp_path / f"crash-{next(indices)}")
        function(*arguments)

    old_key, new_key = registry.codebook.key_fingerprint, registry.rotate_key(compromised=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, function_name, copy_and_call)
        registry.save_pretrained(registry_dir)
    codebooks = [Registry.from_pretrained(directory).codebook for directory in tmp_path.glob("crash-*")]
    states = {
        (codebook.key_fingerprints, codebook.key_fingerprint, codebook.compromised_keys) for codebook in codebooks
    }
    assert states == {((old_key,), old_key, ()), ((old_key, new_key), new_key, (old_key,))}


def test_a_secret_from_before_a_rotation_is_refused(registry, registry_dir):
    backup = (registry_dir / "secret.json").read_bytes()
    assert run_cli("rotate-key", registry_dir) == 0
    (registry_dir / "secret.json").write_bytes(backup)
    expected = read_tree(registry_dir)
    for access in (Registry.from_pretrained, registry.save_pretrained):
        with pytest.raises(ProvenanceError, match="restore the newer"):
            access(registry_dir)
    assert read_tree(registry_dir) == expected


@pytest.mark.parametrize("field", ["rotations", "compromised_keys"])
def test_the_checksum_covers_the_rotations(registry_dir, field):
    assert run_cli("rotate-key", registry_dir, "--compromised") == 0
    secret = json.loads((registry_dir / "secret.json").read_text())
    del secret[field]
    (registry_dir / "secret.json").write_text(json.dumps(secret))
    with pytest.raises(ProvenanceError, match="was edited"):
        Registry.from_pretrained(registry_dir)


def test_a_lost_codebook_is_recreated_with_every_key(registry_dir, old_image):
    assert run_cli("rotate-key", registry_dir, "--compromised") == 0
    (registry_dir / "codebook.json").unlink()
    assert run_cli("add", registry_dir, "--concepts", "ana") == 0
    result = Registry.from_pretrained(registry_dir).attribute(old_image)
    assert (get_names(result), result.key_compromised) == (["ana"], True)
