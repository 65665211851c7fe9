"""Builds the preview of an upload, with a labelled box for each region that carries a watermark."""

import base64
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch.nn.functional as F

from ..media.image.reading import DecodedImage
from ..media.image.writing import encode_pil_image
from .public_results import PublicResult, list_attributions

_THUMBNAIL_SIZE, _ANNOTATED_SIZE = 192, 960  # of the longer side, in pixels
_MIN_FULL_FRACTION = 0.95  # of each side: a region's edges are estimates
# A label's usual size on a narrow screen, as fractions of the preview's width.
_LABEL_WIDTH, _LABEL_HEIGHT = 0.3, 0.07


class Box(NamedTuple):
    """A region, in fractions of the preview's sides."""

    left: float
    top: float
    width: float
    height: float
    number: int  # of the concept among all of the file's concepts, from 1
    label: str
    label_row: int  # the number of rows by which the label is lowered, so that it covers no other


class Preview(NamedTuple):
    """A base64 JPEG with its EXIF orientation applied, and the boxes to draw on it."""

    jpeg: str
    aspect_ratio: float
    boxes: list[Box]


def _iter_boxes(result: PublicResult, width: int, height: int) -> Iterator[Box]:
    concepts = [concept for attribution in list_attributions(result) for concept in attribution["concepts"]]
    label_origins, label_height = list[tuple[int, float]](), _LABEL_HEIGHT * width

    def is_occupied(x: int, y: float) -> bool:
        return any(abs(x - a) < _LABEL_WIDTH * width and abs(y - b) < 0.99 * label_height for a, b in label_origins)

    for number, concept in enumerate(concepts, 1):
        if concept["spans"] and concept["spans"] != [[0, round(result["seconds"])]]:
            continue  # the previewed frame of the video may be outside the spans
        for left, top, right, bottom in concept["regions"]:
            left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
            size = (right - left) / width, (bottom - top) / height
            if 0 < min(size) < _MIN_FULL_FRACTION:
                row = next(row for row in count() if not is_occupied(left, top + row * label_height))
                label_origins.append((left, top + row * label_height))
                yield Box(left / width, top / height, *size, number, concept["display_name"] or concept["name"], row)


def create_preview(image: DecodedImage, result: PublicResult) -> Preview:
    """Downscale `image`, and locate the regions of `result` on it. A region that is the whole image gets no box."""
    pixels = image.composited_pixels
    height, width = pixels.shape[2:]
    boxes = list(_iter_boxes(result, width, height))
    scale = min((_ANNOTATED_SIZE if boxes else _THUMBNAIL_SIZE) / max(height, width), 1)
    pixels = F.adaptive_avg_pool2d(pixels, (max(round(scale * height), 1), max(round(scale * width), 1)))
    jpeg = encode_pil_image(DecodedImage(pixels).to_pil(), "JPEG", quality=85)
    return Preview(base64.b64encode(jpeg).decode(), width / height, boxes)
