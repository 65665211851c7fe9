"""Runs the command line, in the test process or in a child process."""

import signal
import subprocess
import sys
import time

from diffusers_provenance import Registries
from diffusers_provenance.cli import main


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def record_attributions(monkeypatch):
    """Returns a list that receives each file that a command attributes."""
    files, iter_attributions = [], Registries.iter_attributions

    def record_files(registries, sources, *args, **kwargs):
        files.extend(sources)
        return iter_attributions(registries, sources, *args, **kwargs)

    monkeypatch.setattr(Registries, "iter_attributions", record_files)
    return files


def start_command(*arguments, python_options=()):
    def reset_interrupt_handler():  # a test run in the background inherits an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, *python_options, "-m", "diffusers_provenance", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=reset_interrupt_handler)


def wait_until(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
