"""The command line's grammar, from which the manual's CLI reference is generated.

Each function in `_COMMANDS` adds the arguments of one subcommand. Its docstring is the subcommand's description in
`--help`, and the first line is the summary.
"""

from argparse import ArgumentParser

from ... import __version__
from . import files, models, registries

_COMMANDS = {
    "init": registries.add_init_arguments,
    "add": registries.add_concepts,
    "update": registries.add_update_arguments,
    "rotate-key": registries.add_rotate_key_arguments,
    "mark": files.add_mark_arguments,
    "attribute": files.add_attribute_arguments,
    "verify": files.add_verify_arguments,
    "audit": files.add_audit_arguments,
    "ledger": files.add_ledger_arguments,
    "generate": models.add_generate_arguments,
    "evaluate": models.add_evaluate_arguments,
    "publish": models.add_publish_arguments,
    "serve": models.add_serve_arguments,
    "quickstart": models.add_quickstart_arguments,
}


def build_parser() -> ArgumentParser:
    """Return the parser of `provenance`. It stores the subcommand's name as `command`."""
    description = "Watermark diffusion models, and attribute their outputs to the model and to training concepts."
    parser = ArgumentParser(prog="provenance", description=description)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_arguments in _COMMANDS.items():
        description = add_arguments.__doc__ or name  # `python -OO` removes docstrings
        add_arguments(commands.add_parser(name, help=description.splitlines()[0], description=description))
    return parser
