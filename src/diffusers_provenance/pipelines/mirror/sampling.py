"""Generates the missing cells of table rows. An entirely new row is one in which every cell is missing."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor, unwrap_module
from torch import Tensor

from ...core import ProvenanceError, track_progress
from ...media.tables.categorical import UNKNOWN_CLASS
from ..base import ProvenancePipeline
from ..denoising import Generators, StepCallback, check_finite, denoise
from .encoding import Cells, RowEncoder, concatenate_cells

VECTOR_STEPS = 40
_BATCH_SIZE = 4096


class RowSampler:
    """Runs the model of a tabular `pipeline`, whose columns `encoder` describes."""

    def __init__(self, pipeline: ProvenancePipeline, encoder: RowEncoder) -> None:
        self.pipeline, self.encoder = pipeline, encoder
        self.model, self.device = unwrap_module(pipeline.unet), pipeline._execution_device

    def prepare_conditioning(self, cells: Cells) -> dict[str, Tensor]:
        """Return the arguments with which the model generates the missing values of rows whose classes are known."""
        conditioning = {"class_labels": cells.classes} if cells.classes.shape[1] else {}
        if self.model.config.cell_count:
            conditioning["cell_features"] = self.encoder.compute_features(cells.values).to(self.model.dtype)
            conditioning["latent_mask"] = self.encoder.get_latent_mask(cells.values.isnan())
        elif not cells.values.isnan().all():
            advice = "train it again, with a --mask_probability above 0"
            raise ProvenanceError(f"this model was not trained to fill in some of a row's cells: {advice}")
        return {name: tensor.to(self.device) for name, tensor in conditioning.items()}

    def predict(self, latents: Tensor, timesteps: Tensor, **conditioning: Tensor) -> Tensor:
        """Return the denoiser's output, in the dtype of `latents`."""
        return self.pipeline.unet(latents.to(self.model.dtype), timesteps, **conditioning).sample.to(latents)

    def compute_class_log_probabilities(self, cells: Cells, column_index: int) -> Tensor:
        """Return `(rows, classes)` for one categorical column. A model without a classifier has uniform classes."""
        logits = torch.zeros(len(cells.values), len(self.encoder.categorical_columns[column_index].classes))
        if self.model.config.class_counts:
            features = self.encoder.compute_features(cells.values).to(self.device, self.model.dtype)
            inputs = {"cell_features": features, "known_labels": cells.classes.to(self.device)}
            logits = self.pipeline.unet(None, None, **inputs).class_logits[column_index]
        return check_finite(logits, self.model.dtype).cpu().double().log_softmax(dim=1)

    def _sample_classes(self, cells: Cells, generator: Generators) -> Cells:
        cells = Cells(cells.values, cells.classes.clone())
        for index, classes in enumerate(cells.classes.T):
            # Each row draws a number whether or not it is used, so that a row does not depend on the others.
            uniform = torch.special.ndtr(randn_tensor((len(classes), 1), generator, self.device).cpu().double())
            if (is_unknown := classes == UNKNOWN_CLASS).any():
                cumulative = self.compute_class_log_probabilities(cells.select_rows(is_unknown), index).exp().cumsum(1)
                classes[is_unknown] = (cumulative[:, :-1] < uniform[is_unknown]).sum(dim=1)
        return cells

    @torch.no_grad()
    def sample_batch(
        self,
        cells: Cells,
        step_count: int | None,
        generator: Generators,
        *,
        latents: Tensor | None = None,
        dtype: torch.dtype = torch.float64,
        callback: StepCallback | None = None,
        tensor_inputs: Sequence[str] = ("latents",),
        **step_options: Any,
    ) -> Cells:
        """Return `cells` without a missing one, with values of `dtype`. The keywords are those of `denoise`."""
        if self.model.config.class_counts or (cells.classes == UNKNOWN_CLASS).any():
            cells = self._sample_classes(cells, generator)
        if latents is None:
            latents = randn_tensor((len(cells.values), self.model.config.size), generator, self.device, torch.float32)
        conditioning = self.prepare_conditioning(cells)

        def predict(sample: Tensor, timestep: Tensor) -> Tensor:
            return self.predict(sample, timestep, **conditioning)

        # Float32 whatever the denoiser's dtype: half precision cannot resolve the set's boundary.
        noise, step_count = latents.to(self.device, torch.float32), VECTOR_STEPS if step_count is None else step_count
        step_options["generator"] = generator
        latents = denoise(self.pipeline, predict, noise, step_count, callback, tensor_inputs, **step_options)
        latents = check_finite(latents, self.model.dtype).cpu().to(dtype)
        return Cells(self.encoder.decode_latents(self.model, latents, cells.values), cells.classes)

    def fill_cells(self, cells: Cells, step_count: int | None, generator: Generators) -> Cells:
        """Call `sample_batch` on the incomplete rows, in batches and with a single progress bar."""
        if isinstance(generator, list) and len(generator) != len(cells.values):
            raise ProvenanceError(f"got {len(generator)} generators for {len(cells.values)} rows")
        if not len(indices := cells.find_incomplete_rows().nonzero()[:, 0]):
            return cells
        parts, progress_bar_config = [], getattr(self.pipeline, "_progress_bar_config", {})
        self.pipeline.set_progress_bar_config(disable=True)
        try:
            for batch in track_progress(indices.split(_BATCH_SIZE), "Sampling"):
                generators = [generator[i] for i in batch.tolist()] if isinstance(generator, list) else generator
                parts.append(self.sample_batch(cells.select_rows(batch), step_count, generators))
        finally:
            self.pipeline.set_progress_bar_config(**progress_bar_config)
        values, classes = concatenate_cells(parts)
        return Cells(cells.values.index_copy(0, indices, values), cells.classes.index_copy(0, indices, classes))
