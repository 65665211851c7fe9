"""Plain-text tables. Cell text is never interpreted as markup."""

from collections.abc import Iterable, Sequence

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table

_PIPE_WIDTH = 200


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> str:
    """Render a table at the terminal's width, or at 200 columns when standard output is not a terminal."""
    table = Table(*(Column(x, overflow="fold") for x in header), title=title, title_justify="left", box=SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False, color_system=None)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    with console.capture() as capture:
        console.print(table)
    return capture.get().removesuffix("\n")
