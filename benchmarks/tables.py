"""Compares Mirror Diffusion with a Gaussian copula and an unconstrained model, on scikit-learn's real tables.

python benchmarks/tables.py [TABLE...] [--output DIRECTORY]

Each method is fitted to a random 70% of the rows, and compared with the others. Columns are standardised.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn import datasets

from diffusers_provenance import train_table_pipeline
from diffusers_provenance.evaluation.distances import compute_sliced_wasserstein
from diffusers_provenance.evaluation.vectors import compute_neighbor_ratio
from diffusers_provenance.reporting import charts
from diffusers_provenance.reporting.tables import format_table

SAMPLES_PER_ROW = 20


class RealTable(NamedTuple):
    load_frame: Callable[[], pd.DataFrame]
    constraint: str
    plotted_columns: tuple[str, str]


TABLES = {
    "wine": RealTable(lambda: datasets.load_wine(as_frame=True).data, "positive", ("flavanoids", "color_intensity")),
    # LDL (s2) and HDL (s3) are parts of the total cholesterol (s1).
    "diabetes": RealTable(
        lambda: datasets.load_diabetes(as_frame=True, scaled=False).data.drop(columns="sex"),
        "positive; s2 + s3 <= s1",
        ("s1", "s2"),
    ),
}


def sample_copula(rows: pd.DataFrame, count: int, random: np.random.Generator) -> pd.DataFrame:
    """A Gaussian copula with empirical marginals, which stay within each column's range."""
    correlation = np.corrcoef(stats.norm.ppf(rows.rank() / (len(rows) + 1)), rowvar=False)
    levels = stats.norm.cdf(random.multivariate_normal(np.zeros(len(correlation)), correlation, count))
    return pd.DataFrame({name: np.quantile(rows[name], x) for name, x in zip(rows, levels.T, strict=True)})


def plot_samples(
    samples: dict[str, pd.DataFrame], is_outside: dict[str, np.ndarray], columns: tuple[str, str]
) -> bytes:
    figure, grid = charts.create_figure(2.1 * len(samples), 2.4, 1, len(samples))
    for axes, (name, rows) in zip(grid, samples.items(), strict=True):
        colors = np.where(is_outside[name][:400], charts.LINE_COLOR, charts.PASSED_COLOR)
        axes.scatter(*rows[list(columns)][:400].to_numpy().T, s=5, c=colors, linewidths=0)
        axes.set(title=name, xlabel=columns[0], ylabel=columns[1] if axes is grid[0] else "")
        if axes is not grid[0]:
            axes.sharex(grid[0])
            axes.sharey(grid[0])
    return charts.encode_png(figure)


def measure_table(name: str, output_directory: Path | None) -> list[list[str]]:
    table, random, generator = TABLES[name], np.random.default_rng(0), torch.Generator().manual_seed(0)
    frame = table.load_frame().sample(frac=1, random_state=0)
    training, held_out = frame[: len(frame) * 7 // 10], frame[len(frame) * 7 // 10 :]
    mirror, count = train_table_pipeline(training, table.constraint), SAMPLES_PER_ROW * len(held_out)
    samples = {
        "Training rows": training.sample(count, replace=True, random_state=0),
        "Mirror": mirror.sample_table(count, generator=generator),
        "Unconstrained": train_table_pipeline(training, "unbounded").sample_table(count, generator=generator),
        "Gaussian copula": sample_copula(training, count, random),
    }

    def standardize(rows: pd.DataFrame) -> torch.Tensor:
        return torch.tensor(((rows - training.mean()) / training.std())[training.columns].to_numpy())

    results, is_outside = [], {}
    for method, rows in samples.items():
        is_outside[method] = ~mirror.constraint.contains(
            torch.tensor(rows[list(mirror.space.columns)].to_numpy())
        ).numpy()
        reference = standardize(held_out).repeat(SAMPLES_PER_ROW, 1)
        distance = compute_sliced_wasserstein(standardize(rows), reference, torch.Generator().manual_seed(0), 500)
        neighbor_ratio = compute_neighbor_ratio(standardize(rows), standardize(training))
        results.append([name, method, f"{distance:.3f}", f"{is_outside[method].mean():.1%}", f"{neighbor_ratio:.2f}"])
    results.append(
        [name, "Held-out rows", "", "", f"{compute_neighbor_ratio(*map(standardize, (held_out, training))):.2f}"]
    )

    # One cell in five is removed. The mean of several imputations is compared with the column's mean.
    is_missing = random.random(held_out.shape) < 0.2
    imputations = mirror.fill_missing(pd.concat([held_out.mask(is_missing)] * 5), generator=generator)
    errors = standardize(imputations).view(5, *held_out.shape).mean(dim=0) - standardize(held_out)
    rms_errors = (float(x[is_missing].square().mean().sqrt()) for x in (errors, standardize(held_out)))
    print("{}: imputation error {:.2f}; with column means {:.2f}".format(name, *rms_errors), flush=True)
    if output_directory:
        plotted = {"Held-out rows": held_out} | {key: samples[key] for key in list(samples)[1:]}
        is_outside["Held-out rows"] = np.zeros(len(held_out), bool)
        (output_directory / f"{name}.png").write_bytes(plot_samples(plotted, is_outside, table.plotted_columns))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"default: {', '.join(TABLES)}")
    parser.add_argument("--output", type=Path, help="an existing directory for the plots")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    rows = [row for name in arguments.tables or TABLES for row in measure_table(name, arguments.output)]
    print(format_table(["table", "method", "distance", "outside", "neighbour ratio"], rows))


if __name__ == "__main__":
    main()
