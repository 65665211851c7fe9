"""An infinite shuffled stream of training examples, each a pure function of the seed and its position.

Resuming is then a seek, and the split of a batch among ranks and passes does not change the result.
With aspect-ratio buckets, the order also depends on the total batch size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..media.dataset.concept_dataset import ConceptDataset, Size
from .buckets import AspectRatioBuckets

_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


@lru_cache(maxsize=1024)
def _get_permutation(length: int, *seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(length)


def get_sample_index(position: int, groups: Sequence[NDArray[np.intp]], seed: int) -> int:
    """Return the sample at `position`. Each cycle takes one sample from every group, whatever its size."""
    cycle_index, offset = divmod(position, len(groups))
    group = int(_get_permutation(len(groups), seed, 0, cycle_index)[offset])
    epoch, offset = divmod(cycle_index, len(groups[group]))
    return int(groups[group][_get_permutation(len(groups[group]), seed, 1, group, epoch)[offset]])


def get_sample_indices(positions: NDArray[np.int64], length: int, seed: int) -> NDArray[np.int64]:
    """Vectorise `get_sample_index` for a single group of `length` samples."""
    epochs, offsets = np.divmod(positions, length)
    indices = np.empty_like(positions)
    for epoch in np.unique(epochs).tolist():
        indices[epochs == epoch] = _get_permutation(length, seed, 1, 0, epoch)[offsets[epochs == epoch]]
    return indices


def derive_seed(position: int, seed: int, domain: int) -> int:
    """Return the seed of `position`. Seeds of different `domain`s are independent."""
    return int(np.random.SeedSequence([seed, 2, domain, position]).generate_state(1)[0])


def create_generator(position: int, seed: int, domain: int) -> torch.Generator:
    """Return a generator with the seed of `derive_seed`."""
    return torch.Generator().manual_seed(derive_seed(position, seed, domain))


def sample_noise(positions: Tensor, seed: int, shape: Sequence[int]) -> Tensor:
    """Return standard normal noise of shape `(batch, *shape)`, on the CPU."""
    rows = [torch.randn(shape, generator=create_generator(position, seed, 1)) for position in positions.tolist()]
    return torch.stack(rows)


def get_low_discrepancy_values(positions: Tensor) -> Tensor:
    """Return values that cover [0, 1) evenly, even within a small batch."""
    return (positions.cpu().double() * _GOLDEN_RATIO_CONJUGATE % 1).float()


class Example(NamedTuple):
    """Which crop of which sample a position has, and a spare `uniform` value in [0, 1). It contains no pixels."""

    sample_index: int
    size: Size
    crop_offset: float
    is_flipped: bool
    uniform: float


@dataclass(frozen=True)
class SampleStream:
    """The cropped, unmarked sample at each position, with its index, its label and a spare uniform value.

    Attributes:
        dataset: The training data.
        size: The size of a crop, unless there are `buckets`.
        channels: The number of channels of a sample.
        seed: The run's seed.
        balance_labels: Sample every label equally often, rather than every file.
        center_crop: Crop at the centre, rather than at a random offset.
        random_flip: Flip half of the samples horizontally.
        quantize_offset: Use few distinct crops, so that cached latents are reused.
        source_sizes: The result of `dataset.check_readable`, which `get_crop_corner` needs.
        buckets: Gives each sample its own size, and groups the samples into batches of one size.
        source_digests: The digest of each sample's file, which the latent cache needs.
    """

    dataset: ConceptDataset
    size: Size
    channels: int
    seed: int
    balance_labels: bool
    center_crop: bool = False
    random_flip: bool = False
    quantize_offset: bool = False
    source_sizes: Sequence[Size] = ()
    buckets: AspectRatioBuckets | None = None
    source_digests: Sequence[str] = ()

    def __getitem__(self, position: int) -> dict[str, Tensor]:
        index = (example := self.get_example(position)).sample_index
        scalars = {
            "index": index,
            "label": self.dataset.labels[index],
            "position": position,
            "uniform": example.uniform,
        }
        return {"sample": self.load_sample(example)} | {name: torch.tensor(value) for name, value in scalars.items()}

    def get_example(self, position: int) -> Example:
        """Describe the example at `position`, without reading its file."""
        position = self.buckets.get_source_position(position, self._get_sample_index) if self.buckets else position
        index = self._get_sample_index(position)
        offset, flip, uniform = torch.rand(3, generator=create_generator(position, self.seed, 0)).tolist()
        size = self.buckets.get_size(index) if self.buckets else self.size
        return Example(index, size, 0.5 if self.center_crop else offset, self.random_flip and flip < 0.5, uniform)

    def load_sample(self, example: Example) -> Tensor:
        """Return the crop of `example` as `(channels, *example.size)`."""
        index, size, offset = example.sample_index, example.size, example.crop_offset
        sample = self.dataset.load_tensor(index, size, self.channels, offset, quantize_offset=self.quantize_offset)
        return sample.flip(-1) if example.is_flipped else sample

    def get_crop_corner(self, example: Example) -> Size:
        """Return the top and left of the crop of `example` in its resized, and possibly flipped, sample."""
        margins = self.dataset.get_crop_margins(self.source_sizes[example.sample_index], example.size)
        corner = self.dataset.get_crop_corner(margins, example.crop_offset, self.quantize_offset)
        return (*corner[:-1], margins[-1] - corner[-1]) if example.is_flipped else corner

    def _get_sample_index(self, position: int) -> int:
        groups = self.dataset.groups if self.balance_labels else self.dataset.pooled
        return get_sample_index(position, groups, self.seed)


class PositionStream:
    """Yields only positions, for a loss that reads its examples from a cache."""

    def __getitems__(self, positions: list[int]) -> dict[str, Tensor]:
        return {"position": torch.tensor(positions)}
