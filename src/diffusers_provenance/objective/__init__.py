"""The losses that train a watermark into a denoiser."""

from .latent_watermarks import Layout
from .watermark import WatermarkBatch, WatermarkConfig, WatermarkObjective
