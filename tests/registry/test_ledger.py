"""Ledger statements: counts, recall correction, duplicates and resumption."""

import csv
import json
import shutil

import pytest
from PIL import Image

from diffusers_provenance import Concept, Registry

from ..helpers.cli import record_attributions, run_cli, start_command, wait_until
from ..helpers.images import create_image_registry, create_photo, create_variant


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Half of cy's outputs have no watermark."""
    directory = tmp_path_factory.mktemp("workspace")
    registry = create_image_registry([Concept("ana", "=Studio"), Concept("bo", "=Studio"), "cy", "di"])
    registry.save_pretrained(directory / "registry")
    unmarked = create_photo(0, (96, 96))
    output_counts = {"ana": 16, "bo": 4, "ana + bo": 2, "ana + cy": 2, "cy": 6, "": 10}
    for subdirectory, counts in (
        ("outputs", output_counts),
        ("known/ana", {"ana": 20}),
        ("known/cy", {"cy": 10, "": 10}),
    ):
        (directory / subdirectory).mkdir(parents=True)
        for label, count in counts.items():
            image = registry.mark(unmarked, label.split(" + ")) if label else unmarked
            for index in range(count):
                create_variant(image, index).save(directory / subdirectory / f"{label}{index}.png")
    (directory / "outputs/broken.png").write_text("no")
    return directory


def run_ledger(workspace, output, *options):
    assert run_cli("ledger", workspace / "registry", workspace / "outputs", "--output", output, *options) == 1
    return json.loads((output / "ledger.json").read_text())


def test_fractions_are_recovered_and_corrected_for_recall(workspace, tmp_path):
    document = run_ledger(workspace, tmp_path, "--calibration", workspace / "known")
    assert [document[key] for key in ("files", "unreadable", "several_concepts")] == [40, 1, 4]
    assert document["unattributed"]["files"] == 10
    assert {owner["name"]: (owner["files"], owner["credit"]) for owner in document["contributors"]} == {
        "=Studio": (24, 23),
        "cy": (8, 7),
        "di": (0, 0),
    }
    rows = {row["name"]: row for owner in document["contributors"] for row in owner["concepts"]}
    assert (rows["cy"]["recall"], rows["cy"]["corrected_share"], rows["bo"]["recall"]) == (0.5, 0.4, None)
    assert rows["cy"]["corrected_low"] < 14 / 40 < rows["cy"]["corrected_high"]
    with (tmp_path / "contributors.csv").open(encoding="utf-8-sig") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=Studio", "cy", "di", "(unattributed)"]


@pytest.mark.usefixtures("two_threads")
def test_a_truncated_journal_is_resumed(workspace, tmp_path, monkeypatch):
    expected = run_ledger(workspace, tmp_path)
    lines = (journal := tmp_path / "files.jsonl").read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:31]) + lines[31][:20])
    calls = record_attributions(monkeypatch)
    assert run_ledger(workspace, tmp_path) == expected
    assert journal.read_bytes() == b"".join(lines)
    assert len(calls) == 11
    run_ledger(workspace, tmp_path, "--fpr", "1e-3")
    assert len(calls) == 11 + 41


def test_a_killed_run_counts_every_file_once(workspace, tmp_path):
    (outputs := tmp_path / "outputs").mkdir()
    for index in range(150):
        shutil.copy(workspace / "outputs" / ("ana0.png", "bo0.png", "cy0.png")[index % 3], outputs / f"{index}.png")
    arguments = ["ledger", workspace / "registry", outputs, "--output", tmp_path / "l", "--count-copies"]
    journal = tmp_path / "l/files.jsonl"
    with start_command(*arguments) as process:
        wait_until(process, lambda: journal.exists() and journal.stat().st_size > 3000)
        process.kill()
    recorded = journal.read_bytes()
    assert 5 < recorded.count(b"\n") < 150
    assert run_cli(*arguments) == 0
    assert journal.read_bytes().startswith(recorded[: recorded.rindex(b"\n")])
    assert get_credits(tmp_path / "l") == {"=Studio": 100, "cy": 50, "di": 0}


