"""The DataFrame methods of a tabular mirror pipeline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from diffusers.utils.torch_utils import unwrap_module
from numpy.typing import NDArray
from torch import Tensor
lazy import pandas as pd

from ...core import ProvenanceError, format_items
from ...media.tables.numeric import Table
from ...mirror import Constraint
from ..base import ProvenancePipeline
from ..denoising import Generators
from ..vector_model import VectorModel
from .bound import Replicates
from .encoding import RowEncoder
from .frames import build_frame, check_rows_inside, insert_cells, match_columns, parse_cells
from .likelihood import estimate_log_likelihoods
from .sampling import RowSampler
from .space import MirrorSpaceConfig


class TablePipelineMixin(ProvenancePipeline):
    """Adds sampling, imputation and likelihoods of DataFrames to a pipeline with a `constraint` and a `space`."""

    constraint: Constraint | None
    space: MirrorSpaceConfig

    @property
    def is_tabular(self) -> bool:
        """Whether the samples are table rows."""
        return isinstance(unwrap_module(self.unet), VectorModel)

    def create_row_sampler(self) -> RowSampler:
        """Return the sampler of the current components, or raise `ProvenanceError` for an image model."""
        if not self.is_tabular or self.constraint is None:
            raise ProvenanceError("this model generates images, not table rows")
        space = self.space.replace(labels=tuple(self.labels))
        if not space.columns:
            size = self.constraint.to_primal(torch.zeros(1, self.unet.config.size)).shape[1]
            space = space.replace(columns=tuple(f"x{index + 1}" for index in range(size)))
        return RowSampler(self, RowEncoder(self.constraint, space))

    def sample_table(
        self,
        num_rows: int | None = None,
        *,
        conditions: pd.DataFrame | Mapping[str, Any] | None = None,
        num_inference_steps: int | None = None,
        generator: Generators = None,
    ) -> pd.DataFrame:
        """Generate rows inside the constraint.

        Args:
            num_rows: The number of rows. It is not needed if `conditions` has rows.
            conditions: Cells to keep: a DataFrame with one row for each result, or a mapping from a column name to
                one value or a list. Any of the model's columns may be given. The other cells, and NaN, are generated.
            num_inference_steps: The number of denoising steps. By default, 40.
            generator: The source of randomness, or one for each row.

        Returns:
            The columns of the training table, with the index of `conditions`. Numbers are float64.

        Raises:
            ProvenanceError: If a column or class is unknown, or no row with those cells satisfies the constraint.

        Example:
            ```python
            table = pipe.sample_table(1000)
            northern = pipe.sample_table(100, conditions={"site": "north"})
            ```
        """
        sampler, frame = self.create_row_sampler(), _build_condition_frame(num_rows, conditions)
        table = Table.from_frame(frame, "conditions")
        columns = match_columns(encoder := sampler.encoder, table, require_all=False)
        if unknown := [name for name in table.columns if name not in columns.values()]:
            finding = f"conditions has the unknown columns {format_items(unknown)}"
            raise ProvenanceError(f"{finding}; the model's are {format_items(encoder.column_names, 50)}")
        cells = sampler.fill_cells(parse_cells(encoder, table, columns), num_inference_steps, generator)
        self.maybe_free_model_hooks()
        return build_frame(encoder, cells, frame.index)

    def fill_missing(
        self, table: pd.DataFrame, *, num_inference_steps: int | None = None, generator: Generators = None
    ) -> pd.DataFrame:
        """Draw the missing cells of each row from the model, conditioned on its other cells and inside the constraint.

        Args:
            table: Rows with all of the model's columns, and any others. It is not modified.
            num_inference_steps: The number of denoising steps. By default, 40.
            generator: The source of randomness, or one for each row.

        Returns:
            A copy of `table` in which only the model's missing cells differ. A filled numeric column is float64.

        Raises:
            ProvenanceError: If a column is absent, a class is unknown, or a row's cells violate the constraint.

        Example:
            ```python
            imputations = [pipe.fill_missing(soils) for _ in range(20)]
            ```
        """
        sampler, source = self.create_row_sampler(), Table.from_frame(table, "table")
        columns = match_columns(sampler.encoder, source, require_all=True)
        observed = parse_cells(sampler.encoder, source, columns)
        filled = sampler.fill_cells(observed, num_inference_steps, generator)
        self.maybe_free_model_hooks()
        return insert_cells(sampler.encoder, table, columns, observed, filled)

    def _generate_rows(
        self, row_count: int, labels: Tensor | None, output_type: str, **options: Any
    ) -> tuple[NDArray | Tensor, list[str] | None]:
        """Return the constrained columns of new rows, and their labels. `options` are those of `sample_batch`."""
        sampler, dtype = self.create_row_sampler(), torch.float32 if output_type == "pt" else torch.float64
        cells = sampler.encoder.create_empty_cells(row_count)
        if labels is not None:
            cells.classes[:, 0] = labels.cpu()
        values, classes = sampler.sample_batch(cells, dtype=dtype, **options)
        names = list(map(self.labels.__getitem__, classes[:, 0].tolist())) if self.labels else None
        rows = values[:, : sampler.encoder.constrained_count]
        return rows.to(sampler.device) if output_type == "pt" else rows.numpy(), names

    def _estimate_frame_likelihood(self, frame: pd.DataFrame, replicates: Replicates, seed: int) -> pd.DataFrame:
        sampler, table = self.create_row_sampler(), Table.from_frame(frame, "table")
        cells = parse_cells(sampler.encoder, table, match_columns(sampler.encoder, table, require_all=True))
        estimates = estimate_log_likelihoods(sampler, cells, replicates, seed).numpy()
        standard_errors = estimates.std(axis=1, ddof=1) / replicates.estimate_count**0.5
        return pd.DataFrame({"log_likelihood": estimates.mean(axis=1), "standard_error": standard_errors}, frame.index)

    def _estimate_array_likelihood(self, x: Tensor, labels: Tensor | None, replicates: Replicates, seed: int) -> Tensor:
        sampler = self.create_row_sampler()
        size, cells = sampler.encoder.constrained_count, sampler.encoder.create_empty_cells(len(x))
        if x.shape[1:] != (size,):
            raise ProvenanceError(f"x must have the shape (samples, {size}), got {tuple(x.shape)}")
        cells.values[:, :size] = x
        if labels is not None:
            cells.classes[:, 0] = labels.cpu()
        check_rows_inside(sampler.encoder, Table("x", {}, np.arange(len(x))), cells.values)
        return estimate_log_likelihoods(sampler, cells, replicates, seed).mean(dim=1)


def _build_condition_frame(row_count: int | None, conditions: pd.DataFrame | Mapping[str, Any] | None) -> pd.DataFrame:
    if row_count is not None and not (isinstance(row_count, int | np.integer) and row_count >= 1):
        got = row_count if np.isscalar(row_count) else f"a {type(row_count).__name__}"
        raise ProvenanceError(f"num_rows must be a positive integer, got {got}; pass a table as conditions=")
    if not isinstance(conditions, pd.DataFrame | Mapping | None):
        raise ProvenanceError(f"conditions must be a DataFrame or a mapping, got a {type(conditions).__name__}")
    if not isinstance(conditions, pd.DataFrame):
        conditions = dict(conditions or {})
        has_rows = any(map(pd.api.types.is_list_like, conditions.values()))
        if not has_rows and row_count is None:
            raise ProvenanceError("pass num_rows, or conditions with one row for each result")
        try:
            conditions = pd.DataFrame(conditions, index=None if has_rows else pd.RangeIndex(row_count))
        except ValueError as error:
            raise ProvenanceError(f"conditions is not a table: {error}") from None
    if row_count not in (None, len(conditions)):
        raise ProvenanceError(f"num_rows is {row_count}, and conditions has {len(conditions)} rows")
    return conditions
