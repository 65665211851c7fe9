"""`provenance attribute`, and the input handling of all commands that take directories."""

import json
import logging

import pytest
from PIL.PngImagePlugin import PngImageFile

from diffusers_provenance import Registry

from ..helpers.cli import run_cli
from ..helpers.images import create_photo

pytestmark = pytest.mark.usefixtures("two_threads")


def test_mark_mirrors_a_directory_and_attribute_reads_it(registry_dir, art, tmp_path, capsys):
    output_directory = tmp_path / "out"
    assert run_cli("mark", registry_dir, art, output_directory) == 0
    assert run_cli("mark", registry_dir, art, output_directory) == 0
    capsys.readouterr()
    assert (
        run_cli("attribute", registry_dir, output_directory, art / "ana/one.png", tmp_path / "gone.png", "--json") == 1
    )
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    keys = ["file", "verdict", "model", "p_value", "concepts", "key_fingerprint", "key_compromised", "error"]
    assert all(list(line) == keys for line in lines)
    assert [(line["file"], line["verdict"], [c["name"] for c in line["concepts"]]) for line in lines] == [
        (str(output_directory / "ana/deep/é two.JPG"), "attributed", ["ana"]),
        (str(output_directory / "ana/one.png"), "attributed", ["ana"]),
        (str(output_directory / "bo/three.webp"), "attributed", ["bo"]),
        (str(art / "ana/one.png"), "not-found", []),
        (str(tmp_path / "gone.png"), "error", []),
    ]


@pytest.mark.parametrize("command", ["mark", "attribute", "audit", "ledger"])
def test_broken_links_and_oversized_images_are_named_and_the_rest_handled(
    registry_dir, tmp_path, monkeypatch, capsys, command
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "art/ana").mkdir(parents=True)
    create_photo(0, (96, 96)).save("art/ana/valid.png")
    (tmp_path / "art/ana/loop.png").symlink_to("loop.png")
    (tmp_path / "art/dangling.png").symlink_to("missing.png")
    create_photo(0, (97, 97)).save("art/ana/oversized.png")
    load = PngImageFile.load

    def load_within_limit(image):
        if image.width == 97:
            raise MemoryError
        return load(image)

    monkeypatch.setattr(PngImageFile, "load", load_within_limit)
    assert run_cli(command, registry_dir, "art", *["out"] * (command == "mark")) == 1
    output = "".join(capsys.readouterr())
    assert all(name in output for name in ("loop.png", "dangling.png", "oversized.png"))
    summaries = {"mark": "Marked 1 of 4", "attribute": "1 not-found", "audit": "from 1 distinct", "ledger": "1 files"}
    assert summaries[command] in output


def test_names_are_not_interpreted_as_markup(registry_dir, art, tmp_path, capsys):
    name = "[bold]x[/red] :smile:"
    run_cli("add", registry_dir, "--concepts", name)
    run_cli("mark", registry_dir, art / "ana/one.png", tmp_path / "x.jpg", "--concept", name)
    assert run_cli("attribute", registry_dir, tmp_path / "x.jpg") == 0
    assert name in capsys.readouterr().out


@pytest.mark.parametrize("command", ["attribute", "audit"])
def test_json_output_contains_no_log_line(registry_dir, art, monkeypatch, capsys, command):
    load_registry = Registry.from_pretrained

    def load_and_log(name):
        logging.getLogger("diffusers_provenance.registry").info("a diagnostic")
        return load_registry(name)

    monkeypatch.setattr(Registry, "from_pretrained", load_and_log)
    assert run_cli(command, registry_dir, art / "bo", "--json") == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["verdict"] == "not-found"
    assert "a diagnostic" in output.err
