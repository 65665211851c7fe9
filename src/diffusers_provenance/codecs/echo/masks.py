"""Where, and how strongly, images carry the multi-scale layout."""

from typing import NamedTuple

from torch import Tensor

from ..dsp import image as dsp
from . import coarse

_MIN_TEXTURE, _MAX_LIMIT, _CARRIER_RMS = 0.1, 6.0, 1.2  # in 8-bit levels
_CARRIER_AMPLITUDES = 1.2, 5.2  # the range in which the RMS over the whole image is kept
_MAX_ARTWORK_TEXTURE = 0.2  # as a fraction of the area


class Masks(NamedTuple):
    """Where images carry the echo.

    An echo copies detail, so a flat area carries none. Artwork has little else, and gets a synthetic carrier there.
    Its white or black background gets none, since that may be transparent.

    Attributes:
        amplitude: The amplitude that each cell masks, in 8-bit levels.
        limit: The same, but not capped in strong texture.
        carrier: 1 in the cells that get a synthetic carrier, and otherwise 0.
        is_artwork: A flag for each image.
    """

    amplitude: Tensor
    limit: Tensor
    carrier: Tensor
    is_artwork: Tensor

    @classmethod
    def from_grid(cls, grid: Tensor) -> Masks:
        """Analyse images on the grid of the coarse layout."""
        detail = coarse.extract_luma_detail(dsp.convert_to_luma(grid))
        texture, has_detail = coarse.measure_texture(detail), dsp.blur(detail.abs(), 0.8) > _MIN_TEXTURE
        is_artwork = (texture > _MIN_TEXTURE).float().mean(dim=(-2, -1), keepdim=True) < _MAX_ARTWORK_TEXTURE
        is_artwork &= has_detail.any(dim=(-2, -1), keepdim=True)
        is_white, is_black = grid.amin(dim=1, keepdim=True) > 0.995, grid.amax(dim=1, keepdim=True) < 0.005
        white_count, black_count = (x.sum(dim=(-2, -1), keepdim=True) for x in (is_white, is_black))
        carrier = is_artwork & ~is_white.where(white_count >= black_count, is_black) & (texture < 1)
        carrier_amplitude = _CARRIER_RMS * carrier.to(grid.dtype).mean(dim=(-2, -1), keepdim=True).rsqrt()
        amplitude = carrier_amplitude.clamp(*_CARRIER_AMPLITUDES).where(
            carrier, coarse.compute_perceptual_mask(texture) * has_detail
        )
        limit = amplitude.maximum(texture.clamp(max=_MAX_LIMIT))
        return cls(dsp.smooth(amplitude), dsp.smooth(limit), carrier.to(grid.dtype), is_artwork)
