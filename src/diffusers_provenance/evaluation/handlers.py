"""The operations of evaluation that depend on the modality."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor

from ..core import create_temporary_path, replace_atomically, write_file
from ..media.audio.blocks import compute_stream_log_mel
from ..media.audio.reading import AudioStream, Samples, load_audio
from ..media.audio.spectrograms import SAMPLING_RATE
from ..media.audio.writing import FORMATS, write_audio
from ..media.image.reading import DecodedImage, load_image
from ..media.image.writing import encode_pil_image
from ..models.audio_autoencoders import MelAutoencoderAdapter, create_audio_autoencoder
from ..models.autoencoders import AutoencoderAdapter
from ..pipelines.serving.media_fields import find_sampling_rate
from . import audio_quality, quality
from .attacks import audio, autoencoders, image

type Attacks[T] = Mapping[str, Callable[[T], T]]

_GENERIC_IMAGE_PROMPTS = (
    "a lighthouse on a cliff",
    "portrait of an old man",
    "",
    "a bowl of fruit, oil painting",
    "a city street at night",
    "a fox in the snow",
    "a red bicycle",
    "mountains at sunrise",
    "pencil sketch of a teapot",
    "a kitchen with a wooden table",
)
_GENERIC_AUDIO_PROMPTS = ("a slow melody", "rain on a roof", "", "fast drums", "a crowd in a hall", "a low hum")


@dataclass(frozen=True, kw_only=True)
class EvaluationHandler[Decoded, AttackInput]:
    """How one modality is saved, loaded, attacked and measured.

    Attributes:
        suffix: The file extension of generated samples.
        convert_output: Maps one output of a pipeline, and that pipeline, to what `save_sample` takes.
        save_sample: Writes an image, or audio of any rate and channel count, to a path. An array is at 16 kHz.
        load_sample: Reads a file in the representation in which it is measured: pixels, or a log-mel spectrogram.
        compute_statistics: Summarises loaded samples, in `statistics_unit`.
        statistics_unit: The unit of those statistics.
        compute_distortion: Compares two loaded samples, in dB.
        distortion_name: The key of that value in a training report.
        load_file: Decodes a file into memory at its full resolution.
        compute_file_distortion: Compares an original file with its watermarked copy; each metric is in dB.
        to_attack_input: Converts the result of `load_file` to the type that attacks take.
        attacks: The standard attacks, by name.
        autoencoder_class: The adapter for the autoencoders of this modality that a learned codec is trained for.
        create_autoencoder: Wraps any autoencoder of this modality in its adapter.
        create_autoencoder_attacks: Returns attacks that are a round trip through an autoencoder.
        generic_prompts: Prompts that name no concept, and that are unrelated to any training data.
        crop_to_square: Crops and resizes a file to a side length; `None` if the modality has no pixels.
        feature_model: The name of fixed KID features; `None` if the user chooses an image model.
        has_dual_benchmark: Whether the Dual Attribution Benchmark applies.
    """

    suffix: str
    convert_output: Callable[[Any, object], Any] = lambda output, _: output
    save_sample: Callable[[Any, Path], None]
    load_sample: Callable[[Path], Tensor]
    compute_statistics: Callable[[Sequence[Tensor]], dict[str, float]]
    statistics_unit: str
    compute_distortion: Callable[[Tensor, Tensor], float]
    distortion_name: str
    load_file: Callable[[Path], Decoded]
    compute_file_distortion: Callable[[Path | Decoded, Path | Decoded], dict[str, float]]
    to_attack_input: Callable[[Decoded], AttackInput]
    attacks: Attacks[AttackInput]
    autoencoder_class: type[AutoencoderAdapter]
    create_autoencoder: Callable[[Any], AutoencoderAdapter]
    create_autoencoder_attacks: Callable[[AutoencoderAdapter], Attacks[AttackInput]]
    generic_prompts: Sequence[str]
    crop_to_square: Callable[[Path, int], Image.Image] | None = None
    feature_model: str | None = None
    has_dual_benchmark: bool = False


def _composite_to_rgb(source: Path | DecodedImage) -> Image.Image:
    return DecodedImage(load_image(source).composited_pixels).to_pil().convert("RGB")


def _compute_image_distortion(*images: Path | DecodedImage) -> dict[str, float]:
    return {"PSNR": float(quality.compute_psnr(*(load_image(source).composited_pixels for source in images)))}


def _save_waveform(source: AudioStream | Samples, path: Path) -> None:
    waveform = (audio := load_audio(source, SAMPLING_RATE)).read_all()
    waveform = waveform / max(1.0, float(abs(waveform).max()))  # a decoder or Griffin-Lim can exceed full scale
    stream = replace(AudioStream.from_samples(waveform, audio.rate), codec="pcm_s16le", bits=16)
    with create_temporary_path(path) as temporary_path:
        write_audio(stream, temporary_path, FORMATS[".wav"])
        replace_atomically(temporary_path, path)


EVALUATION_HANDLERS: dict[str, EvaluationHandler[Any, Any]] = {
    "image": EvaluationHandler[DecodedImage, Image.Image](
        suffix=".png",
        save_sample=lambda output, path: write_file(path, encode_pil_image(output)),
        load_sample=lambda path: load_image(path).pixels[0],
        compute_statistics=quality.compute_image_statistics,
        statistics_unit="8-bit levels",
        compute_distortion=lambda x, y: float(quality.compute_psnr(x, y)),
        distortion_name="psnr",
        load_file=load_image,
        compute_file_distortion=_compute_image_distortion,
        to_attack_input=_composite_to_rgb,
        attacks=image.IMAGE_ATTACKS,
        autoencoder_class=AutoencoderAdapter,
        create_autoencoder=AutoencoderAdapter,
        create_autoencoder_attacks=image.create_autoencoder_attacks,
        generic_prompts=_GENERIC_IMAGE_PROMPTS,
        crop_to_square=lambda path, side: ImageOps.fit(_composite_to_rgb(path), (side, side)),
    ),
    "audio": EvaluationHandler[AudioStream, AudioStream](
        suffix=".wav",
        convert_output=lambda output, pipeline: load_audio(output, find_sampling_rate(pipeline, {})),
        save_sample=_save_waveform,
        load_sample=lambda path: compute_stream_log_mel(load_audio(path))[None],
        compute_statistics=audio_quality.compute_mel_statistics,
        statistics_unit="dB",
        compute_distortion=audio_quality.compute_mel_distortion,
        distortion_name="mel change",
        load_file=lambda path: load_audio(path).load_into_memory(),
        compute_file_distortion=audio_quality.compute_audio_distortion,
        to_attack_input=lambda stream: stream,
        attacks=audio.AUDIO_ATTACKS,
        autoencoder_class=MelAutoencoderAdapter,
        create_autoencoder=create_audio_autoencoder,
        create_autoencoder_attacks=autoencoders.create_audio_attacks,
        generic_prompts=_GENERIC_AUDIO_PROMPTS,
        feature_model=quality.BAND_STATISTICS,
        has_dual_benchmark=True,
    ),
}
