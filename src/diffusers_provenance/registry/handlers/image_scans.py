"""The analysis of a batch of images that uses no key, so that all of a registry's keys share it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from ...codecs import Decoder, ImageScan
from ...codecs.base import select_items
from ...codecs.dsp.rectangles import find_rectangles
from ...core.attribution import Region

# A search needs about 20 MB for each item, whatever its size.
_MAX_CPU_SCAN_LENGTH, _MAX_GPU_SCAN_LENGTH = 16, 256


class Crop(NamedTuple):
    """A rectangle of one image of a batch."""

    image_index: int
    region: Region

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        left, top, right, bottom = self.region
        return right - left, bottom - top


class ImageScans:
    """Scans crops of the images `pixels` `(batch, 1 or 3, height, width)`, and caches the scans.

    Attributes:
        pixels: The images.
        full_region: The region of an entire image.
    """

    def __init__(self, pixels: Tensor) -> None:
        self.pixels, self.full_region = pixels, (0, 0, pixels.shape[3], pixels.shape[2])
        self._scans = dict[tuple[int, tuple[Crop, ...]], ImageScan]()

    @cached_property
    def rectangles(self) -> list[list[Region]]:
        """For each image, the rectangles in which it may show other images."""
        return find_rectangles(self.pixels)

    def list_full_crops(self) -> list[Crop]:
        """Return a crop for each entire image."""
        return [Crop(index, self.full_region) for index in range(len(self.pixels))]

    def iter_scans(self, decoder: Decoder, crops: Sequence[Crop]) -> Iterator[ImageScan]:
        """Yield the scans of consecutive parts of `crops`, which have one size."""
        length = 1 if decoder.is_slow else _MAX_CPU_SCAN_LENGTH if self.pixels.is_cpu else _MAX_GPU_SCAN_LENGTH
        for part in batched(crops, length, strict=False):
            if (key := (id(decoder), part)) not in self._scans:
                self._scans[key] = ImageScan.from_scan(decoder.scan(self._stack_crops(part)))
            yield self._scans[key]

    def _stack_crops(self, crops: Sequence[Crop]) -> Tensor:
        def select_region(images: Tensor, region: Region) -> Tensor:
            return images[..., region[1] : region[3], region[0] : region[2]]

        indices, regions = zip(*crops, strict=True)
        if len(set(regions)) == 1:
            return select_items(select_region(self.pixels, regions[0]), indices)
        return torch.stack([select_region(self.pixels[index], region) for index, region in crops])
