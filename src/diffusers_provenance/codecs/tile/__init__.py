"""The watermark of latent image models: a periodic luma pattern, embedded in latents and decoded from pixels."""

from .calibration import calibrate_tile
from .decoder import TileDecoder
from .embedding import LatentTile
