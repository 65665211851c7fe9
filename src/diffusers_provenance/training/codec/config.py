"""The options of codec training."""

from dataclasses import MISSING, dataclass
from typing import Literal

from ..config import DirectoryConfig, option, runtime_option


@dataclass(kw_only=True)
class CodecConfig(DirectoryConfig):
    """Train a watermark pattern for each payload, and its decoder, so that they survive a given autoencoder.

    Each field is a keyword argument, and a flag of `train_codec.py`, whose `--help` describes it. Required are
    `vae`, `train_data_dir` and `output_dir`.

    Raises:
        ProvenanceError: A value is out of range, or the options contradict each other.

    Example:
        ```python
        config = CodecConfig(vae="stabilityai/sd-vae-ft-mse", train_data_dir="photos", output_dir="codec", psnr=40)
        ```
    """

    vae: str = runtime_option(MISSING, "an autoencoder, or a pipeline that has one: a directory or a Hub id")
    train_data_dir: str = runtime_option(MISSING, "a directory of unmarked images or audio files")
    modality: Literal["image", "audio"] = option("image", "the autoencoder's input")
    cache_dir: str | None = runtime_option(None, "cache directory for downloads")
    resolution: int = option(256, "side of a training image; the codec watermarks any size", minimum=32)
    psnr: float = option(37.0, "PSNR of watermarked images, in dB", minimum=20, maximum=60)
    num_validation_images: int = option(8, "images or audio files held out for the report", minimum=1)
