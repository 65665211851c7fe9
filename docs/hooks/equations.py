"""MkDocs hook that converts LaTeX to MathML, so that equations need no script or web font."""

import html
import re

from latex2mathml.converter import convert

# The output of `pymdownx.arithmatex` in generic mode.
_EQUATION = re.compile(r'<(div|span) class="arithmatex">\s*\\[(\[](.*?)\\[)\]]\s*</\1>', re.DOTALL)


def _render_equation(match: re.Match[str]) -> str:
    latex = html.unescape(match[2])
    if match[1] == "span":
        return convert(latex)
    return f'<div class="equation">{convert(latex, display="block")}</div>'


def on_page_content(content: str, **_: object) -> str:
    """Replaces every equation in a page's HTML."""
    return _EQUATION.sub(_render_equation, content)
