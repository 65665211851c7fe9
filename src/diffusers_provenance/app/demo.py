"""Creates temporary registries, and example files for them."""

from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from ..core import Concept
from ..media.audio.spectrograms import SAMPLING_RATE
from ..quickstart.synthetic_audio import synthesize_audio
from ..quickstart.synthetic_images import STYLES
from ..registry import Registries, Registry
from .catalog import Catalog


def _create_image(style: str, random: np.random.Generator) -> Image.Image:
    canvas = 255 * STYLES[style](random).repeat(3, axis=0).repeat(3, axis=1)
    return Image.fromarray((canvas + random.normal(0, 5, (*canvas.shape[:2], 1))).clip(0, 255).astype(np.uint8))


def create_demo(directory: Path) -> tuple[Catalog, dict[str, Path]]:
    """Write the examples into `directory`, and return the registries and each example's path by its label."""
    concepts = [[Concept(name, "The demo", "CC0") for name in names] for names in (STYLES, ("harp", "drums"))]
    images = Registry.create(model_id="demo/images", concepts=concepts[0])
    music = Registry.create(modality="audio", model_id="demo/music", concepts=concepts[1])
    examples = {
        "A watermarked image": directory / "hills.png",
        "Another, cropped and recompressed": directory / "towers.jpg",
        "An image without a watermark": directory / "planets.png",
        "Audio with two watermarked parts": directory / "medley.wav",
    }
    marked_path, edited_path, unmarked_path, audio_path = examples.values()
    random, segments = np.random.default_rng(0), []
    images.mark(_create_image("hills", random), "hills").save(marked_path)
    images.mark(_create_image("towers", random), "towers").crop((20, 30, 270, 280)).save(edited_path, quality=80)
    _create_image("planets", random).save(unmarked_path)
    for style, seconds in (("harp", 9), ("organ", 6), ("drums", 9)):
        audio = synthesize_audio(style, random, seconds).astype(np.float32)
        segments.append(music.mark(audio, style, sampling_rate=SAMPLING_RATE) if style in music.codebook else audio)
    soundfile.write(audio_path, np.concatenate(segments), SAMPLING_RATE, subtype="FLOAT")
    return Catalog(Registries([images, music]), is_demo=True), examples
