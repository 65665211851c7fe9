"""Reads the manual's code blocks."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def read_snippets(page, language="python"):
    """Returns the fenced code blocks in `language` of `page`, a path relative to the repository root."""
    text = (REPOSITORY_ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