def get_credits(output_directory):
    document = json.loads((output_directory / "ledger.json").read_text())
    return {contributor["name"]: contributor["credit"] for contributor in document["contributors"]}


@pytest.fixture
def ledger_command(workspace, tmp_path, monkeypatch):
    """The first arguments of a command, in a working directory whose `outputs` credit ana and cy once each."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs").mkdir()
    for name in ("ana0.png", "cy0.png"):
        shutil.copy(workspace / "outputs" / name, "outputs")
    return "ledger", workspace / "registry"


@pytest.mark.usefixtures("two_threads")
def test_content_is_counted_once_and_copies_are_reported(ledger_command, tmp_path, capsys):
    for index in range(7):
        shutil.copy("outputs/ana0.png", f"outputs/copy{index}.png")
    Image.open("outputs/ana0.png").save("outputs/converted.tif")
    (tmp_path / "outputs/link.png").symlink_to("cy0.png")
    paths = ["outputs", "outputs/cy0.png", tmp_path / "outputs/../outputs/cy0.png"]
    assert run_cli(*ledger_command, *paths) == 0
    assert "Copies of other files: 8" in capsys.readouterr().out
    assert get_credits(tmp_path / "ledger") == {"=Studio": 1, "cy": 1, "di": 0}
    document = json.loads((tmp_path / "ledger/ledger.json").read_text())
    assert [document[key] for key in ("files", "copies", "repeated_paths")] == [2, 8, 3]
    for name in ("concepts.csv", "contributors.csv"):
        rows = csv.DictReader((tmp_path / "ledger" / name).read_text("utf-8-sig").splitlines())
        assert sorted(row["copies"] for row in rows)[-2:] == ["0", "8"]
    entries = map(json.loads, (tmp_path / "ledger/files.jsonl").read_text().splitlines()[1:])
    assert [entry.get("copy_of") for entry in entries] == [None, *["outputs/ana0.png"] * 8, None]
    assert run_cli(*ledger_command, *paths, "--count-copies") == 0
    assert get_credits(tmp_path / "ledger") == {"=Studio": 9, "cy": 1, "di": 0}
    assert not (tmp_path / "ledger/previous-1").exists()


def test_calibration_skips_copies_and_unreadable_files(ledger_command, workspace, tmp_path, capsys):
    (known := tmp_path / "known/cy").mkdir(parents=True)
    for index, name in enumerate(["cy0.png", "cy0.png", "cy0.png", "0.png", "broken.png"]):
        shutil.copy(workspace / "outputs" / name, known / f"{index}.png")
    (tmp_path / "known/loop.png").symlink_to("loop.png")
    assert run_cli(*ledger_command, "outputs", "--calibration", "known") == 1
    errors = capsys.readouterr().err
    assert "4.png" in errors
    assert "loop.png" in errors
    document = json.loads((tmp_path / "ledger/ledger.json").read_text())
    assert document["calibration"] == {"files": 2, "copies": 2, "unreadable": 2}
    assert [owner["concepts"][0]["recall"] for owner in document["contributors"] if owner["name"] == "cy"] == [0.5]


def read_concept_rows(directory):
    document = json.loads((directory / "ledger.json").read_text())
    return {(row["model"], row["name"]): row for owner in document["contributors"] for row in owner["concepts"]}


def test_a_statement_follows_updates_and_rotations(ledger_command, workspace, tmp_path, monkeypatch):
    command = "ledger", shutil.copytree(workspace / "registry", "registry"), "outputs"
    shutil.copy(workspace / "outputs/ana + cy0.png", "outputs")
    assert run_cli(*command) == 0
    assert run_cli("update", "registry", "ana", "--merge-into", "cy", "--revoke") == 0
    assert run_cli("update", "registry", "cy", "--display-name", "Cy Young") == 0
    with monkeypatch.context() as patch:
        patch.delattr(Registry, "iter_attributions")
        assert run_cli(*command) == 0
    assert get_credits(tmp_path / "ledger") == {"cy": 3, "=Studio": 0, "di": 0}
    assert get_credits(tmp_path / "ledger/previous-1") == {"=Studio": 1.5, "cy": 1.5, "di": 0}
    assert run_cli("rotate-key", "registry", "--compromised") == 0
    Registry.from_pretrained("registry").mark_file(workspace / "outputs/0.png", "outputs/new.png", "cy")
    assert run_cli(*command) == 0
    row = read_concept_rows(tmp_path / "ledger")["acme/v1", "cy"]
    fields = ("display_name", "files", "shared_files", "revoked_files", "compromised_key_files")
    assert [row[field] for field in fields] == ["Cy Young", 4, 0, 2, 3]


def test_further_registries_share_a_statement(ledger_command, workspace, tmp_path, capsys):
    other = Registry.create(model_id="acme/v2", concepts=[Concept("ana", "=Studio"), "cy"])
    other.save_pretrained("other")
    for name in ("ana", "cy"):
        other.mark_file(workspace / "outputs/0.png", f"outputs/v2-{name}.png", name)
    assert run_cli(*ledger_command, "outputs") == 0
    other.mark_file(workspace / "outputs/0.png", "known/cy/0.png", "cy")
    command = *ledger_command, "outputs", "--also", "other", "--also", "other", "--calibration", "known"
    assert run_cli(*command) == 2
    assert "several registries have the concept 'cy'" in capsys.readouterr().err
    (tmp_path / "known/acme/v2").mkdir(parents=True)
    shutil.move("known/cy", "known/acme/v2")
    assert run_cli(*command) == 0
    assert get_credits(tmp_path / "ledger") == {"=Studio": 2, "cy (acme/v1)": 1, "cy (acme/v2)": 1, "di (acme/v1)": 0}
    rows = read_concept_rows(tmp_path / "ledger")
    assert (rows["acme/v1", "cy"]["recall"], rows["acme/v2", "cy"]["recall"]) == (None, 1)


def test_every_weight_is_accounted_for(ledger_command, workspace, tmp_path, capsys):
    (tmp_path / "outputs/more").mkdir()
    for name in ("ana + cy0.png", "0.png", "bo0.png", "broken.png", "cy0.png"):
        shutil.copy(workspace / "outputs" / name, "outputs/more")
    rows = {
        "ana0.png": 1,
        "outputs/cy0.png": 2,
        "more\\cy0.png": 4,
        "ana + cy0.png": 8,
        tmp_path / "outputs/more/0.png": 16,
    }
    rows |= {"broken.png": 32, "absent.png": 64}
    (table := tmp_path / "sales.csv").write_text("file,revenue\n" + "".join(f"{x},${y}\n" for x, y in rows.items()))
    assert run_cli(*ledger_command, "outputs", "--weights", table) == 1
    assert "'absent.png'" in capsys.readouterr().err
    document = json.loads((tmp_path / "ledger/ledger.json").read_text())
    totals = {"total": 127, "unmatched": 64, "unreadable": 32, "unmatched_files": ["absent.png"], "unlisted_files": 1}
    assert document["weights"] == totals
    rows = csv.DictReader((tmp_path / "ledger/contributors.csv").read_text("utf-8-sig").splitlines())
    weights = {row["name"]: (float(row["weight"]), round(31 * float(row["weight_share"]))) for row in rows}
    assert weights == {"cy": (10, 10), "'=Studio": (5, 5), "di": (0, 0), "(unattributed)": (16, 16)}
    for name, message in ("cy0.png", "add its directory"), ("absent.png", "no row of"):
        table.write_text(f"file,revenue\n{name},1\n")
        assert run_cli(*ledger_command, "outputs", "--weights", table) == 2
        assert message in capsys.readouterr().err
    assert run_cli(*ledger_command, "outputs") == 1
    assert json.loads((tmp_path / "ledger/previous-1/ledger.json").read_text()) == document
