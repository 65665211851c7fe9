"""The DataFrame methods of a mirror model with a polytope, conditions, and missing cells in its training data."""

import math
from html import unescape
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DDPMScheduler

from diffusers_provenance import MirrorDiffusionPipeline, ProvenanceError, train_table_pipeline
from diffusers_provenance.core import ModelCardMetadata
from diffusers_provenance.models.schedules import VariancePreservingSchedule
from diffusers_provenance.pipelines.mirror.bound import estimate_bounds
from diffusers_provenance.publishing.cards import build_model_card

from ..helpers.cli import run_cli
from ..helpers.stored_formats import FORMAT_1, FORMAT_2

INGREDIENTS = ["flour", "sugar", "butter"]
CONSTRAINT = ["positive@flour,sugar,butter,mass", "flour + sugar + butter = 1", "flour >= 0.3", "sugar <= 2*butter"]


def create_recipes(row_count, seed):
    """Returns rows whose mass is about the temperature, or twice that in oven 2. That oven is only in the north."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.dirichlet([8, 3, 4], 2 * row_count), columns=INGREDIENTS)
    frame = frame.query("flour >= 0.3 and sugar <= 2 * butter")[:row_count].reset_index(drop=True)
    frame["site"] = random.choice(["north", "south"], row_count)
    frame["oven"] = pd.Categorical(np.where(frame["site"] == "north", random.integers(1, 3, row_count), 1))
    frame["temperature"] = random.integers(100, 200, row_count)
    frame["mass"] = frame["temperature"] * frame["oven"].astype(int) + random.normal(0, 5, row_count)
    return frame


def remove_cells(frame, fraction):
    return frame.mask(np.random.default_rng(1).random(frame.shape) < fraction)


def assert_inside(frame):
    np.testing.assert_allclose(frame[INGREDIENTS].sum(axis=1, skipna=False), 1, atol=1e-12)
    assert frame.eval("flour >= 0.3 and 0 <= sugar <= 2 * butter and mass >= 0").all()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    options = {"max_train_steps": 400, "train_batch_size": 256, "width": 48, "learning_rate": 0.01}
    frame, directory = remove_cells(create_recipes(600, 0), 0.05), tmp_path_factory.mktemp("recipes")
    pipe = train_table_pipeline(frame, CONSTRAINT, condition_columns=["site", "oven", "temperature"], **options)
    pipe.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def pipe(model_directory):
    return MirrorDiffusionPipeline.from_pretrained(model_directory)


def test_samples_follow_their_conditions(pipe):
    conditions = pd.DataFrame({"Oven": [1, 1, 2] * 50, "temperature": [120, 180, 150] * 50}, index=[*"abc"] * 50)
    rows = pipe.sample_table(conditions=conditions, generator=torch.manual_seed(0))
    assert list(rows) == [*INGREDIENTS, "site", "oven", "temperature", "mass"]
    assert rows.groupby(level=0)["mass"].median().tolist() == pytest.approx([120, 180, 300], rel=0.1)
    assert (rows.loc["c", "site"] == "north").mean() > 0.85
    assert_inside(rows)


def test_absent_conditions_are_generated_like_the_datas(pipe):
    rows = pipe.sample_table(400, generator=torch.manual_seed(0))
    assert (rows["oven"] == 2).mean() == pytest.approx(0.25, abs=0.08)
    assert rows["temperature"].isin(range(100, 200)).all()
    assert rows["temperature"].std() == pytest.approx(29, abs=6)


def test_filling_changes_only_the_missing_cells(pipe):
    table = remove_cells(create_recipes(60, 2), 0.3).assign(note="kept").iloc[::-1, ::-1]
    filled = pipe.fill_missing(table, generator=torch.manual_seed(0))
    assert table.isna().any(axis=None) and not filled.isna().any(axis=None)
    pd.testing.assert_frame_equal(filled.mask(table.isna()), table, check_exact=True)
    assert_inside(filled)


def test_a_rows_likelihood_is_repeatable_and_independent_of_the_others(pipe):
    rows = remove_cells(create_recipes(8, 3).round(2), 0.15)
    result = pipe.log_likelihood(rows, num_timesteps=32)
    assert list(result) == ["log_likelihood", "standard_error"] and np.isfinite(result).all(axis=None)
    pd.testing.assert_frame_equal(pipe.log_likelihood(rows[5:1:-1], num_timesteps=32), result[5:1:-1], atol=1e-3)


def test_the_standard_error_describes_the_variation_between_seeds(pipe):
    rows = create_recipes(60, 4)
    first, second = (pipe.log_likelihood(rows, num_timesteps=128, generator=torch.manual_seed(seed)) for seed in (0, 1))
    scores = (first - second)["log_likelihood"] / np.hypot(first, second)["standard_error"]
    assert 0.7 < scores.std() < 1.4


def test_the_bound_is_exact_for_a_gaussian():
    schedule = VariancePreservingSchedule(DDPMScheduler(prediction_type="v_prediction"))
    x, mask = torch.randn(20, 3, generator=torch.manual_seed(0)), torch.tensor([True, False, True]).expand(20, 3)
    bounds = estimate_bounds(schedule, lambda noisy, *_: 0 * noisy, x, mask, [torch.Generator()] * 20, 4)
    expected = -((x.double().square() + math.log(2 * math.pi)) * mask).sum(dim=1) / 2
    torch.testing.assert_close(bounds, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "pass num_rows"),
        ({"num_rows": 0}, "num_rows must be a positive integer"),
        ({"num_rows": 2, "conditions": {"oven": [1]}}, "num_rows is 2"),
        ({"conditions": {"temprature": [150]}}, "unknown columns 'temprature'"),
        ({"conditions": {"site": ["north", "east"]}}, "row 1: 'site' has the unknown class 'east'"),
        ({"conditions": {"temperature": ["hot"]}}, "'hot', not a number"),
        ({"conditions": {"sugar": [0.1, 0.6]}}, "row 1: .* outside the polytope"),
    ],
)
def test_invalid_conditions_are_refused(pipe, arguments, message):
    with pytest.raises(ProvenanceError, match=message):
        pipe.sample_table(**arguments)


def test_an_empty_table_gives_empty_results(pipe):
    rows = create_recipes(5, 0)[:0]
    assert (len(pipe.sample_table(conditions=rows)), len(pipe.fill_missing(rows)), len(pipe.log_likelihood(rows))) == (
        0,
        0,
        0,
    )


def test_a_model_without_observed_cells_samples_frames_and_refuses_to_fill():
    pipe = MirrorDiffusionPipeline.from_pretrained(FORMAT_1 / "mirror-model")
    rows = pipe.sample_table(conditions={"site": ["north", None]})
    assert np.isfinite(pipe.log_likelihood(rows, num_timesteps=4)).all(axis=None)
    with pytest.raises(ProvenanceError, match="not trained to fill in"):
        pipe.fill_missing(rows.assign(sand=np.nan))


def test_a_stored_model_with_conditions_generates_the_same_row():
    pipe = MirrorDiffusionPipeline.from_pretrained(FORMAT_2 / "mirror-model")
    conditions = {"oven": [2], "temperature": [150], "flour": [0.5]}
    row = pipe.sample_table(conditions=conditions, generator=torch.manual_seed(0)).iloc[0]
    assert row["site"] == "north"
    assert (row["sugar"], row["butter"], row["mass"]) == pytest.approx((0.2479, 0.2521, 149.667), rel=1e-3)


def test_the_card_states_the_constraint_and_the_conditions(model_directory):
    remote = SimpleNamespace(repo_id="acme/recipes", read_file=lambda name: b"")
    card = unescape(
        build_model_card(remote, model_directory, None, ModelCardMetadata(), None, False)["README.md"].decode()
    )
    assert "- sugar - 2 butter <= 0\n" in card
    assert "| temperature | 100 to 199 |" in card
    assert "pipe.sample_table(100)" in card


def test_generate_completes_a_file(model_directory, tmp_path):
    (tmp_path / "rows.csv").write_text("id,oven,flour,sugar\n007,2,0.41,NA\n-8,,,0.3\n")
    command = ["generate", model_directory, "--conditions", tmp_path / "rows.csv", "--output", tmp_path]
    assert (run_cli(*command, "--num-samples=3"), run_cli(*command)) == (2, 0)
    rows = pd.read_csv(tmp_path / "samples.csv", dtype={"id": str})
    assert (list(rows["id"]), rows["oven"][0], rows["flour"][0], rows["sugar"][1]) == (["007", "-8"], 2, 0.41, 0.3)
    assert_inside(rows)
