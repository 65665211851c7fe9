"""The command line's grammar."""

import argparse
import subprocess
import sys

import pytest

from diffusers_provenance.cli.parser import build_parser


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "diffusers_provenance", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "quickstart" in result.stdout
    assert "torch" not in result.stderr


def test_every_command_and_argument_has_help():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        assert len(parser.description.splitlines()) > 2, name
        assert [action.dest for action in parser._actions if len((action.help or "").split()) < 3] == [], name
        assert name in parser.format_help()


@pytest.mark.parametrize(
    "command",
    [
        "generate m --output o --steps 0",
        "generate m --output o --seed -1",
        f"generate m --output o --seed {2**62}",
        "evaluate r --files f --size 1.5",
        "attribute r f --fpr low",
        "publish d acme/v1 --let-anyone --dry-run",
    ],
)
def test_invalid_arguments_exit_with_status_2(command):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(command.split())
