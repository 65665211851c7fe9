"""Saves the rows that a tabular model generated, as a CSV file and a pair plot."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from ..core import write_file
from ..media.tables.text import encode_csv
from . import charts

TABLE_FILE, PLOT_FILE = "samples.csv", "samples.png"
_MAX_PLOTTED_COLUMNS, _MAX_PLOTTED_ROWS = 6, 2000
_NEGATIVE_NUMBER = re.compile(r"-(0|[1-9][0-9]*)(\.[0-9]+)?")

type Rows = NDArray[np.float64]


def _parse_negative_number(cell: object) -> object:
    """Keep a text such as `-1.50`, from a class or a copied column, from being escaped as a formula."""
    return Decimal(cell) if isinstance(cell, str) and _NEGATIVE_NUMBER.fullmatch(cell) else cell


def save_table_samples(
    samples: pd.DataFrame, columns: Sequence[str], directory: Path, data: Rows | None = None
) -> None:
    """Write `samples.csv`, whose numbers read back exactly, and `samples.png` if Matplotlib is installed.

    Args:
        samples: The generated table.
        columns: Its constrained columns, of which the first are plotted.
        directory: The output directory.
        data: Those columns of the training rows, which are plotted for comparison. NaN is a missing cell.
    """
    rows = zip(*(map(_parse_negative_number, samples[name].tolist()) for name in samples), strict=True)
    write_file(directory / TABLE_FILE, encode_csv(chain([list(samples)], rows)))
    if charts.check_support():
        plotted_columns = list(columns[:_MAX_PLOTTED_COLUMNS])
        write_file(directory / PLOT_FILE, _render_pair_plot(plotted_columns, samples[plotted_columns].to_numpy(), data))


def _render_pair_plot(columns: list[str], rows: Rows, data: Rows | None) -> bytes:
    count = len(columns)
    figure, grid = charts.create_figure(max(1.9 * count, 5), max(1.8 * count, 4), count, count)
    series = {"samples": (rows, charts.PASSED_COLOR)} | ({} if data is None else {"data": (data, charts.LINE_COLOR)})
    for (y, x), axes in np.ndenumerate(np.reshape(grid, (count, count))):
        axes.set_visible(x <= y)
        values = np.concatenate([points[:, x] for points, _ in series.values()])
        low, high = np.nanquantile(values, [0, 1])
        bins = np.linspace(low, high + 1e-9 * (abs(high) or 1), 41)  # a column may be constant
        for name, (points, color) in series.items():
            if x == y:
                axes.hist(points[:, x], bins, density=True, histtype="step", color=color, label=name)
                axes.set_yticks([])
            elif x < y:
                subset = points[:: len(points) // _MAX_PLOTTED_ROWS + 1]
                axes.scatter(subset[:, x], subset[:, y], s=3, alpha=0.3, color=color, linewidths=0)
        axes.set_xlabel(charts.escape_label(columns[x]) if y == count - 1 else "")
        axes.set_ylabel(charts.escape_label(columns[y]) if y and not x else "")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="upper right", frameon=False)
    return charts.encode_png(figure)
