"""MkDocs hook that replaces each `<!-- options: NAME -->` with a table generated from an argument parser.

NAME is a `provenance` command, a training script's file name, or `training` for the options common to all scripts.
"""

import argparse
import html
import re
from collections.abc import Iterable
from functools import cache

from diffusers_provenance.cli.parser import build_parser
from diffusers_provenance.training import arguments, codec, dualmark, mirror, promark

_PLACEHOLDER = re.compile(r"<!-- options: (\S+) -->")
_CONFIG_CLASSES = {
    "train_promark.py": promark.ProMarkConfig,
    "train_dualmark.py": dualmark.DualMarkConfig,
    "train_mirror.py": mirror.MirrorConfig,
    "train_codec.py": codec.CodecConfig,
}


def _format_row(action: argparse.Action) -> str:
    value = action.metavar or ("{" + ",".join(map(str, action.choices)) + "}" if action.choices else "")
    value = "" if action.nargs == 0 else value or ("" if action.option_strings else action.dest)
    names = "<br>".join(f"`{f'{name} {value}'.strip()}`" for name in action.option_strings or [""])
    description = html.escape((action.help or "") % vars(action), quote=False).replace("|", r"\|")
    required = "**Required.** " if action.required and action.option_strings else ""
    return f"| {names} | {required}{description} |"


def _list_rows(parser: argparse.ArgumentParser) -> list[str]:
    return [
        _format_row(action) for action in parser._actions if action.help != argparse.SUPPRESS and action.dest != "help"
    ]


def _format_table(rows: Iterable[str]) -> str:
    return "\n".join(["| Argument | Description |", "|---|---|", *rows])


@cache
def _render_sections() -> dict[str, str]:
    """Returns the Markdown for each NAME."""
    sections = {}
    commands = next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        parser.color = False
        sections[name] = f"```text\n{parser.format_usage()}```\n\n{_format_table(_list_rows(parser))}"

    script_rows = {name: _list_rows(arguments.build_parser(cls)) for name, cls in _CONFIG_CLASSES.items()}
    first_rows, *other_rows = script_rows.values()
    common_rows = [row for row in first_rows if all(row in rows for rows in other_rows)]
    sections["training"] = _format_table(common_rows)
    for name, rows in script_rows.items():
        sections[name] = _format_table(row for row in rows if row not in common_rows)
    return sections


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replaces every placeholder in a page. An unknown NAME fails the build."""
    return _PLACEHOLDER.sub(lambda match: _render_sections()[match[1]], markdown)
