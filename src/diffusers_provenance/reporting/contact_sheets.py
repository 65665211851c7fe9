"""Contact sheets: grids of samples, with a caption for each row."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
lazy from matplotlib import colormaps

from ..core import write_file
from ..media.audio.spectrograms import normalize_loudness
from ..media.image.reading import DecodedImage
from ..media.image.writing import encode_pil_image

MAX_ROWS, MAX_COLUMNS = 40, 10
_CELL_SIZE, _CELL_GAP, _CAPTION_WIDTH = 96, 3, 190


def _render_spectrogram(mel: Tensor) -> Image.Image:
    levels = (normalize_loudness(mel)[0].T.flip(0) + 9) / 10
    return Image.fromarray(colormaps["magma"](levels.numpy(), bytes=True)[..., :3])


_RENDERERS = {"image": lambda pixels: DecodedImage(pixels[None]).to_pil(), "audio": _render_spectrogram}


def save_contact_sheet(rows: Sequence[tuple[str, Sequence[Tensor]]], path: Path, modality: str = "image") -> None:
    """Write the result of `render_contact_sheet` to `path`."""
    write_file(path, render_contact_sheet(rows, modality))


def render_contact_sheet(rows: Sequence[tuple[str, Sequence[Tensor]]], modality: str = "image") -> bytes:
    """Render a PNG file. Small images are enlarged without interpolation, so that artefacts stay visible.

    Args:
        rows: Pairs of a caption and samples, which are truncated to `MAX_ROWS` and `MAX_COLUMNS`.
        modality: Whether the samples are images in [0, 1], or log-mel spectrograms, which need Matplotlib.
    """
    rows = [(caption, samples[:MAX_COLUMNS]) for caption, samples in rows[:MAX_ROWS]]
    stride, column_count = _CELL_SIZE + _CELL_GAP, max(len(samples) for _, samples in rows)
    sheet = Image.new("RGB", (_CAPTION_WIDTH + column_count * stride, len(rows) * stride + _CELL_GAP), "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for row, (caption, samples) in enumerate(rows):
        lines = [line if len(line) <= 22 else line[:20] + "..." for line in caption.split("\n")]
        canvas.multiline_text((8, row * stride + stride // 2), "\n".join(lines), fill="black", font=font, anchor="lm")
        for column, image in enumerate(map(_RENDERERS[modality], samples)):
            method = Image.Resampling.NEAREST if max(image.size) <= _CELL_SIZE else Image.Resampling.LANCZOS
            offset = _CAPTION_WIDTH + column * stride, _CELL_GAP + row * stride
            sheet.paste(image.resize((_CELL_SIZE, _CELL_SIZE), method), offset)
    return encode_pil_image(sheet)
