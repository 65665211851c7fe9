"""Runs the training scripts in process, and reads their results."""

import contextlib
import io
import json
import re
import sys
from pathlib import Path

from safetensors.torch import load_file

FAILURE, USAGE_ERROR = 1, 2


def format_flags(**options):
    """`True` gives a flag without a value, and `None` omits the flag."""
    return [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value is not None
    ]


def assert_fails(main, arguments, exit_status, pattern):
    """Assert the exit status and its cause: `pattern` must match within the error message."""
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        actual_status = main(arguments)
    sys.stderr.write(stderr := stream.getvalue())
    assert actual_status == exit_status, stderr
    assert re.search(f"error: .*{pattern}", stderr, re.DOTALL), stderr


def assert_not_learned(main, arguments):
    """Assert that a fine-tuning run completed and failed only its final check, and return its report.

    The exit status alone does not show this, since a failed write gives the same one.
    """
    assert_fails(main, arguments, FAILURE, "The watermarks were not learned")
    directory = Path(next(x for x in reversed(arguments) if x.startswith("--output_dir=")).partition("=")[2])
    report = load_report(directory)
    assert report["status"] == json.loads((directory / "marks.json").read_text())["status"] == "not-learned"
    return report


def load_report(directory):
    return json.loads((directory / "report" / "report.json").read_text())


def load_weights(directory):
    return load_file(directory / "unet" / "diffusion_pytorch_model.safetensors")
