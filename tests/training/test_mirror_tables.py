"""Mirror Diffusion on tables."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, EulerDiscreteScheduler, PNDMScheduler
from scipy import stats

from diffusers_provenance import MirrorDiffusionPipeline, train_table_pipeline
from diffusers_provenance.evaluation.vectors import compute_neighbor_ratio
from diffusers_provenance.training.mirror import main

from ..helpers.cli import run_cli
from ..helpers.stored_formats import FORMAT_1
from ..helpers.training import USAGE_ERROR, assert_fails, format_flags, load_weights


def build_flags(data, output_directory, constraint, **options):
    return format_flags(
        train_data=data, output_dir=output_directory, constraint=constraint, num_samples=2000, **options
    )


@pytest.fixture(scope="module")
def soils(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("soils"), np.random.default_rng(0)
    proportions, north = random.dirichlet([2, 4, 8], 3000), random.random(3000) < 0.5
    proportions[random.random(3000) < 0.3, 0] = 0
    frame = pd.DataFrame(
        (100 * proportions / proportions.sum(axis=1, keepdims=True)).round(2), columns=["Sand", "silt", "=clay"]
    )
    frame["pH"], frame["site"] = np.where(north, 5, 8) + random.normal(0, 0.3, 3000), np.where(north, "north", "south")
    frame.to_csv(directory / "soils.csv")
    options = {"label_column": "site", "max_train_steps": 700, "train_batch_size": 256}
    assert main(build_flags(directory / "soils.csv", directory / "model", "simplex; cube:0,14@ph", **options)) == 0
    return directory


def test_samples_keep_the_column_names_and_the_exact_zeros(soils):
    samples = pd.read_csv(soils / "model/report/samples.csv")
    assert list(samples) == ["Sand", "silt", "'=clay", "pH", "site"]
    np.testing.assert_allclose(samples.iloc[:, :3].sum(axis=1), 100)
    assert (samples["Sand"] == 0).mean() == pytest.approx(0.3, abs=0.07)
    assert samples.groupby("site")["pH"].mean().to_dict() == pytest.approx({"north": 5, "south": 8}, abs=0.15)
    assert (samples["site"] == "north").mean() == pytest.approx(0.5, abs=0.05)
    assert json.loads((soils / "model/report/report.json").read_text())["violations"] == 0


def test_the_likelihood_accepts_rounded_training_rows_and_zeros(soils):
    pipe, rows = MirrorDiffusionPipeline.from_pretrained(soils / "model"), pd.read_csv(soils / "soils.csv")[:50]
    assert (abs(rows.iloc[:, 1:4].sum(axis=1) - 100) > 0.005).any()
    result = pipe.log_likelihood(rows, num_timesteps=8)
    assert np.isfinite(result).all(axis=None)
    from_array = pipe.log_likelihood(rows.iloc[:, 1:5].to_numpy(), list(rows["site"]), num_timesteps=8)
    np.testing.assert_allclose(from_array, result["log_likelihood"])


def test_generate_writes_a_table(soils, tmp_path):
    command = ["generate", soils / "model", "--concept", "North", "--num-samples", 50, "--output", tmp_path]
    assert (run_cli(*command), run_cli(*command)) == (0, 2)
    with (tmp_path / "samples.csv").open(encoding="utf-8-sig") as file:
        assert [row["site"] for row in csv.DictReader(file)] == ["north"] * 50


@pytest.mark.parametrize(
    "scheduler_class", [DDPMScheduler, DPMSolverMultistepScheduler, EulerDiscreteScheduler, PNDMScheduler]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_scheduler_and_precision_stays_inside(soils, scheduler_class, dtype):
    pipe = MirrorDiffusionPipeline.from_pretrained(soils / "model", dtype=dtype)
    pipe.scheduler = scheduler_class.from_config(pipe.scheduler.config)
    samples = pipe("south", batch_size=200, generator=torch.manual_seed(0), output_type="pt").samples
    assert pipe.constraint.contains(samples).all()
    assert float(samples[:, 3].median()) == pytest.approx(8, abs=0.3)


@pytest.fixture(scope="module")
def dirichlet():
    """Returns a model of Dirichlet(2, 4, 8), and held-out rows."""
    frame = pd.DataFrame(np.random.default_rng(0).dirichlet([2, 4, 8], 5150), columns=["a", "b", "c"])
    return train_table_pipeline(frame[150:], "simplex", max_train_steps=450, train_batch_size=256, width=64), frame[
        :150
    ]


def test_the_bound_is_near_a_dirichlets_density(dirichlet):
    pipe, rows = dirichlet
    errors = (
        stats.dirichlet([2, 4, 8]).logpdf(rows.to_numpy().T)
        - pipe.log_likelihood(rows, num_timesteps=300)["log_likelihood"]
    )
    assert -0.05 < errors.mean() < 0.15
    assert errors.std() < 0.4


@pytest.mark.parametrize(("column", "concentration"), [("a", 2), ("c", 8)])
def test_the_likelihood_marginalises_missing_cells(dirichlet, column, concentration):
    pipe, rows = dirichlet[0], dirichlet[1][:30]
    result = pipe.log_likelihood(rows[[column]].reindex(columns=rows.columns), num_timesteps=200)
    errors = stats.beta(concentration, 14 - concentration).logpdf(rows[column]) - result["log_likelihood"]
    assert errors.mean() == pytest.approx(0, abs=0.15)


def test_observed_cells_condition_a_dirichlet(dirichlet):
    rows = dirichlet[0].sample_table(500, conditions={"c": 0.4}, generator=torch.manual_seed(0))
    expected = stats.beta(2, 4, scale=0.6)
    assert (rows["a"].mean(), rows["a"].std()) == pytest.approx((expected.mean(), expected.std()), abs=0.02)


def test_a_run_resumes_exactly(soils, tmp_path):
    options = {"train_data": soils / "soils.csv", "constraint": "simplex@sand,silt,=clay", "num_samples": 5}
    options |= {"lr_scheduler": "constant", "checkpointing_steps": 17, "max_train_steps": 20}
    assert main(format_flags(output_dir=tmp_path / "first", **options)) == 0
    checkpoint = tmp_path / "first/checkpoint-17"
    assert main(format_flags(output_dir=tmp_path / "resumed", resume_from_checkpoint=checkpoint, **options)) == 0
    torch.testing.assert_close(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "first"), atol=0, rtol=0)


def test_a_checkpoint_without_observed_cells_is_resumed(tmp_path):
    shutil.copytree(FORMAT_1 / "mirror-run", tmp_path, dirs_exist_ok=True)
    options = {"constraint": "simplex@sand,silt,clay; cube:0,14@ph", "label_column": "site", "width": 4, "blocks": 1}
    options |= {"resume_from_checkpoint": tmp_path / "checkpoint-2", "max_train_steps": 3, "num_samples": 5}
    options |= {"train_data": tmp_path / "soils.csv", "output_dir": tmp_path / "model", "checkpointing_steps": 1}
    assert main(format_flags(**options)) == 0
    assert main(format_flags(**options | {"resume_from_checkpoint": "latest", "max_train_steps": 4})) == 0


def test_a_continuous_label_column_is_rejected(soils, tmp_path):
    arguments = build_flags(soils / "soils.csv", tmp_path / "model", "simplex", label_column="pH")
    assert_fails(main, arguments, USAGE_ERROR, "--label_column 'pH' is a continuous numeric column")


def test_a_small_table_trains_until_it_would_overfit(caplog):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 8)))
    with caplog.at_level("INFO", "diffusers_provenance"):
        samples = train_table_pipeline(frame, "unbounded").sample_table(200, generator=torch.manual_seed(0))
    assert "held-out rows fit worse" in caplog.text
    assert compute_neighbor_ratio(torch.tensor(samples.to_numpy()), torch.tensor(frame.to_numpy())) > 0.8
