"""Chart primitives. They use no global Matplotlib state, so several threads can plot at once."""

import io
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ..core import MissingExtraError, require_extra

logger = logging.getLogger(__name__)

PASSED_COLOR, FAILED_COLOR, LINE_COLOR = "#1b7f5c", "#9aa3ab", "#b3261e"


def check_support() -> bool:
    """Return whether matplotlib is installed. If not, log that an optional chart is omitted, and the remedy."""
    try:
        require_extra("train", "matplotlib")
    except MissingExtraError as error:
        logger.warning(f"warning: the chart is omitted, because {error}")
        return False
    return True


def create_figure(width: float, height: float, row_count: int = 1, column_count: int = 1) -> tuple[Figure, Any]:
    """Return a figure with a size in inches, and its axes in the form of `Figure.subplots`."""
    figure = Figure((width, height), dpi=110, layout="constrained")
    grid = figure.subplots(row_count, column_count)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def escape_label(text: str) -> str:
    """Truncate a user's text, and prevent Matplotlib from parsing it as mathtext."""
    return (text if len(text) <= 40 else text[:38] + "...").replace("$", r"\$")


def set_row_labels(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows of a horizontal bar chart, from top to bottom."""
    axes.set_yticks(range(len(names)), [escape_label(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)


def encode_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG file."""
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def plot_rates(rows: Mapping[str, Mapping[str, float]], title: str) -> Figure:
    """Plot a group of horizontal bars for each row. The values are in [0, 1], and are shown in percent."""
    series = list(next(iter(rows.values())))
    figure, axes = create_figure(8, min(1.3 + 0.12 * len(series) * len(rows), 40))
    bar_height = 0.8 / len(series)
    for index, name in enumerate(series):
        offsets = np.arange(len(rows)) - 0.4 + (index + 0.5) * bar_height
        axes.barh(offsets, [100 * row[name] for row in rows.values()], bar_height, label=name)
    set_row_labels(axes, list(rows))
    axes.set(xlim=(0, 100), title=title)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    return figure
