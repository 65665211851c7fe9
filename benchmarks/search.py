"""Attributes watermarked photographs after geometric edits and inside larger images, among 65,536 concepts.

python benchmarks/search.py PHOTOS MARKED_DIRECTORY [--rows "any angle" grid] [--stride 4]

MARKED_DIRECTORY keeps the watermarked files for later runs. To measure another release's files, mark them with that
release: photograph `i` gets the concept `c<i>` of `create_registry("image", seed=0)`, and the name `<i>.png`.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random

import composites
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from tools import create_registry, list_media_files

from diffusers_provenance import Registry
from diffusers_provenance.codecs.dsp.rectangles import count_shared_pixels, get_region_area
from diffusers_provenance.core.attribution import Region
from diffusers_provenance.evaluation.attacks.image import recompress

type Trial = tuple[Image.Image, dict[int, Region | None]]  # an upload, and each concept that it carries
MIN_IOU, LOGO_COUNT, BICUBIC = 0.7, 40, Image.Resampling.BICUBIC


def compute_psnr(first: Image.Image, second: Image.Image) -> float:
    return 10 * math.log10(255**2 / np.mean(np.square(np.asarray(first, float) - np.asarray(second, float))))


def compute_iou(first: Region, second: Region) -> float:
    shared = count_shared_pixels(first, second)
    return shared / (get_region_area(first) + get_region_area(second) - shared)


def crop_randomly(image: Image.Image, random: Random, area_fraction: float) -> Image.Image:
    width, height = (round(side * area_fraction**0.5) for side in image.size)
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def stretch_randomly(image: Image.Image, random: Random) -> Image.Image:
    factors = random.sample([1, random.choice([2 / 3, 4 / 3])], 2)
    return image.resize((round(image.width * factors[0]), round(image.height * factors[1])), BICUBIC)


EDITS: dict[str, Callable[[Image.Image, Random], Image.Image]] = {
    "unedited": lambda image, _: image,
    "7 degrees": lambda image, random: image.rotate(random.choice([-7, 7]), BICUBIC),
    "any angle": lambda image, random: image.rotate(random.uniform(0, 360), BICUBIC, expand=random.random() < 0.5),
    "straightened crop": lambda x, random: crop_randomly(x.rotate(random.uniform(-15, 15), BICUBIC), random, 0.5),
    "aspect ratio": stretch_randomly,
    "16% crop": partial(crop_randomly, area_fraction=0.16),
    "16% crop, JPEG 85": lambda image, random: recompress(crop_randomly(image, random, 0.16), "JPEG", 85),
    "thumbnail": lambda image, _: recompress(ImageOps.contain(image, (150, 150)), "JPEG", 80),
}


def draw_logo(random: Random) -> Image.Image:
    """Draw a flat polygon with a hole and a caption, on a transparent background."""
    logo, colour = Image.new("RGBA", (1600, 1600), (255, 255, 255, 0)), tuple(random.randrange(200) for _ in range(3))
    canvas = ImageDraw.Draw(logo)
    canvas.regular_polygon((800, 620, 380), random.randint(3, 8), random.randrange(90), fill=colour)
    canvas.ellipse((680, 500, 920, 740), fill="white")
    canvas.text((800, 1220), f"LOGO {random.randrange(100)}", colour, ImageFont.load_default(220), anchor="mm")
    return logo.resize((512, 512), Image.Resampling.LANCZOS)


class Trials:
    """Builds the uploads of each row."""

    def __init__(self, registry: Registry, files: list[Path], directory: Path, stride: int) -> None:
        self.registry, self.files, self.directory = registry, files, directory
        self.indices, self.psnrs = range(0, len(files), stride), list[float]()

    def load_original(self, index: int) -> Image.Image:
        return Image.open(self.files[index]).convert("RGB")

    def load_marked(self, index: int) -> Image.Image:
        if not (path := self.directory / f"{index}.png").exists():
            self.registry.mark(self.load_original(index), f"c{index}").save(path, compress_level=1)
        return Image.open(path).convert("RGB")

    def mark_image(self, image: Image.Image, index: int) -> Image.Image:
        self.psnrs.append(compute_psnr(image, marked := self.registry.mark(image, f"c{index}")))
        return marked

    def iter_edits(self, name: str, random: Random) -> Iterator[Trial]:
        for index in self.indices:
            if name == "unedited":
                self.psnrs.append(compute_psnr(self.load_original(index), self.load_marked(index)))
            yield EDITS[name](self.load_marked(index), random), {index: None}

    def iter_screenshots(self, random: Random) -> Iterator[Trial]:
        for index in self.indices:
            page, region = composites.create_screenshot(self.load_marked(index), random)
            yield page, {index: region}

    def iter_pastes(self, random: Random) -> Iterator[Trial]:
        for index in self.indices:
            image = self.load_marked(index)
            background = self.load_original((index + random.randrange(1, len(self.files))) % len(self.files))
            image = ImageOps.scale(image, math.sqrt(0.25 * math.prod(background.size) / math.prod(image.size)))
            collage, region = composites.paste_randomly(image, background, random)
            yield collage, {index: region}

    def iter_grids(self, column_count: int, random: Random) -> Iterator[Trial]:
        shuffled, cell_count = random.sample(self.indices, len(self.indices)), column_count**2
        for start in range(0, len(shuffled) - cell_count + 1, cell_count):
            indices = shuffled[start : start + cell_count]
            grid, regions = composites.create_grid(list(map(self.load_marked, indices)), column_count)
            yield grid, dict(zip(indices, regions, strict=True))

    def iter_small_originals(self, random: Random) -> Iterator[Trial]:
        for index in self.indices:
            marked = self.mark_image(ImageOps.contain(self.load_original(index), (128, 128)), index)
            yield recompress(marked, "JPEG", 90), {index: None}

    def iter_logos(self, colour: str, random: Random) -> Iterator[Trial]:
        for index in range(0, LOGO_COUNT, self.indices.step):
            logo = self.mark_image(draw_logo(random), index)
            yield (
                recompress(
                    Image.alpha_composite(Image.new("RGBA", logo.size, colour), logo).convert("RGB"), "JPEG", 75
                ),
                {index: None},
            )


def measure_row(registry: Registry, trials: Iterator[Trial]) -> str:
    total = correct = located = wrong = 0
    seconds = []
    for upload, expected in trials:
        start = time.process_time()
        regions = {int(match.name[1:]): match.regions for match in registry.attribute(upload).concepts}
        seconds.append(time.process_time() - start)
        total, correct = total + len(expected), correct + len(regions.keys() & expected.keys())
        wrong += len(regions.keys() - expected.keys())
        for index, region in expected.items():
            located += (
                len(found := regions.get(index, ())) == 1
                and compute_iou(found[0], region or (0, 0, *upload.size)) >= MIN_IOU
            )
    return f"{correct} of {total} correct, {located} located, {wrong} wrong, median {1000 * np.median(seconds):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("marked_directory", type=Path)
    parser.add_argument("--rows", nargs="+", default=[""], help="run the rows whose names contain one of these")
    parser.add_argument("--stride", type=int, default=1)
    arguments = parser.parse_args()

    arguments.marked_directory.mkdir(parents=True, exist_ok=True)
    registry, files = create_registry("image", seed=0), list_media_files(arguments.photos, "image")
    trials = Trials(registry, files, arguments.marked_directory, arguments.stride)
    rows: dict[str, Callable[[Random], Iterator[Trial]]] = {name: partial(trials.iter_edits, name) for name in EDITS}
    rows |= {"screenshot": trials.iter_screenshots, "pasted": trials.iter_pastes}
    rows |= {f"{count} x {count} grid": partial(trials.iter_grids, count) for count in (2, 3)}
    rows |= {"128 px original": trials.iter_small_originals}
    rows |= {f"logo on {colour}": partial(trials.iter_logos, colour) for colour in ("white", "#18181c")}
    for name, iter_trials in rows.items():
        if any(part in name for part in arguments.rows):
            trials.psnrs.clear()
            summary = measure_row(registry, iter_trials(Random(name)))
            psnr = f", PSNR {np.median(trials.psnrs):.1f} (minimum {min(trials.psnrs):.1f})" if trials.psnrs else ""
            print(f"{name}: {summary}{psnr}", flush=True)


if __name__ == "__main__":
    main()
