"""The mirror maps, against autograd and at the limits of floating point."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffusers_provenance import ProvenanceError
from diffusers_provenance.codecs import PolytopeCodec
from diffusers_provenance.mirror import Ball, Cube, Polytope, Product, Simplex, from_settings

SKEWED = torch.tensor([[1.0, 0.5, 0], [0, 2, 0.3], [1, 1, 1], [0, -3, 0.1]])
# Five fractions that sum to 1, with a range for each and three limits on several.
RECIPE_WEIGHTS = [*torch.eye(5).tolist(), [0, 1, -2, 0, 0], [0, 1, 1, 1, 0], [1, 0, 0, 0, -3], [1] * 5]
RECIPE_BOUNDS = [0.3, 0, 0, 0, 0, None, 0.2, 0, 1], [0.6, 0.4, None, 0.05, None, 0, 0.55, None, 1]
RECIPE = Polytope(torch.tensor(RECIPE_WEIGHTS).T, *RECIPE_BOUNDS)
CONSTRAINTS = {
    "ball": Ball(),
    "wide ball": Ball(radius=37.5, gamma=2),
    "simplex": Simplex(),
    "percentages": Simplex(100, complete=True),
    "cube": Cube(),
    "box": Cube([-3, 0, 1000, 0.1], [-1, 14, 1001, 0.3]),
    "polytope": Polytope(SKEWED, [-1, 0.5, 3], [1, 0.75, 9], scale=0.5),
    "full polytope": Polytope(torch.eye(4) + 0.3),
    "half-lines": Cube([0, None, None, -2], [None, 1000, None, 5], units=[1e-3, 50, 7, 1]),
    "many faces": Polytope(torch.randn(4, 12, generator=torch.manual_seed(0)), -1, torch.linspace(0.1, 3, 12)),
    "cone and line": Polytope([[1, 1, 0], [-1, 0, 1], [0, 2, 1], [0, 0, 0]], [0, 0, 1], None),
    "recipe": RECIPE,
    "product": Product([Simplex(complete=True), Ball(2), Cube()], [2, 2, 1]),
}
for_each_constraint = pytest.mark.parametrize("constraint", CONSTRAINTS.values(), ids=CONSTRAINTS)


def generate_duals(limit, width=64):
    row = st.lists(st.floats(-limit, limit, width=width), min_size=4, max_size=4)
    return st.lists(row, min_size=1, max_size=3).map(lambda rows: torch.tensor(rows, dtype=torch.float64))


@for_each_constraint
@given(y=generate_duals(0.75))
def test_the_maps_invert_each_other(constraint, y):
    torch.testing.assert_close(constraint.to_dual(constraint.to_primal(y)), y, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in CONSTRAINTS if name != "product"])
@given(y=generate_duals(0.75))
def test_the_log_determinant_matches_autograd(name, y):
    jacobian = torch.autograd.functional.jacobian(lambda row: CONSTRAINTS[name].to_primal(row[None])[0, :4], y[0])
    torch.testing.assert_close(
        CONSTRAINTS[name].log_det(y)[0], torch.linalg.slogdet(jacobian).logabsdet, atol=1e-6, rtol=1e-6
    )


def test_a_products_log_determinant_is_the_sum():
    y = torch.randn(5, 4, generator=torch.manual_seed(0))
    parts = Simplex().log_det(y[:, :1]) + Ball(2).log_det(y[:, 1:3]) + Cube().log_det(y[:, 3:])
    torch.testing.assert_close(CONSTRAINTS["product"].log_det(y), parts)


@for_each_constraint
@given(
    y=generate_duals(1),
    power=st.integers(0, 308),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
)
def test_any_finite_dual_maps_into_the_set(constraint, y, power, dtype):
    y = (y * min(10.0 ** (power % 40 if power < 280 else power), torch.finfo(dtype).max)).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        x = constraint.to_primal(y)
        assert constraint.contains(x).all()
        assert constraint.log_det(y).isfinite().all()
        assert constraint.to_dual(x).isfinite().all()


def test_membership_survives_float32_arithmetic():
    y = torch.randn(20_000, 20, generator=torch.manual_seed(0)) * torch.logspace(0, 12, 20_000)[:, None]
    assert (Ball().to_primal(y).norm(dim=1) < 1).all()
    assert ((x := Simplex().to_primal(y)).sum(dim=1) < 1).all()
    assert (x > 0).all()
    assert ((Cube().to_primal(y) - 0.5).abs() <= 0.5).all()
    assert ((Polytope(SKEWED).to_primal(y[:, :4]) @ SKEWED).abs() < 1).all()


@for_each_constraint
@given(y=generate_duals(1e6))
def test_interior_keeps_its_margin_and_settings_restore(constraint, y):
    x = constraint.interior(constraint.to_primal(y), 0.01)
    assert constraint.contains(x, -0.009).all()
    assert torch.equal(from_settings(constraint.settings()).to_dual(x), constraint.to_dual(x))


def test_the_boundary_is_inside_and_outside_points_are_reported():
    boundary = torch.tensor([[1.0, 0], [0, 1], [0, 0]])
    for constraint in (Ball(), Simplex(), Cube()):
        assert constraint.contains(boundary).all()
        assert constraint.to_dual(boundary).isfinite().all()
        assert not constraint.contains(torch.full((1, 2), torch.nan)).any()
        with pytest.raises(ProvenanceError, match="points '0', '1' lie outside"):
            constraint.to_dual(1.01 * boundary)


@pytest.mark.parametrize(
    "create_constraint",
    [
        lambda: Ball(0),
        lambda: Cube(1, 1),
        lambda: Cube(float("inf"), None),
        lambda: Cube(0, None, units=0),
        lambda: Polytope(SKEWED.T, mirror_map="slabs"),
        lambda: Polytope(SKEWED.T, center=[9, 9, 9]),
        lambda: Product([Ball()], [1, 2]),
        lambda: from_settings({"kind": "unknown"}),
    ],
)
def test_invalid_sets_are_refused(create_constraint):
    with pytest.raises(ProvenanceError):
        create_constraint()


@pytest.mark.parametrize(
    ("low", "high", "message"),
    [
        ([0.6, 0.6, 0, -9], [9, 9, 1, 9], "empty: 'a', 'b', 'sum' contradict"),
        ([0.5, 0.5, 0, -9], [9, 9, 1, 9], "degenerate: 'a', 'b', 'sum' leave it no interior"),
        ([0, 0, 1, 0], [9, 9, 1, 0], "degenerate: 'sum', 'difference' leave a single point"),
        ([1, 1, 1, -9], [1, 1, 1, 9], "empty: 'a', 'b', 'sum' contradict"),
        ([2, 0, 0, 0], [1, 9, 9, 9], "empty: low exceeds high in 'a'"),
    ],
)
def test_an_empty_or_degenerate_polytope_names_its_cause(low, high, message):
    with pytest.raises(ProvenanceError, match=message):
        Polytope([[1, 0, 1, 1], [0, 1, 1, -1]], low, high, names=["a", "b", "sum", "difference"])


def test_redundant_rows_do_not_make_a_polytope_degenerate():
    segment = Polytope([[1, 0, 1, 2, 1], [0, 1, 1, 2, 1]], [0, 0, 1, 2, None], [None, None, 1, 2, 1])
    assert segment.dual_size(2) == 1
    torch.testing.assert_close(segment.to_primal(torch.zeros(1, 1)), torch.tensor([[0.5, 0.5]]))


@pytest.mark.parametrize("shape", [(3, 16, 24), (1, 32, 32), (3, 150, 140)])
def test_an_operator_polytope_with_orthonormal_directions_preserves_distances(shape):
    generator = torch.manual_seed(0)
    polytope = PolytopeCodec(seed="0" * 64).create_constraint(shape, torch.randn(1, 384, generator=generator).sign())
    y = 0.02 * torch.randn(2, *shape, generator=generator, dtype=torch.float64)
    x = polytope.to_primal(y)
    assert polytope.contains(x).all()
    coefficient_change = polytope.coefficients(x) - polytope.coefficients(y)
    torch.testing.assert_close(coefficient_change.norm(dim=1), (x - y).flatten(1).norm(dim=1))
