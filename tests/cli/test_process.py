"""Interrupts and exit of the `provenance` process."""

import signal
import subprocess
import sys

import pytest

from ..helpers.audio import create_audio_registry, create_music, save_audio
from ..helpers.cli import start_command, wait_until


def test_ctrl_c_during_imports_exits_quietly(registry_dir, art):
    with start_command("attribute", registry_dir, art, python_options=["-X", "importtime"]) as process:
        next(line for line in process.stderr if "torch" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 130


def test_ctrl_c_during_a_write_leaves_no_partial_file(tmp_path):
    create_audio_registry().save_pretrained(tmp_path / "registry")
    source, output_directory = save_audio(tmp_path / "in.wav", create_music(0, 60)), tmp_path / "out"
    with start_command("mark", tmp_path / "registry", source, output_directory / "a.flac", "--concept=ana") as process:
        wait_until(process, lambda: any(output_directory.glob(".*.partial*")))
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 130)
    assert not list(output_directory.iterdir())


def test_a_command_that_loaded_triton_exits_quietly(tmp_path):
    pytest.importorskip("triton")
    script = "import triton; from diffusers_provenance.cli import main; main()"
    command = [sys.executable, "-c", script, "add", tmp_path / "missing", "--concepts=ana"]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.startswith("error:")
