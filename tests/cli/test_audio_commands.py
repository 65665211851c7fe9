"""The commands on audio files."""

import json

from ..helpers.audio import create_music, save_audio
from ..helpers.cli import run_cli


def test_the_commands_mark_attribute_and_evaluate(tmp_path, capsys):
    registry, songs, output_directory = tmp_path / "r", tmp_path / "songs", tmp_path / "out"
    assert run_cli("init", registry, "--modality", "audio", "--model-id", "acme/music", "--concepts", "ana,bo") == 0
    save_audio(songs / "ana" / "é one.FLAC", create_music(0, 3))
    save_audio(songs / "bo" / "two.mp3", create_music(1, 3))
    assert run_cli("evaluate", registry, "--files", songs, "--output", tmp_path) == 0
    assert json.loads((tmp_path / "report.json").read_text())["results"]["as saved"]["right"] == 2
    (songs / "bo" / "bad.wav").write_text("junk")
    assert run_cli("mark", registry, songs, output_directory) == 1
    assert "bad.wav" in capsys.readouterr().err
    assert run_cli("attribute", registry, output_directory, songs / "bo", "--json") == 1
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["verdict"] for line in lines] == ["attributed", "attributed", "error", "not-found"]
    assert [line["concepts"][0]["name"] for line in lines[:2]] == ["ana", "bo"]
    assert run_cli("attribute", registry, output_directory) == 0
    assert "ana (0." in capsys.readouterr().out
