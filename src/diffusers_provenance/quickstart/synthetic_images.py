"""Synthetic images in three styles, which serve as three concepts."""

import colorsys
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from ..core import write_file
from ..media.image.writing import encode_pil_image

type Canvas = NDArray[np.float64]

_SIDE = 96
_Y, _X = (np.mgrid[:_SIDE, :_SIDE] / _SIDE)[..., None]


def _to_rgb(hue: float, saturation: float, value: float) -> Canvas:
    return np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value))


def _render_planets(rng: Generator) -> Canvas:
    canvas = _to_rgb(rng.normal(0.66, 0.03), 0.55, 0.25) * (0.6 + _Y)
    for radius in (rng.uniform(0.22, 0.32), rng.uniform(0.09, 0.15)):
        x, y = rng.uniform(0.25, 0.75, 2) if radius > 0.2 else rng.uniform(0.15, 0.85, 2)
        light = 1 - 0.42 * np.hypot(_X - x + 0.4 * radius, _Y - y + 0.4 * radius) / radius
        canvas = np.where(np.hypot(_X - x, _Y - y) < radius, light * _to_rgb(rng.random(), 0.4, 0.95), canvas)
    return canvas


def _render_hills(rng: Generator) -> Canvas:
    canvas = _to_rgb(0.56, 0.3, 0.85) * (1 - _Y) + _to_rgb(0.1, 0.3, 0.95) * _Y
    sun = np.hypot(_X - rng.uniform(0.15, 0.85), _Y - rng.uniform(0.12, 0.28)) < 0.1
    canvas, hue = np.where(sun, _to_rgb(0.14, 0.3, 0.98), canvas), rng.normal(0.33, 0.05)
    for height, value in ((0.45, 0.62), (0.63, 0.42), (0.8, 0.22)):
        ridge = height + 0.08 * np.sin(rng.uniform(4, 10) * _X + rng.uniform(0, 2 * np.pi))
        canvas = np.where(ridge < _Y, _to_rgb(hue, 0.4, value), canvas)
    return canvas


def _render_towers(rng: Generator) -> Canvas:
    canvas = _to_rgb(rng.normal(0.9, 0.04), 0.35, 0.7) * (1 - _Y) + _to_rgb(0.09, 0.5, 0.98) * _Y
    for value in (0.5, 0.2):
        edges = np.cumsum(rng.uniform(0.14, 0.28, 10)) - 0.2
        roofs = rng.uniform(0.7 - value, 1.05 - value * 0.7, 11)[np.searchsorted(edges, _X)]
        canvas = np.where(roofs < _Y, _to_rgb(0.8, 0.3, value), canvas)
    return canvas


STYLES = {"hills": _render_hills, "planets": _render_planets, "towers": _render_towers}


def write_synthetic_images(directory: Path, count: int, side: int = 32) -> None:
    """Write `count` PNG files of each style into a subdirectory named after the style."""
    rng = np.random.default_rng(0)
    for name, render in STYLES.items():
        for index in range(count):
            image = Image.fromarray((255 * render(rng).clip(0, 1)).round().astype(np.uint8))
            resized = image.resize((side, side), Image.Resampling.BOX)
            write_file(directory / name / f"{index:04d}.png", encode_pil_image(resized))
