"""The mirror maps of rows with missing cells."""

import pytest
import torch

from diffusers_provenance.mirror import Polytope, Simplex
from diffusers_provenance.mirror.slices import SliceMap

from .test_maps import CONSTRAINTS, RECIPE

NAN = torch.nan
SETS = {name: constraint for name, constraint in CONSTRAINTS.items() if not name.endswith("polytope")}
SETS["two equalities"] = Polytope(
    torch.tensor([*torch.eye(6).tolist(), [1, 1, 1, 1, 1, 1], [0, 3, 1, 0, 2, 0]]).T,
    [0] * 6 + [6, 5],
    [None] * 6 + [6, 5],
)
for_each_set = pytest.mark.parametrize("constraint", SETS.values(), ids=SETS)


def sample_rows(constraint, row_count):
    """Returns the map, dual points, their primal points, and a mask of missing cells."""
    generator = torch.manual_seed(0)
    y = torch.randn(row_count, 4, generator=generator, dtype=torch.float64)
    x = constraint.to_primal(y)
    return SliceMap(constraint, x.shape[1]), y, x, torch.rand(x.shape, generator=generator) < 0.6


@for_each_set
def test_the_reduced_dual_restores_the_missing_cells(constraint):
    slices, y, x, is_missing = sample_rows(constraint, 200)
    filled = slices.fill_cells(x.masked_fill(is_missing, NAN), slices.reduce_dual(y, is_missing)[0])
    torch.testing.assert_close(filled, x, atol=1e-6, rtol=1e-6)


@for_each_set
def test_any_dual_fills_inside_the_set_and_keeps_the_observed_cells(constraint):
    slices, y, x, is_missing = sample_rows(constraint, 300)
    filled = slices.fill_cells(x.masked_fill(is_missing, NAN), y.flip(0) * torch.logspace(-1, 12, 300)[:, None])
    assert constraint.contains(filled).all()
    assert torch.equal(filled[~is_missing], x[~is_missing])


@pytest.mark.parametrize("name", [name for name in SETS if name != "product"])
def test_the_slices_log_determinant_matches_finite_differences(name):
    slices, y, x, is_missing = sample_rows(SETS[name], 20)
    observed, (y, is_free) = x.masked_fill(is_missing, NAN), slices.reduce_dual(y, is_missing)
    steps = 1e-4 * torch.eye(4, dtype=torch.float64)
    jacobians = (
        torch.stack([slices.fill_cells(observed, y + d) - slices.fill_cells(observed, y - d) for d in steps], 2) / 2e-4
    )
    expected = [
        jacobian[:4][mask][:, mask].slogdet().logabsdet for jacobian, mask in zip(jacobians, is_free, strict=True)
    ]
    torch.testing.assert_close(slices.compute_log_det(x, is_missing), torch.stack(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("constraint", [RECIPE, Simplex(complete=True)], ids=["recipe", "simplex"])
def test_observed_cells_may_leave_a_single_point_or_none(constraint):
    slices = SliceMap(constraint, 5)
    rows = [[0.5, 0.25, 0.25, NAN, NAN], [0.5, 0.251, 0.25, NAN, NAN], [0.5, 0.33, 0.25, NAN, NAN]]
    x = torch.tensor(rows, dtype=torch.float64)
    assert slices.find_violations(x)[:, 0].tolist() == [False, False, True]  # the second row is rounded
    assert slices.fill_cells(x[:2], torch.ones(2, 4).double())[:, 3:].numpy() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("constraint", [RECIPE, Simplex(complete=True)], ids=["recipe", "simplex"])
def test_a_cell_within_the_margin_becomes_exactly_zero(constraint):
    x = torch.tensor([[0.5, 0.2, 0.2, 1e-6, 0.1 - 1e-6]] * 2, dtype=torch.float64)
    observed = x.masked_fill(torch.tensor([[True] * 5, [False, True, True, True, True]]), NAN)
    filled = SliceMap(constraint, 5, 1e-3).fill_cells(observed, constraint.to_dual(x))
    assert filled[:, 3].tolist() == [0, 0]
    torch.testing.assert_close(filled.sum(dim=1), x.sum(dim=1), atol=1e-12, rtol=0)
