"""Mirror Diffusion's watermark: a marked image lies in a polytope whose normals, the tokens, are secret.

Each bit constrains one token's coefficient to an interval on a keyed side of zero, so an unmarked image lies in a
polytope only by chance, and a blank image in none. A token is a signed sum of DCT basis functions from the top octave
of a grid, where images have little energy. The layouts are a stored format.
"""

import hashlib
import math
import secrets
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, NoReturn, Self, override

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ..core import CannotCarryMark, ProvenanceError
from ..mirror.slabs import LinearBoxConstraint
from ..runtime import cache_constant
from .base import BIT_COUNT, ImageCodec
from .dsp.image import COLOUR_AXES, get_area

_MAX_THUMBNAIL_SIDE = 128
_GRID_SIZES = (16, *range(32, 257, 32))  # the size of each one's top octave is a multiple of the bit count


class _Layout(NamedTuple):
    is_chroma: bool
    grid_size: int

    @property
    def is_valid(self) -> bool:
        """Whether the top octave has a coefficient for each bit."""
        return self.grid_size >= (16 if self.is_chroma else 32)


def _select_layout(channel_count: int, height: int, width: int) -> _Layout:
    """Use chroma in a thumbnail, which has little chroma detail, and else luma below the frequencies that JPEG cuts."""
    is_thumbnail, side = max(height, width) <= _MAX_THUMBNAIL_SIDE, min(height, width)
    limit = side if is_thumbnail else max(0.6 * side, min(side, 32))
    return _Layout(is_thumbnail and channel_count == 3, max((size for size in _GRID_SIZES if size <= limit), default=0))


@cache_constant(16)
def _get_dct_matrix(length: int, row_count: int) -> Tensor:
    """Return the first rows of the orthonormal DCT."""
    angles = math.pi / length * torch.arange(row_count).double()[:, None] * (torch.arange(length).double() + 0.5)
    return F.normalize(angles.cos(), dim=1)


