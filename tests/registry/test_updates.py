"""Updates of concepts: their effect on results and on marking, and their merging between copies."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from diffusers import DDPMScheduler

from diffusers_provenance import Concept, ProvenanceError, Registry, WatermarkObjective
from diffusers_provenance.evaluation.files import NO_ATTACK, evaluate_files

from ..helpers.cli import run_cli
from ..helpers.images import create_image_registry, create_photo, read_tree


@pytest.fixture(scope="module")
def marked():
    """Images by the label that they were marked with."""
    photo = create_photo(0, (96, 96))
    return {label: create_image_registry().mark(photo, label.split("+")) for label in ("ana", "bo", "ana+bo")}


def list_history(registry):
    return [(entry.concept, entry.field, entry.old, entry.new) for entry in registry.codebook.history]


def test_results_follow_an_update_and_the_history_is_stored(registry, registry_dir, marked, capsys):
    assert run_cli("update", registry_dir, "ANA", "--owner", "Old Ltd", "--licence", "CC0", "--url", "a.example") == 0
    assert run_cli("update", registry_dir, "ana", "--owner", "Zoë & Co", "--url", "", "--display-name", "Ana S.") == 0
    updated = Registry.from_pretrained(registry_dir)
    assert torch.equal(updated.get_payloads(["ana"]), registry.get_payloads(["ana"]))
    result = updated.attribute(marked["ana"])
    expected = {"name": "ana", "display_name": "Ana S.", "owner": "Zoë & Co", "licence": "CC0", "url": None}
    assert expected.items() <= json.loads(json.dumps(result.to_dict()))["concepts"][0].items()
    public = result.without_details().concepts[0]
    assert (public.display_name, public.owner, public.licence) == ("Ana S.", None, None)
    assert list_history(updated)[-2:] == [("ana", "owner", "Old Ltd", "Zoë & Co"), ("ana", "url", "a.example", None)]
    expected_files = read_tree(registry_dir)
    capsys.readouterr()
    assert run_cli("update", registry_dir, "ana", "--licence", "CC0", "--history") == 0
    assert "Old Ltd" in capsys.readouterr().out
    assert read_tree(registry_dir) == expected_files


def test_a_merged_concept_credits_the_end_of_its_chain(registry, marked):
    registry.update("cy", owner="Cy Ltd")
    registry.update("ana", merge_into="BO", owner="Ana Ltd")
    registry.update("bo", merge_into="cy")
    for label, image in marked.items():
        (match,) = (result := registry.attribute(image)).concepts
        assert (match.name, match.owner, sorted(result.embedded_names)) == ("cy", "Cy Ltd", label.split("+"))
    assert [match.name for match in registry.audit([marked["ana"]]).concepts] == ["cy"]
    registry.update("ana", merge_into="")
    (match,) = registry.attribute(marked["ana"]).concepts
    assert (match.name, match.owner, match.marked_as) == ("ana", "Ana Ltd", ())


@pytest.mark.parametrize("revoked_name", ["ana", "cy"])
def test_a_revoked_concept_is_refused_and_its_files_are_flagged(registry, marked, photo, tmp_path, revoked_name):
    objective = WatermarkObjective(registry, vae=None, scheduler=DDPMScheduler())
    registry.update("ana", merge_into="cy")
    registry.update(revoked_name, revoke=True)
    latents = torch.zeros(1, 3, 32, 32)
    photo.save(tmp_path / "in.png")
    for mark in (
        lambda: registry.mark(photo, ["bo", "Ana"]),
        lambda: registry.mark_batch([photo], ["ana"]),
        lambda: registry.mark_file(tmp_path / "in.png", tmp_path / "out.png", "ana"),
        lambda: objective.prepare_batch(latents, ["ana"], latents, torch.tensor([1])),
    ):
        with pytest.raises(ProvenanceError, match=r"revoked.*'ana'"):
            mark()
    flags = {match.name: match.revoked for match in registry.attribute(marked["ana+bo"]).concepts}
    assert flags == {"cy": True, "bo": False}
    registry.update(revoked_name, revoke=False)
    assert not registry.attribute(marked["ana"]).concepts[0].revoked


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("anna", {"owner": "x"}, "did you mean 'ana'"),
        ("ana", {"owner": "x", "merge_into": "ana"}, "merged into itself"),
        ("cy", {"merge_into": "bo"}, "'bo' into 'cy' into 'bo'"),
        ("ana", {"merge_into": "di"}, "unknown concept 'di'"),
        ("ana", {"display_name": "a\nb"}, "control characters"),
        ("ana", {"owner": "caf\udce9"}, "not valid Unicode"),
        ("ana", {"revoke": "no"}, "True or False"),
    ],
)
def test_an_invalid_update_changes_nothing(registry, name, changes, message):
    registry.update("bo", merge_into="cy")
    expected = registry.codebook.to_bytes()
    with pytest.raises(ProvenanceError, match=message):
        registry.update(name, **changes)
    assert registry.codebook.to_bytes() == expected


def test_an_evaluation_counts_merged_concepts_and_skips_revoked_ones(registry, tmp_path):
    registry.update("ana", revoke=True)
    registry.update("bo", merge_into="cy")
    create_photo(0, (96, 96)).save(tmp_path / "photo.png")
    report = evaluate_files(registry, [tmp_path / "photo.png"], {}, 1e-6)
    assert (report.concept_count, report.counts[NO_ATTACK].correct_count) == (2, 1)


def test_the_command_needs_a_change_and_a_local_registry(registry_dir, tmp_path, capsys):
    assert run_cli("update", registry_dir, "ana") == 2
    assert run_cli("update", tmp_path / "absent", "ana", "--revoke") == 2
    assert "not a directory" in capsys.readouterr().err


def test_a_stale_copy_undoes_no_update(tmp_path):
    stale = create_image_registry([Concept("ana", "Old Ltd", "CC0"), "bo", "cy"])
    stale.save_pretrained(tmp_path)
    stale.update("bo", display_name="Earlier")
    assert run_cli("update", tmp_path, "ana", "--owner", "New Ltd", "--licence", "", "--revoke") == 0
    assert run_cli("update", tmp_path, "bo", "--display-name", "Later") == 0
    stale.update("ana", url="a.example")
    stale.add(["di"])
    stale.save_pretrained(tmp_path)
    assert Registry.from_pretrained(tmp_path).codebook.to_bytes() == stale.codebook.to_bytes()
    ana, bo, _, di = stale.codebook.concepts
    assert (ana.owner, ana.licence, ana.url, ana.revoked) == ("New Ltd", None, "a.example", True)
    assert (bo.display_name, di.name, len(stale.codebook.history)) == ("Later", "di", 6)


def test_an_update_follows_one_from_a_clock_that_is_ahead(registry, registry_dir):
    registry.update("ana", owner="First")
    registry.save_pretrained(registry_dir)
    (entry,) = registry.codebook.history
    registry.codebook.replace(history=(entry.replace(time=entry.time + timedelta(days=1)),)).save(registry_dir)
    assert run_cli("update", registry_dir, "ana", "--owner", "Second") == 0
    assert Registry.from_pretrained(registry_dir).codebook.concepts[0].owner == "Second"


def test_concurrent_updates_are_all_kept(tmp_path):
    (shared := create_image_registry(names := [f"c{index}" for index in range(12)])).save_pretrained(tmp_path)
    registries = [shared if index % 2 else Registry.from_pretrained(tmp_path) for index in range(len(names))]

    def update_and_save(registry, name):
        registry.update(name, owner=name.upper())
        registry.save_pretrained(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_and_save, registries, names))
    assert [x.owner for x in Registry.from_pretrained(tmp_path).codebook.concepts] == [x.upper() for x in names]


def test_opposite_merges_of_two_copies_are_refused(registry, registry_dir):
    assert run_cli("update", registry_dir, "ana", "--merge-into", "bo") == 0
    expected = read_tree(registry_dir)
    registry.update("bo", merge_into="ana")
    with pytest.raises(ProvenanceError, match="merged into itself"):
        registry.save_pretrained(registry_dir)
    assert read_tree(registry_dir) == expected
