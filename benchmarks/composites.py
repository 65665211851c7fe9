"""Uploads that show images inside a larger one. Each also returns where the images are."""

from collections.abc import Sequence
from random import Random

from PIL import Image, ImageDraw, ImageFont, ImageOps

from diffusers_provenance.core.attribution import Region

_WORDS = ("the", "image", "of", "a", "model", "with", "watermark", "and", "results", "in", "training", "data", "2027")


def create_text_page(random: Random, size: tuple[int, int] = (1920, 1080)) -> Image.Image:
    """Draw a light or a dark web page, with a header, a sidebar and two columns of text."""
    background, panel, ink = random.choice([("white", "#dee1e6", "black"), ("#15202b", "#273340", "#e7e9ea")])
    page, (width, height), font_size = Image.new("RGB", size, background), size, random.randint(12, 22)
    canvas, font = ImageDraw.Draw(page), ImageFont.load_default(font_size)
    canvas.rectangle((0, 0, width, height // 12), panel)
    canvas.rectangle((0, 0, width // 10, height), panel)
    for left in (width // 8, width * 5 // 8):
        for top in range(height // 8, height * 7 // 8, font_size * 8 // 5):
            canvas.text((left, top), " ".join(random.choices(_WORDS, k=width // (9 * font_size))), ink, font)
    return page


def paste_randomly(image: Image.Image, background: Image.Image, random: Random) -> tuple[Image.Image, Region]:
    """Paste `image` at a random position in a copy of `background`."""
    left, top = random.randint(0, background.width - image.width), random.randint(0, background.height - image.height)
    (result := background.copy()).paste(image, (left, top))
    return result, (left, top, left + image.width, top + image.height)


def create_screenshot(image: Image.Image, random: Random) -> tuple[Image.Image, Region]:
    """Show `image`, with a long side of 512 to 700 pixels, on a page of 1920 x 1080."""
    return paste_randomly(ImageOps.contain(image, (random.randint(512, 700),) * 2), create_text_page(random), random)


def create_grid(images: Sequence[Image.Image], column_count: int, side: int = 512) -> tuple[Image.Image, list[Region]]:
    """Crop `images` to squares, and arrange them in rows without gaps."""
    grid = Image.new("RGB", (side * column_count, side * -(-len(images) // column_count)))
    corners = [(side * (index % column_count), side * (index // column_count)) for index in range(len(images))]
    for image, corner in zip(images, corners, strict=True):
        grid.paste(ImageOps.fit(image, (side, side)), corner)
    return grid, [(left, top, left + side, top + side) for left, top in corners]
