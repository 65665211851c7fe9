"""Renders the templates of HTML pages and Hub cards, with escaping of user-supplied text."""

import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_resource_path(name: str) -> Path:
    """Locate a top-level directory of the source repository, which a wheel includes inside the package."""
    return PACKAGE_DIRECTORY / name if (PACKAGE_DIRECTORY / name).is_dir() else PACKAGE_DIRECTORY.parents[1] / name


def _escape_markdown(text: object) -> str:
    """Replace markup characters by character references, which no Markdown or HTML parser interprets."""
    return re.sub(r"[\\`*_{}\[\]<>()#!|~&$:@\n\r]", lambda match: f"&#{ord(match[0])};", str(text or ""))


_loader = FileSystemLoader([PACKAGE_DIRECTORY / "templates", get_resource_path("hub_cards")])
_environment = Environment(
    loader=_loader, autoescape=select_autoescape(), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_environment.filters |= {"text": _escape_markdown, "python": repr}


def render_template(template: str, **values: object) -> str:
    """Render a file of `templates/` or `hub_cards/`. HTML is escaped automatically; Markdown by the `text` filter."""
    return _environment.get_template(template).render(**values)
