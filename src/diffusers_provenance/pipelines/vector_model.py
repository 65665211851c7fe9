"""The denoiser of Mirror Diffusion on vectors. This module's path and the layers' names are a stored format."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.utils import BaseOutput
from torch import Tensor, nn

_TIME_WIDTH, _CONTEXT_WIDTH, _FEATURE_COUNT = 32, 64, 3


@dataclass
class VectorModelOutput(BaseOutput):
    """The output of `VectorModel`.

    Attributes:
        sample: The denoiser's output, `(batch, size)`.
        class_logits: For each categorical column, the classifier's logits, `(batch, classes)`.
    """

    sample: Tensor | None = None
    class_logits: tuple[Tensor, ...] | None = None


class VectorModel(ModelMixin, ConfigMixin):
    """A residual MLP on dual points whose heavy tails `encode` has compressed and standardised.

    Args:
        size: The dimension of the dual space.
        width: The width of the hidden layers.
        blocks: The number of residual blocks.
        num_class_embeds: The number of classes that a prompt selects.
        cell_count: The number of numeric cells of a row, any of which the model can be conditioned on.
        class_counts: The number of classes of each categorical column, for a model with cells. That of
            `num_class_embeds` is the first. The model then has a classifier, from which unknown classes are drawn.
    """

    statistics: Tensor

    @register_to_config
    def __init__(
        self,
        size: int,
        width: int = 128,
        blocks: int = 3,
        num_class_embeds: int | None = None,
        cell_count: int = 0,
        class_counts: Sequence[int] = (),
    ) -> None:
        super().__init__()
        class_count, feature_count = sum(class_counts) or num_class_embeds, _FEATURE_COUNT * cell_count
        self.first, self.last = nn.Linear(size, width), nn.Linear(width, size)
        self.time = nn.Sequential(nn.Linear(_TIME_WIDTH, _TIME_WIDTH), nn.SiLU())
        self.shifts = nn.Linear(_TIME_WIDTH, blocks * width)
        self.labels = nn.Embedding(class_count, blocks * width) if class_count else None
        self.inner = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.outer = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        nn.init.zeros_(self.last.weight)
        if cell_count:
            self.cell_input = nn.Linear(feature_count, width, bias=False)
            self.cell_shifts = nn.Sequential(
                nn.Linear(feature_count, _CONTEXT_WIDTH), nn.SiLU(), nn.Linear(_CONTEXT_WIDTH, blocks * width)
            )
        if class_counts and self.labels is not None:
            nn.init.normal_(self.labels.weight, std=0.1)  # the classes start from one shared denoiser
            self.classifier_labels = nn.Embedding(sum(class_counts), _CONTEXT_WIDTH)
            self.classifier_cells = nn.Linear(feature_count, _CONTEXT_WIDTH)
            self.classifier = nn.Sequential(nn.SiLU(), nn.Linear(_CONTEXT_WIDTH, sum(class_counts)))
        # The median and the scale of an asinh transform, then the mean and the standard deviation of its result.
        self.register_buffer("statistics", torch.tensor([0.0, 1, 0, 1])[:, None].repeat(1, size))

    def fit_statistics(self, dual: Tensor) -> None:
        """Fit `encode` to the training set's dual points, `(points, size)`."""
        low, median, high = dual[:: len(dual) // 100_000 + 1].quantile(dual.new_tensor([0.1, 0.5, 0.9]), dim=0)
        scale = (high - low).where(high > low, dual.std(dim=0, correction=0)).clamp(min=1e-6)
        median = median.to(self.statistics.dtype).to(dual.dtype)  # the mean then makes up for its rounding
        values = torch.asinh((dual - median) / scale)
        self.statistics.copy_(torch.stack([median, scale, values.mean(dim=0), values.std(dim=0, correction=0) + 1e-6]))

    def encode(self, dual: Tensor) -> Tensor:
        """Map dual points to the standardised space in which diffusion runs."""
        median, scale, mean, std = self.statistics.to(dual)
        return (torch.asinh((dual - median) / scale) - mean) / std

    def decode(self, latents: Tensor) -> Tensor:
        """Invert `encode`."""
        median, scale, mean, std = self.statistics.to(latents)
        return median + scale * torch.sinh((latents * std + mean).clamp(-60, 60))

    def log_det(self, latents: Tensor, mask: Tensor) -> Tensor:
        """Return the log-determinant of the Jacobian of `decode` at each point, over the coordinates in `mask`."""
        _, scale, mean, std = self.statistics.to(latents)
        return ((scale * std * torch.cosh(latents * std + mean)).log() * mask).sum(dim=1)

    def forward(
        self,
        sample: Tensor | None,
        timestep: Tensor | None,
        class_labels: Tensor | None = None,
        cell_features: Tensor | None = None,
        latent_mask: Tensor | None = None,
        known_labels: Tensor | None = None,
    ) -> VectorModelOutput:
        """Run the denoiser, with the calling convention of `UNet2DModel`, and the classifier.

        Args:
            sample: The noisy latents, `(batch, size)`, or `None` to run only the classifier.
            timestep: One timestep, or one for each row.
            class_labels: The denoiser's class indices, `(batch,)` or `(batch, categorical columns)`.
            cell_features: The observed cells, `(batch, cell_count, 3)`. They are zero for a cell that is not observed.
            latent_mask: The coordinates of `sample` that are generated. The others are ignored.
            known_labels: The classifier's class indices, which are negative if unknown. Without them it does not run.
        """
        features = None if cell_features is None else cell_features.flatten(1)
        output = logits = None
        if sample is not None:
            sample = sample if latent_mask is None else sample * latent_mask
            output = self._denoise(sample, timestep, class_labels, features)
        if known_labels is not None:
            hidden = self.classifier_cells(features) + self._embed_labels(self.classifier_labels, known_labels)
            logits = self.classifier(hidden).split(list(self.config.class_counts), dim=1)
        return VectorModelOutput(output, logits)

    def _embed_labels(self, embedding: nn.Embedding, labels: Tensor) -> Tensor:
        """Sum the embeddings of each row's known classes."""
        labels = labels.reshape(len(labels), -1)
        offsets = labels.new_tensor([0, *accumulate(self.config.class_counts[:-1])])
        return (embedding(labels.clamp(min=0) + offsets) * (labels >= 0)[:, :, None]).sum(dim=1)

    def _denoise(
        self, sample: Tensor, timestep: Tensor | None, labels: Tensor | None, features: Tensor | None
    ) -> Tensor:
        times = get_timestep_embedding(torch.as_tensor(timestep).reshape(-1), _TIME_WIDTH, scale=0.05, max_period=100)
        x, shifts = self.first(sample), self.shifts(self.time(times.to(sample)))
        if self.labels is not None and labels is not None:
            shifts = shifts + self._embed_labels(self.labels, labels)
        if features is not None:
            x, shifts = x + self.cell_input(features), shifts + self.cell_shifts(features)
        for depth, shift in enumerate(shifts.chunk(len(self.inner), dim=1)):
            h = self.inner[depth](x)
            # The optimal denoiser of a mixture is a softmax over its modes, which other layers learn very slowly.
            x = x + self.outer[depth](nn.functional.silu(h + shift) if depth else 8 * (2 * h * (1 + shift)).softmax(1))
        return self.last(x)
