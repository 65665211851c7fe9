"""Republishing after an update or a key rotation."""

import shutil

import pytest

from diffusers_provenance import Registry

from ..helpers.cli import run_cli


def find_text(repo, *texts):
    return [text for text in texts if any(text.encode() in data for data in repo.files.values())]


def test_a_card_follows_updates_without_private_details(hub, model_directory):
    registry = Registry.from_pretrained(directory := f"{model_directory}-registry")
    registry.add(["valleys"])
    registry.update("hills", display_name="Former Name")
    registry.update("hills", display_name="Ana | Silva", owner="New Owner", revoke=True)
    registry.update("towers", merge_into="valleys")
    registry.rotate_key(compromised=True)
    registry.save_pretrained(directory)
    expected = ("| Ana &#124; Silva (hills), **revoked** |", "| towers, merged into valleys |", "key is compromised")
    for options, details in ([], []), (["--concept-details"], ["New Owner"]):
        assert run_cli("publish", model_directory, "acme/v1", "--let-anyone-forge-marks", *options) == 0
        assert [text for text in expected if text not in hub.read_card("acme/v1").text] == []
        for repo in hub.repos.values():
            assert find_text(repo, "Ana Silva Ltd", "New Owner", "Former Name") == details
    shutil.rmtree(directory)
    assert run_cli("publish", model_directory, "acme/v1") == 0
    assert [text for text in expected if text not in hub.read_card("acme/v1").text] == []
    assert find_text(hub.repos["acme/v1"], "New Owner") == []


@pytest.mark.parametrize("is_public", [False, True])
def test_a_stale_copy_removes_no_published_key_or_update(hub, registry, registry_dir, is_public):
    def push_and_load(copy):
        copy.push_to_hub("acme/registry", let_anyone_forge_marks=is_public)
        return Registry.from_pretrained("acme/registry").codebook

    registry.update("bo", revoke=True)
    registry.save_pretrained(registry_dir)
    push_and_load(stale := Registry.from_pretrained(registry_dir))
    registry.update("ana", display_name="Ana S.")
    registry.update("bo", revoke=False)
    new_key = registry.rotate_key(compromised=True)
    push_and_load(registry)
    codebook = push_and_load(stale)
    assert (codebook.key_fingerprint, codebook.compromised_keys) == (new_key, (stale.codebook.key_fingerprint,))
    assert (codebook.concepts[0].display_name, codebook.is_revoked("bo")) == ("Ana S.", False)
