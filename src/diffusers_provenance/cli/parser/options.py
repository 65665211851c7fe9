"""The arguments that several commands share, and the function that declares one."""

from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer
from functools import partial
from pathlib import Path
from typing import Any


def _parse_integer(minimum: int, text: str) -> int:
    if not text.isdecimal() or not minimum <= int(text) < 1 << 62:
        raise ArgumentTypeError(f"must be an integer of at least {minimum} and below 2^62, got {text!r}")
    return int(text)


_TYPES_BY_METAVAR = {"N": partial(_parse_integer, 1), "SEED": partial(_parse_integer, 0), "X": float}
_TYPES_BY_METAVAR |= dict.fromkeys(["DIR", "FILE", "PATH", "PEM", "INPUT", "OUTPUT"], Path)


def add_option(parser: _ActionsContainer, usage: str, help: str, **options: Any) -> None:
    """Add an argument. `usage` is its names and its metavar, which selects its type; a name alone is a boolean flag."""
    *names, metavar = usage.split()
    defaults = {"metavar": metavar, "type": _TYPES_BY_METAVAR.get(metavar)} if names else {"action": "store_true"}
    parser.add_argument(*names or [usage], help=help, **defaults | options)


def add_registry(parser: ArgumentParser) -> None:
    """Add the registry that the command reads."""
    add_option(parser, "registry REGISTRY", "the secret registry: a directory or a Hub id")


def add_modality(parser: ArgumentParser) -> None:
    """Add `--modality`."""
    parser.add_argument("--modality", choices=["image", "audio"], default="image", help="media type (default: image)")


def add_signing(parser: ArgumentParser) -> None:
    """Add the options that sign each output."""
    add_option(
        parser, "--certificate PEM", "attach C2PA Content Credentials signed with this chain; needs the c2pa extra"
    )
    add_option(parser, "--signing-key PEM", "the private key of --certificate")


def add_result_signing(parser: ArgumentParser, condition: str = "") -> None:
    """Add the options that sign each result. `condition` is appended to the help."""
    add_option(parser, "--certificate PEM", f"sign each result with this chain; needs the c2pa extra{condition}")
    add_option(parser, "--signing-key PEM", "the private key of --certificate")


def add_output_recording(parser: ArgumentParser) -> None:
    """Add the `--output-log` that is written."""
    add_option(parser, "--output-log FILE", "record each output in this SQLite log, which is created if necessary")


def add_output_lookup(parser: ArgumentParser) -> None:
    """Add the `--output-log` that is read."""
    add_option(parser, "--output-log FILE", "name the logged output that each file matches, or flag a possible copy")


def add_trust_anchors(parser: ArgumentParser) -> None:
    """Add `--trust-anchors`."""
    add_option(parser, "--trust-anchors PEM", "the root certificates whose Content Credentials are trusted")
