"""The output directories of `ledger` and `audit`: no run destroys other results, and charts are optional."""

import json
import shutil
import sys
from unittest.mock import Mock

import pytest
from filelock import FileLock

from diffusers_provenance import Registry
from diffusers_provenance.reporting.report_directory import CHECKSUMS_FILE

from ..helpers.cli import run_cli
from ..helpers.images import create_image_registry, create_photo, read_tree

LEDGER, AUDIT = ("ledger", "registry"), ("audit", "registry")


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    (registry := create_image_registry()).save_pretrained(directory / "registry")
    (directory / "outputs").mkdir()
    (directory / "broken.png").write_text("no")
    photo = create_photo(0, (96, 96))
    for concept, name in (("ana", "outputs/ana.png"), ("cy", "outputs/cy.png"), ("bo", "bo.png")):
        registry.mark(photo, concept).save(directory / name)
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_earlier_results_are_preserved_by_later_runs(tmp_path, monkeypatch):
    assert run_cli(*LEDGER, "outputs") == 0
    expected = read_tree(tmp_path / "ledger")
    create_image_registry(seed=1).save_pretrained("other-registry")
    (tmp_path / "empty").mkdir()
    assert run_cli(*LEDGER, "outputs", "outptus") == run_cli(*LEDGER, "empty") == 2
    assert run_cli("ledger", "other-registry", "outputs") == 2
    assert read_tree(tmp_path / "ledger") == expected

    assert run_cli(*LEDGER, "broken.png") == 1
    with monkeypatch.context() as patch:
        patch.setattr(Registry, "iter_attributions", Mock(side_effect=KeyboardInterrupt))
        assert run_cli(*LEDGER, "outputs", "--fpr", "1e-3") == 130
    assert read_tree(tmp_path / "ledger").items() >= expected.items()

    assert run_cli(*LEDGER, "bo.png") == 0
    contributors = json.loads((tmp_path / "ledger/ledger.json").read_text())["contributors"]
    assert [contributor["name"] for contributor in contributors if contributor["credit"]] == ["bo"]
    visible_files = {path: data for path, data in expected.items() if not path.name.startswith(".")}
    assert read_tree(tmp_path / "ledger/previous-1") == visible_files


@pytest.mark.parametrize(
    ("command", "name"),
    [("ledger", name) for name in ("concepts.csv", "ledger.json", "ledger.png", "files.jsonl")]
    + [("audit", "audit.json"), ("audit", "audit.html")],
)
def test_a_users_file_is_not_replaced(tmp_path, capsys, command, name):
    (tmp_path / name).write_text('{"mine": 1}\n')
    expected = read_tree(tmp_path)
    assert run_cli(command, "registry", "outputs", "--output", ".") == 2
    assert name in capsys.readouterr().err
    assert read_tree(tmp_path) == expected


def test_an_edited_statement_is_not_lost(tmp_path):
    assert run_cli(*LEDGER, "outputs") == 0
    (tmp_path / "ledger/contributors.csv").write_text("paid")
    assert run_cli(*LEDGER, "outputs") == 2
    (tmp_path / "ledger" / CHECKSUMS_FILE).unlink()
    assert run_cli(*LEDGER, "outputs") == 0
    assert (tmp_path / "ledger/previous-1/contributors.csv").read_text() == "paid"


def test_an_audit_of_other_files_keeps_the_earlier_report(tmp_path):
    for path in ("outputs/ana.png", "outputs/cy.png"):
        assert run_cli(*AUDIT, path, "--output", "report") == 0
    reports = [json.loads((tmp_path / name / "audit.json").read_text()) for name in ("report/previous-1", "report")]
    assert [report["concepts"][0]["name"] for report in reports] == ["ana", "cy"]


def test_a_locked_ledger_is_refused(capsys):
    with FileLock("ledger/.lock"):
        assert run_cli(*LEDGER, "outputs") == 2
    assert "another ledger is being written" in capsys.readouterr().err


def test_only_the_charts_need_matplotlib(tmp_path, monkeypatch, capsys):
    commands = (*LEDGER, "outputs"), (*AUDIT, "outputs", "--output", "report")
    assert [run_cli(*command) for command in commands] == [0, 0]
    assert "<img" in (tmp_path / "report/audit.html").read_text()
    expected_names = {path.name for path in (tmp_path / "ledger").iterdir()}
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for command in commands:
        capsys.readouterr()
        assert run_cli(*command) == 0
        assert 'pip install ".[train]"' in capsys.readouterr().err
    assert expected_names ^ {path.name for path in (tmp_path / "ledger").iterdir()} == {"ledger.png"}
    page = (tmp_path / "report/audit.html").read_text()
    assert ("<img" in page, "<td>ana</td>" in page) == (False, True)
