"""Parsing a training table, its constraint and its condition columns."""

import numpy as np
import pandas as pd
import pytest
import torch

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.tables.numeric import Table, read_table
from diffusers_provenance.mirror import Cube, Polytope
from diffusers_provenance.training.mirror import MirrorConfig
from diffusers_provenance.training.mirror.constraints import parse_constraint
from diffusers_provenance.training.mirror.data import prepare_table

CLEAN_CSV = "sand,silt,clay\n0.5,0.25,0.25\n0,0.5,0.5\n0.125,0.125,0.75\n"


def prepare(table, constraint, constraint_object=None, **options):
    config = MirrorConfig(train_data="table", output_dir="model", constraint=constraint, **options)
    return prepare_table(config, table, constraint_object)


def create_table(**columns):
    return Table.from_frame(pd.DataFrame(columns), "table")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n\r\n"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace("clay\n", "clay\ng/g,g/g,g/g\n"),
        "".join(f"plot,{line}\n" for line in CLEAN_CSV.splitlines()) + "Total,0.625,0.875,1.5\n",
        "Soil survey of 2024,,\n,,\n" + CLEAN_CSV.replace(",", " , "),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN_CSV.splitlines())),
    ],
)
def test_spreadsheet_exports_are_parsed(text, tmp_path):
    (tmp_path / "t.CSV").write_bytes(text.encode())
    columns = parse_constraint("simplex", table := read_table(tmp_path / "t.CSV")).columns
    assert columns == ["sand", "silt", "clay"]
    assert table.parse_numbers(columns).tolist() == [[0.5, 0.25, 0.25], [0, 0.5, 0.5], [0.125, 0.125, 0.75]]


def test_a_file_of_inequalities_constrains_a_parquet_table(tmp_path):
    pd.DataFrame({"a": [0.5, 0.1], "b": [0.2, 0.9]}, index=[7, 3]).to_parquet(tmp_path / "t.parquet")
    (tmp_path / "limits.csv").write_text("b,a,low,high\n1,1,0,1\n1,,-3,\n,1,-inf,4\n")
    constraint = parse_constraint(f"polytope:{tmp_path / 'limits.csv'}", read_table(tmp_path / "t.parquet")).constraint
    assert constraint.contains(torch.tensor([[3, -2.5], [0.6, 0.6], [3.9, -3.1]])).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("cube:0,inf", [1e9, 0], [1, -1e-9]),
        ("positive@a; unbounded", [1, -1e9], [-1, 0]),
        ("-2*a >= -3; Length (cm) < 7", [1.5, -9], [1.6, 0]),
        ("positive; 0.1 <= a - 2 `length (cm)` ≤ 1e1", [3, 1], [3, 1.5]),
        ("positive; (a + length (cm)) / 2 = 1", [0.5, 1.5], [0.5, 1.4]),
        ("a = 2 length (cm)", [-4, -2], [4, 1]),
        ("simplex:2; a <= 1.5", [1, 1], [1.6, 0.4]),
    ],
)
def test_factors_are_intersected(text, inside, outside):
    constraint, columns, _ = parse_constraint(text, create_table(**{"a": [1.0, 0.5], "length (cm)": [1.0, 1.5]}))
    assert columns == ["a", "length (cm)"]
    assert constraint.contains(torch.tensor([inside, outside], dtype=torch.float64)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("text", "constraint", "message"),
    [
        (CLEAN_CSV + "0.5,0.5,0.5\n\n-0.1,0.6,0.5\n", "simplex", "rows 5, 7: .* outside"),
        (CLEAN_CSV + "0.7,,0.5\n", "simplex", "row 5: .* outside"),
        (CLEAN_CSV, "cube:0,0.6", "row 4: 'clay' lie outside the range from 0.0 to 0.6"),
        (CLEAN_CSV, "simplex; clay <= 2 silt", "row 4: .* violates 'clay <= 2 silt'"),
        (CLEAN_CSV + "0.5,x,0.5\n", "simplex", "row 5: 'silt' is 'x', not a number"),
        ('a\n"1,250"\n"2,500"\n', "cube:0,9000", "decimal comma or thousands"),
        ('a,note\n0.5,x\n0.5,"y\n0.25,z\n', "cube", "line 3"),
        (CLEAN_CSV, "egg", "a constraint is simplex"),
        (CLEAN_CSV, "cube:1", "a constraint is simplex"),
        (CLEAN_CSV, "cube@loam", "no column 'loam'"),
        (CLEAN_CSV, "loam <= 1", "no column 'loam'"),
        (CLEAN_CSV, "sand * silt <= 1", "is not a linear relation"),
        (CLEAN_CSV, "sand / 0 <= 1", "is not a linear relation"),
        (CLEAN_CSV, "cube@sand; ball@sand", "each column takes one"),
        (CLEAN_CSV, "simplex; sand >= 0.6; silt >= 0.6", "empty: .*'sand >= 0.6', 'silt >= 0.6', 'simplex'"),
        (CLEAN_CSV, "sand <= silt; silt <= sand", "degenerate: 'sand <= silt', 'silt <= sand'"),
        (CLEAN_CSV, "positive; sand <= -1", "empty: no value of 'sand' satisfies 'positive', 'sand <= -1'"),
        (CLEAN_CSV, "simplex", "has 3 rows"),
        ("", "cube", "contains no numbers"),
    ],
)
def test_an_invalid_table_or_constraint_is_rejected(text, constraint, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ProvenanceError, match=message):
        prepare(read_table(tmp_path / "t.csv"), constraint)


def test_only_a_column_with_zeros_generates_zeros():
    table = create_table(count=[0.0, 1, 2] * 4, concentration=np.logspace(-9, 0, 12))
    assert prepare(table, "positive").encoder.space.boundary == (1e-3, 0)


def test_a_conditions_type_follows_its_cells():
    columns = {"genotype": ["AA", "Aa", "aa"] * 4, "dose, mg": [1, 2, None] * 4, "is_wet": [True, False] * 6}
    table = create_table(x=np.linspace(0, 1, 12), batch=pd.Categorical([7, 8] * 6), **columns)
    space = prepare(table, "cube", condition_columns=["batch", *columns]).encoder.space
    assert [column.classes for column in space.categorical_conditions] == [(7, 8), ("AA", "Aa", "aa"), (True, False)]
    assert [(column.name, column.levels) for column in space.numeric_conditions] == [("dose, mg", (1, 2))]


@pytest.mark.parametrize(
    ("cells", "constraint", "message"),
    [
        ([f"sample {index}" for index in range(30)], "cube", "identifies rows"),
        ([*map(str, range(29)), "1..5"], "cube", "row 29: 'c' is '1..5', not a number"),
        ([None] * 30, "cube", "has no values"),
        (range(30), "cube; x <= c", "both constrained and a condition"),
    ],
)
def test_an_invalid_condition_column_is_rejected(cells, constraint, message):
    with pytest.raises(ProvenanceError, match=message):
        prepare(create_table(x=np.linspace(0, 1, 30), c=cells), constraint, condition_columns="c")


def test_a_constraint_object_must_fit_and_can_fill_in_cells():
    table = create_table(a=[0.1, np.nan, 0.3] * 4, b=[0.5, 0.2, 0.1] * 4)
    assert prepare(table, "object", Polytope([[1], [1]], 0, 1)).constraint.settings()["mirror_map"] == "entropic"
    with pytest.raises(ProvenanceError, match="does not fit the columns 'a', 'b'"):
        prepare(table, "object", Cube([0, 0, 0], 1))
