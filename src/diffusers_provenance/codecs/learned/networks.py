"""The networks of the learned codecs. Their layers and attribute names are a stored format."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core import Record
from ...media.audio.spectrograms import MEL_BAND_COUNT
from ..audio import PERIOD
from ..base import BIT_COUNT
from ..dsp import image as dsp
from ..dsp.fitting import compute_mean_square
from ..dsp.mel import extract_detail

_MAX_GRID_SIDE, _HIDDEN_CHANNEL_COUNT = 32, 32


class ImageShape(Record):
    """The latent shape of the autoencoder that an image codec is fitted to."""

    format_version: Literal[1]
    latent_channels: int
    latent_side: int


class MelShape(Record):
    """The latent channel count and the downsampling factor of the autoencoder that an audio codec is fitted to."""

    format_version: Literal[1]
    latent_channels: int
    stride: int


class Networks(nn.Module, ABC):
    """RoSteALS's payload encoder and decoder, and ProMark's map from a latent offset to a spatial pattern.

    The decoder's last layer is the transpose of the encoder's matrix. Every bit therefore trains the same few
    convolutions, and the bit accuracy rises above 50% without a curriculum.

    Args:
        channel_count: The number of latent channels.
        latent_size: The height and width of a latent offset.
        plane_count: The number of channels of the pattern.
        scale: The ratio of the pattern's resolution, `size`, to `latent_size`.
    """

    bit_count: ClassVar[int] = BIT_COUNT
    shape: Any

    def __init__(self, channel_count: int, latent_size: dsp.Size, plane_count: int, scale: int) -> None:
        super().__init__()
        self._latent_size, self._scale, packed_count = latent_size, scale, plane_count * scale**2
        self.size = scale * latent_size[0], scale * latent_size[1]
        self._grid_size = min(latent_size[0], _MAX_GRID_SIDE), min(latent_size[1], _MAX_GRID_SIDE)
        self.carriers = nn.Parameter(torch.randn(BIT_COUNT, channel_count * math.prod(self._grid_size)))
        self.shaping = nn.Conv2d(channel_count, channel_count, 3, padding=1, bias=False)
        nn.init.dirac_(self.shaping.weight)
        self.response = nn.Conv2d(channel_count, packed_count, 3, padding=1, bias=False)
        nn.init.zeros_(self.response.weight)
        self.matched = nn.Conv2d(packed_count, channel_count, 3, padding=1, bias=False)
        self.refined = nn.Sequential(
            nn.Conv2d(2 * packed_count, _HIDDEN_CHANNEL_COUNT, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(_HIDDEN_CHANNEL_COUNT, _HIDDEN_CHANNEL_COUNT, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(_HIDDEN_CHANNEL_COUNT, 2 * channel_count, 3, padding=1, bias=False),
        )

    def compute_offset(self, payloads: Tensor) -> Tensor:
        """Return the offset that embeds each payload when it is added to any latent."""
        grid = (payloads @ self.carriers / BIT_COUNT**0.5).view(len(payloads), -1, *self._grid_size)
        return 0.1 * self.shaping(F.interpolate(grid, self._latent_size, mode="bilinear"))

    def compute_pattern(self, offset: Tensor) -> Tensor:
        """Predict the mean change that `offset` makes to a decoded image (ProMark, eq. 4), for any payload."""
        return 0.1 * F.pixel_shuffle(self.response(offset), self._scale)

    def estimate_offset(self, batch: Tensor, reference: Tensor | None = None) -> Tensor:
        """Estimate the offset that each item carries. The estimate for a blank item is zero."""
        detail = self._extract_detail(batch)
        reference_detail = detail.detach() if reference is None else self._extract_detail(reference)
        activity = dsp.blur(reference_detail.square(), 1.0).sqrt() + 1
        normalized, log_activity = (F.pixel_unshuffle(x, self._scale) for x in (detail / activity, activity.log()))
        gate, correction = self.refined(torch.cat([normalized, log_activity - 1], dim=1)).chunk(2, dim=1)
        return (self.matched(normalized) + correction) * gate.sigmoid() * (compute_mean_square(detail) > 0)

    def decode_offset(self, offset: Tensor) -> Tensor:
        """Return the logits `(batch, bits)` of an estimated offset."""
        grid = F.adaptive_avg_pool2d(offset, self._grid_size)
        return grid.flatten(1) @ self.carriers.T / math.prod(self._grid_size) ** 0.5

    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        """Return logits of shape `(batch, bits)`. See `Decoder.decode_logits`."""
        return self.decode_offset(self.estimate_offset(batch, reference))

    @abstractmethod
    def _extract_detail(self, x: Tensor) -> Tensor: ...


class ImageNetworks(Networks):
    """The networks of `LearnedCodec`, which resample every image to twice the latent resolution."""

    def __init__(self, shape: ImageShape) -> None:
        super().__init__(shape.latent_channels, (shape.latent_side, shape.latent_side), plane_count=3, scale=2)
        self.shape = shape

    def _extract_detail(self, x: Tensor) -> Tensor:
        planes = dsp.convert_to_planes(dsp.resize(x, self.size))
        return dsp.remove_rounding_errors(planes - dsp.blur(planes, 1.5))


class MelNetworks(Networks):
    """The networks of `LearnedMelCodec`. The offset spans one period, and the estimates of all periods are summed."""

    def __init__(self, shape: MelShape) -> None:
        latent_size = PERIOD // shape.stride, MEL_BAND_COUNT // shape.stride
        super().__init__(shape.latent_channels, latent_size, plane_count=1, scale=shape.stride)
        self.shape = shape

    @override
    def estimate_offset(self, batch: Tensor, reference: Tensor | None = None) -> Tensor:
        return super().estimate_offset(batch, reference).unflatten(2, (-1, self._latent_size[0])).sum(dim=2)

    def _extract_detail(self, x: Tensor) -> Tensor:
        return F.pad(20 * extract_detail(x), (0, 0, 0, -x.shape[2] % PERIOD))