def _get_bases(x: Tensor, layout: _Layout, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the bases of the channel, vertical and horizontal axes of images of `shape`, in the dtype of `x`."""
    axes = COLOUR_AXES[1:] if layout.is_chroma else COLOUR_AXES[:1, : shape[0]]
    vertical, horizontal = (_get_dct_matrix.get_on_device(x, length, layout.grid_size) for length in shape[1:])
    return F.normalize(axes.double(), dim=1).to(x), vertical, horizontal


def _compute_dct(x: Tensor, layout: _Layout) -> Tensor:
    axes, vertical, horizontal = _get_bases(x, layout, x.shape[1:])
    return vertical @ torch.einsum("pc,bchw->bphw", axes, x) @ horizontal.T


@lru_cache(maxsize=32)
def _derive_tokens(seed: str, layout: _Layout) -> tuple[Tensor, Tensor]:
    """Return for each bit the indices of its DCT coefficients, and their weights. The bits' index sets are disjoint."""
    frequencies = np.arange(layout.grid_size)
    is_top_octave = np.maximum(frequencies[:, None], frequencies) >= layout.grid_size // 2
    indices = np.flatnonzero(np.stack([is_top_octave] * (1 + layout.is_chroma)))
    stream = hashlib.shake_256(f"{seed} {int(layout.is_chroma)} {layout.grid_size}".encode()).digest(8 * len(indices))
    random_words = np.frombuffer(stream, "<u8")
    order = np.argsort(random_words >> 1, kind="stable").reshape(BIT_COUNT, -1)
    weights = (2.0 * (random_words & 1)[order] - 1) / order.shape[1] ** 0.5
    with torch.inference_mode(False):
        return torch.from_numpy(indices[order]), torch.from_numpy(weights)


def _correlate_tokens(dct: Tensor, seed: str, layout: _Layout) -> Tensor:
    indices, weights = _derive_tokens(seed, layout)
    return (dct.flatten(-3)[..., indices.to(dct.device)] * weights.to(dct)).sum(dim=-1)


class TokenPolytope(LinearBoxConstraint):
    """The set of images that carry a payload. Its dual space resembles unmarked images.

    Args:
        seed: The secret from which the tokens are derived.
        shape: The `(channels, height, width)` of the images.
        payloads: One payload, or one for each item of a batch.
        min_rms_change: The distance of the set from a blank image, as an RMS over the pixels.
    """

    def __init__(self, seed: str, shape: tuple[int, ...], payloads: Tensor, min_rms_change: float) -> None:
        self._seed, self._shape, self._layout = seed, shape, _select_layout(*shape)
        if not self._layout.is_valid:
            raise CannotCarryMark(f"it is {shape[2]} x {shape[1]} pixels; the minimum side is 16, or 32 in greyscale")
        self.half_width = width = min_rms_change * math.sqrt(math.prod(shape) / BIT_COUNT)
        centres = 2 * width * payloads.cpu()
        super().__init__(centres - width, centres + width, width, torch.ones(BIT_COUNT), 1.0)

    @override
    def settings(self) -> NoReturn:
        raise ProvenanceError("the tokens are secret, and are saved with the registry only")

    def __repr__(self) -> str:
        return "TokenPolytope(secret)"

    @override
    def coefficients(self, x: Tensor) -> Tensor:
        return _correlate_tokens(_compute_dct(x.reshape(-1, *self._shape), self._layout), self._seed, self._layout)

    def _compute_displacement(self, change: Tensor) -> Tensor:
        indices, weights = _derive_tokens(self._seed, self._layout)
        axes, vertical, horizontal = _get_bases(change, self._layout, self._shape)
        dct = change.new_zeros(len(change), len(axes), len(vertical), len(horizontal))
        dct.flatten(1)[:, indices.to(change.device)] = change[..., None] * weights.to(change)
        return torch.einsum("pc,bphw->bchw", axes, vertical.T @ dct @ horizontal).flatten(1)

    def project_images(self, batch: Tensor) -> Tensor:
        """Return the nearest points of the set, in the precision of `batch`, and clamped to [0, 1]."""
        return self._interior(batch.flatten(1), batch.new_zeros(())).view(batch.shape).clamp_(0, 1)


class PolytopeCodec(ImageCodec):
    """Projects an image onto the polytope, which cancels the image's interference. It does not survive a crop.

    Attributes:
        seed: The secret from which the tokens are derived, as 64 hexadecimal digits.
        levels: The minimum RMS change, in 8-bit levels. It must be large enough to survive quantization.
    """

    seed: str = Field(pattern="^[0-9a-f]{64}$", repr=False)
    levels: float = Field(default=0.85, ge=0.3, le=10)

    @override
    @classmethod
    def create(cls) -> Self:
        return cls(seed=secrets.token_hex(32))

    def create_constraint(self, shape: tuple[int, ...], payloads: Tensor, value_range: float = 1.0) -> TokenPolytope:
        """Return the polytope of `payloads`, for images of `shape` whose pixel values span `value_range`."""
        return TokenPolytope(self.seed, tuple(shape), payloads, value_range * self.levels / 255)

    @override
    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        return batch.lerp(next(self.iter_embeddings(batch, payloads)), strength)

    @override
    def iter_embeddings(self, batch: Tensor, payloads: Tensor) -> Iterator[Tensor]:
        yield self.create_constraint(batch.shape[1:], payloads).project_images(batch)
        for margin_factor in (1.5, 3.0):  # for clipped pixels, or a lossy format
            polytope = self.create_constraint(batch.shape[1:], payloads, margin_factor)
            for _ in range(4):
                batch = polytope.project_images(batch)
            yield batch

    @override
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        if not (layout := _select_layout(*batch.shape[1:])).is_valid:
            return batch.new_zeros(len(batch), BIT_COUNT)
        return self._decode_dct(_compute_dct(batch - batch[..., :1, :1], layout), layout, get_area(batch))

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        # Every layout that a resized image may have had, in every orientation. A flip negates the odd frequencies.
        rows = [batch.new_zeros(len(batch), 1, BIT_COUNT)]
        for is_chroma in (False, True) if batch.shape[1] == 3 else (False,):
            max_size = min(*batch.shape[2:], _MAX_THUMBNAIL_SIDE if is_chroma else _GRID_SIZES[-1])
            full_dct = _compute_dct(batch - batch[..., :1, :1], _Layout(is_chroma, max_size))
            for size in _GRID_SIZES:
                if size <= max_size and (layout := _Layout(is_chroma, size)).is_valid:
                    dct, flip = full_dct[..., :size, :size], batch.new_tensor([1, -1] * (size // 2))
                    views = torch.stack([dct, dct * flip, dct * flip[:, None], dct * flip * flip[:, None]], dim=1)
                    rows.append(self._decode_dct(torch.cat([views, views.mT], dim=1), layout, get_area(batch)))
        return torch.cat(rows, dim=1)

    def _decode_dct(self, dct: Tensor, layout: _Layout, area: int) -> Tensor:
        # The threshold removes the rounding errors of a blank image.
        return F.hardshrink(_correlate_tokens(dct, self.seed, layout) / area**0.5, 1e-7)
