"""Converts between the cells of table rows and the inputs and outputs of a `VectorModel`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...media.tables.categorical import UNKNOWN_CLASS
from ...mirror import Constraint, Cube, Product
from ...mirror.slices import SliceMap
from ..vector_model import VectorModel
from .space import CategoricalCondition, MirrorSpaceConfig, NumericCondition

QUANTILE_LEVELS = (np.arange(16) + 0.5) / 16


class Cells(NamedTuple):
    """Table rows on the CPU.

    Attributes:
        values: The constrained columns and then the numeric conditions, in float64. NaN is a missing cell.
        classes: The class index of each categorical column, or `UNKNOWN_CLASS`.
    """

    values: Tensor
    classes: Tensor

    def select_rows(self, index: Tensor | slice) -> Cells:
        """Return the rows at `index`."""
        return Cells(self.values[index], self.classes[index])

    def find_incomplete_rows(self) -> Tensor:
        """Return the mask of the rows that have a missing cell."""
        return self.values.isnan().any(dim=1) | (self.classes == UNKNOWN_CLASS).any(dim=1)


def concatenate_cells(parts: Sequence[Cells]) -> Cells:
    """Return the rows of all `parts`."""
    return Cells(torch.cat([part.values for part in parts]), torch.cat([part.classes for part in parts]))


class RowEncoder:
    """The columns of a tabular model, and the maps of their cells.

    A numeric condition is modelled as one more unbounded column, so conditioning on it is filling in the other cells.

    Args:
        constraint: The set of the constrained columns.
        space: The columns.
    """

    def __init__(self, constraint: Constraint, space: MirrorSpaceConfig) -> None:
        self.space, self.constrained_count = space, len(space.columns)
        self.numeric_names = [*space.columns, *(column.name for column in space.numeric_conditions)]
        label_conditions = [CategoricalCondition(name=space.label_column or "label", classes=space.labels)]
        self.categorical_columns = list(space.categorical_conditions) or (label_conditions if space.labels else [])
        self.column_names = list(space.column_order) or [
            *self.numeric_names,
            *(c.name for c in self.categorical_columns),
        ]
        margins = space.boundary
        if conditions := space.numeric_conditions:
            unbounded = Cube(None, None, [column.maximum - column.minimum or 1 for column in conditions])
            constraint = Product([constraint, unbounded], [self.constrained_count, len(conditions)])
            margins = (*margins, *[0.0] * len(conditions)) if isinstance(margins, tuple) else margins
        self.slices = SliceMap(constraint, len(self.numeric_names), margins)

    def create_empty_cells(self, row_count: int) -> Cells:
        """Return rows in which every cell is missing."""
        values = torch.full((row_count, len(self.numeric_names)), torch.nan, dtype=torch.float64)
        return Cells(values, torch.full((row_count, len(self.categorical_columns)), UNKNOWN_CLASS))

    def compute_features(self, values: Tensor) -> Tensor:
        """Describe the observed cells to the model, as `(rows, cells, 3)`: a 1, the cell's size, and its normal score.

        The features of a missing cell are zero. A model that takes no cells has no features.
        """
        features = torch.zeros(len(values), len(self.space.quantiles), 3)
        scores = torch.special.ndtri(torch.from_numpy(QUANTILE_LEVELS)).numpy()
        for index, quantiles in enumerate(self.space.quantiles):
            column, (knots, groups) = values[:, index].numpy(), np.unique(quantiles, return_inverse=True)
            rank = np.interp(column, knots, np.bincount(groups, scores) / np.bincount(groups))
            spread = quantiles[-1] - quantiles[0] or abs(quantiles[0]) or 1
            size = 4 * np.arcsinh((column - np.median(quantiles)) / spread)
            features[:, index] = torch.from_numpy(np.stack([np.ones_like(size), size, rank], axis=1))
        return features.masked_fill(values[:, : features.shape[1], None].isnan(), 0)

    def encode_duals(self, model: VectorModel, duals: Tensor, is_missing: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latents of the cells `is_missing` of rows with the dual points `duals`, and the latents' mask."""
        # Reducing the centred point leaves each coordinate near the values that the model's statistics describe.
        median = model.statistics[0].to(duals)
        reduced, is_generated = self.slices.reduce_dual(duals - median, is_missing)
        return model.encode(median + reduced) * is_generated, is_generated

    def get_latent_mask(self, is_missing: Tensor) -> Tensor:
        """Return the mask of the latents that the model generates for the cells `is_missing`."""
        duals = torch.zeros(len(is_missing), self.slices.dual_size, dtype=torch.float64)
        return self.slices.reduce_dual(duals, is_missing)[1]

    def decode_latents(self, model: VectorModel, latents: Tensor, values: Tensor) -> Tensor:
        """Return `values` with the missing cells that `latents` encode, in the dtype of `latents`."""
        duals = model.decode(latents).where(self.get_latent_mask(values.isnan()), model.statistics[0].to(latents))
        filled = self.slices.fill_cells(values, duals)
        for index, column in enumerate(self.space.numeric_conditions, start=self.constrained_count):
            rounded = _round_condition(filled[:, index], column)
            filled[:, index] = rounded.where(values[:, index].isnan(), filled[:, index])
        return filled


def _round_condition(values: Tensor, column: NumericCondition) -> Tensor:
    if column.levels:
        levels = values.new_tensor(column.levels)
        return levels[(values[:, None] - levels).abs().argmin(dim=1)]
    return (values.round() if column.is_integer else values).clamp(column.minimum, column.maximum)
