"""Checks tabular mirror models on synthetic tables whose constraints and distribution are known.

python benchmarks/table_constraints.py [violations] [dirichlet]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats

from diffusers_provenance import train_table_pipeline
from diffusers_provenance.reporting.table_samples import TABLE_FILE, save_table_samples

# Each set's factors of `--constraint`, and an independent test of its rows for `DataFrame.eval`.
SETS = {
    "positive": ("positive@mass", "mass >= 0"),
    "half-bounded": ("cube:-inf,100@depth", "depth <= 100"),
    "unbounded": ("unbounded@offset", "abs(offset) < 1e300"),
    "polytope": (
        "cube:0,1@u,v; u + v <= 1.5; u - v <= 0.5; v <= 0.3 + 2*u",
        "0 <= u <= 1 and 0 <= v <= 1 and u + v <= 1.5 and u - v <= 0.5 and v <= 0.3 + 2 * u",
    ),
    "recipe": (
        "positive@a,b,c,d; a + b + c + d = 1; 0.3 <= a <= 0.6; b <= 2*c; c + d <= 0.5",
        "0.3 <= a <= 0.6 and 0 <= b <= 2 * c and d >= 0 and c + d <= 0.5 and abs(a + b + c + d - 1) <= 1e-12",
    ),
}


def count_violations(rows: pd.DataFrame) -> dict[str, int]:
    return {name: int((~rows.eval(expression)).sum()) for name, (_, expression) in SETS.items()}


def measure_violations() -> None:
    """Train briefly on rows that reach every face. Membership depends on neither the training nor the step count."""
    random, generator, count = np.random.default_rng(0), torch.Generator().manual_seed(0), 20_000
    parts = random.dirichlet([2, 1, 1, 0.5], count) * (random.random((count, 4)) < [1, 1, 1, 0.8])
    frame = pd.DataFrame(parts / parts.sum(axis=1, keepdims=True), columns=[*"abcd"])
    frame["mass"], frame["depth"] = random.gamma(0.3, 1, count), 100 - random.exponential(5, count)
    frame["offset"], frame["u"], frame["v"] = random.standard_t(3, count), *random.random((2, count))
    frame = frame.query(" and ".join(expression for _, expression in SETS.values()))
    pipeline = train_table_pipeline(frame, [text for text, _ in SETS.values()], max_train_steps=200, width=32)
    rows = pipeline.sample_table(1_000_000, num_inference_steps=3, generator=generator)
    print(f"A million rows: {count_violations(rows)}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        save_table_samples(rows, ["a"], Path(directory))
        print(f"Read from CSV: {count_violations(pd.read_csv(Path(directory) / TABLE_FILE))}", flush=True)
    observed = rows[:100_000].mask(random.random((100_000, rows.shape[1])) < 0.5)
    filled = pipeline.fill_missing(observed, num_inference_steps=3, generator=generator)
    change_count = int(((filled != observed) & observed.notna()).sum(axis=None))
    print(f"100,000 filled rows: {count_violations(filled)}; {change_count} observed cells changed", flush=True)


def compute_concentrations(conditions: pd.DataFrame) -> np.ndarray:
    dose, is_north, batch = conditions["dose"], conditions["site"] == "north", conditions["batch"].map("xyz".index)
    return np.stack([1 + 6 * dose, 2 + 4 * is_north, 2 + 2 * batch * (1 - dose), 3 + 0 * dose], axis=1)


def measure_dirichlet(row_count: int) -> None:
    """Train with the defaults on a conditional Dirichlet, of whose cells a tenth is missing."""
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    count, parts = row_count + 200, [*"abcd"]
    frame = pd.DataFrame({"site": random.choice(["north", "south"], count), "batch": random.choice([*"xyz"], count)})
    frame["dose"] = random.random(count)
    frame[parts] = [random.dirichlet(row) for row in compute_concentrations(frame)]
    training, held_out = frame[200:].mask(random.random(frame[200:].shape) < 0.1), frame[:200]
    pipeline = train_table_pipeline(training, "simplex", condition_columns=["site", "batch", "dose"])

    levels = {"site": ["north", "south"], "batch": [*"xyz"], "dose": [0.1, 0.5, 0.9]}
    grid = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    concentrations = compute_concentrations(grid)
    for name, cells, expected in (
        ("the conditions", {}, concentrations / concentrations.sum(axis=1, keepdims=True)),
        ("d = 0.3 too", {"d": 0.3}, 0.7 * concentrations[:, :3] / concentrations[:, :3].sum(axis=1, keepdims=True)),
    ):
        rows = pipeline.sample_table(conditions=pd.concat([grid.assign(**cells)] * 1000), generator=generator)
        errors = np.abs(rows[parts[: expected.shape[1]]].groupby(level=0).mean().to_numpy() - expected)
        print(
            f"Error of the means given {name}: {errors.mean():.4f} on average, {errors.max():.4f} at most", flush=True
        )
    result = pipeline.log_likelihood(held_out)
    pairs = zip(held_out[parts].to_numpy(), compute_concentrations(held_out), strict=True)
    exact = np.array([stats.dirichlet.logpdf(*pair) for pair in pairs])
    gaps = exact - result["log_likelihood"]
    print(f"Log-density {exact.mean():.3f}, gap {gaps.mean():.3f} +- {gaps.sem():.3f}, ", end="")
    print(f"correlation {result['log_likelihood'].corr(pd.Series(exact)):.3f}, ", end="")
    print(f"median standard error {result['standard_error'].median():.3f}", flush=True)


def main() -> None:
    experiments = {"violations": measure_violations, "dirichlet": lambda: measure_dirichlet(arguments.rows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=experiments, help="default: both")
    parser.add_argument("--rows", type=int, default=20_000, help="the size of the Dirichlet's training table")
    arguments = parser.parse_args()
    for name in arguments.names or experiments:
        experiments[name]()


if __name__ == "__main__":
    main()
