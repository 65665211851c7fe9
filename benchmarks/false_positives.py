"""Counts false positives over trials of an unwatermarked image and a new random key, with the full search.

python benchmarks/false_positives.py PHOTOS [DIRECTORY_OR_PARQUET...] --trials 100000
"""

import argparse
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random

import composites
import numpy as np
import torch
from PIL import Image, ImageDraw
from tools import create_registry, list_media_files
from torch import Tensor

from diffusers_provenance.core.progress import track_progress
from diffusers_provenance.core.statistics import compute_binomial_interval
from diffusers_provenance.media.dataset.loading import load_concept_dataset
from diffusers_provenance.media.image.reading import DecodedImage, load_image
from diffusers_provenance.registry.handlers.image_scans import ImageScans
from diffusers_provenance.registry.handlers.regions import RegionSearch
from diffusers_provenance.reporting.tables import format_table

FPRS = (1e-2, 1e-3)
IMAGES_PER_CATEGORY = 100
COMPOSITE_WEIGHTS = {"text pages": 0.4, "screenshots": 0.2, "grids": 0.1}  # a trial tests several rectangles


def synthesize_images(category: str) -> Iterator[Tensor]:
    """Yield images of the `category` "flat" or "line art"."""
    rng = np.random.default_rng(0)
    for index in range(IMAGES_PER_CATEGORY):
        side = (32, 128, 512)[index % 3]
        image = Image.new(
            "RGB", (side, side), tuple(rng.integers(0, 256, 3).tolist()) if category == "flat" else "white"
        )
        canvas = ImageDraw.Draw(image)
        if category == "flat" and index % 2:  # a gradient, with its 8-bit banding
            image = Image.composite(image, Image.new("RGB", image.size), Image.linear_gradient("L").resize(image.size))
        elif category == "line art" and index % 2:
            for points in rng.uniform(0, side, (rng.integers(1, 30), 4)):
                canvas.line(points.tolist(), fill="black")
        elif category == "line art":  # a grid: a periodic image has the strongest natural autocorrelation
            for offset in range(0, side, rng.integers(3, 20)):
                canvas.line([(offset, 0), (offset, side)], fill="black")
                canvas.line([(0, offset), (side, offset)], fill="blue")
        yield load_image(image).composited_pixels


def load_images(source: Path) -> list[Tensor]:
    if source.is_dir():
        files = list_media_files(source, "image")
        return [load_image(file).composited_pixels for file in files[:: max(len(files) // IMAGES_PER_CATEGORY, 1)]]
    dataset = load_concept_dataset(str(source))
    return [dataset.load_sample(index).composited_pixels for index in dataset.sample_stratified(IMAGES_PER_CATEGORY)]


def compose_images(category: str, photos: list[Image.Image]) -> Iterator[Image.Image]:
    """Yield images of the `category` "text pages", "screenshots" or "grids"."""
    random = Random(category)
    for photo in photos:
        if category == "text pages":
            yield composites.create_text_page(random, random.choice([(1920, 1080), (800, 1100), (512, 512)]))
        elif category == "screenshots":
            yield composites.create_screenshot(photo, random)[0]
        else:
            yield composites.create_grid([photo, *random.sample(photos, 3)], 2)[0]


def format_false_positives(p_values: list[float], fpr: float) -> str:
    """Return the count and the rate of `p_values` at or below `fpr`, and the rate's upper confidence bound."""
    count = sum(p_value <= fpr for p_value in p_values)
    return f"{count} ({count / len(p_values):.1e}, under {compute_binomial_interval(count, len(p_values))[1]:.1e})"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--concepts", type=int, default=10)
    arguments = parser.parse_args()

    categories: dict[str, Iterable[Tensor]] = {source.name: load_images(source) for source in arguments.sources}
    photos = [DecodedImage(x).to_pil() for x in next(iter(categories.values()))]
    categories["grey"] = [load_image(photo.convert("L")).pixels for photo in photos]
    categories |= {category: synthesize_images(category) for category in ("flat", "line art")}
    for category in COMPOSITE_WEIGHTS:
        categories[category] = (load_image(image).pixels for image in compose_images(category, photos))
    weights = {category: COMPOSITE_WEIGHTS.get(category, 1) for category in categories}
    registry = create_registry("image", arguments.concepts)

    p_values: dict[str, list[float]] = {category: [] for category in categories}
    for category, images in categories.items():
        key_count = math.ceil(arguments.trials * weights[category] / sum(weights.values()) / IMAGES_PER_CATEGORY)
        for pixels in track_progress(images, category):
            scans = ImageScans(pixels)  # they use no key, so all trials share them
            for _ in range(key_count):
                search = RegionSearch(registry.with_random_key().detector, [registry.codec], scans, max(FPRS))
                p_values[category].append(search.attribute(scans.rectangles)[0].p_value)
    p_values["all"] = [p_value for values in p_values.values() for p_value in values]
    rows = [[name, len(x), *(format_false_positives(x, fpr) for fpr in FPRS)] for name, x in p_values.items()]
    print(format_table(["images", "trials", *(f"false positives at fpr {fpr:g}" for fpr in FPRS)], rows))


if __name__ == "__main__":
    main()
