"""Saves a generated output with IPTC's `DigitalSourceType` and, given a signer, with Content Credentials."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core import CannotCarryMark, PathLike, ProvenanceError, create_temporary_path, replace_atomically
from ..credentials import Signer
from ..media.audio.reading import load_audio
from ..media.audio.writing import get_audio_format, write_audio
from ..media.image.reading import FORMATS, load_image
from ..media.image.writing import encode_image, get_image_format
from ..media.video.writing import write_video
from ..media.xmp import build_generated_xmp, insert_generated_xmp
from ..registry import Registry
from .fingerprints import MediaKind, get_media_kind

# The formats that can store XMP.
_SUFFIXES = {
    "image": [suffix for suffix, name in FORMATS.items() if name not in ("BMP", "GIF", "PPM")],
    "audio": [".wav", ".mp3", ".m4a"],
    "video": [".mp4"],
}


def _write_output(output: Any, kind: MediaKind, path: Path, rate: Any, output_id: str | None) -> None:
    if kind == "image":
        info = (image := load_image(output)).info | ({"output_id": output_id} if output_id else {})
        info["xmp"] = build_generated_xmp(info.pop("output_id", None), info.get("xmp"))
        path.write_bytes(encode_image(replace(image, info=info), get_image_format(path.suffix)))
        return
    if kind == "audio":
        write_audio(load_audio(output, rate), path, get_audio_format(path.suffix))
    elif rate is None:
        raise ProvenanceError("a video needs its frame_rate=")
    else:
        write_video(output, path, rate)
    insert_generated_xmp(path, output_id)


def save_output(
    output: Any,
    path: PathLike,
    registry: Registry,
    *,
    signer: Signer | None = None,
    output_id: str | None = None,
    sampling_rate: int | None = None,
    frame_rate: float | None = None,
) -> None:
    """Save one watermarked output, declared as AI-generated. The watermark is verified before `path` is replaced.

    Args:
        output: An image, audio, or a video as a list of frames or with 4 axes. Floating-point pixels are in [0, 1].
        path: The file, whose extension selects the format: PNG, JPEG, WebP, AVIF, HEIF or TIFF; WAV, MP3 or M4A; or
            MP4 for a video.
        registry: The registry that marked it.
        signer: If set, the file also gets a C2PA manifest with the detected concepts.
        output_id: Its id in an output log, to store in the file. A PIL image from a pipeline has its own.
        sampling_rate: The sampling rate of audio, in Hz.
        frame_rate: The frames per second of a video.

    Raises:
        CannotCarryMark: If no concept's watermark is detected in the encoded file.
        ProvenanceError: If `output` is invalid, a rate is missing, or the format cannot store the metadata.

    Example:
        ```python
        from diffusers_provenance import save_output

        save_output(registry.mark("photo.png", "ana"), "output.png", registry)
        ```
    """
    path, kind = Path(path), get_media_kind(output, registry.codebook.modality)
    if path.suffix.lower() not in _SUFFIXES[kind]:
        raise ProvenanceError(f"cannot save generated {kind} as {path.name}; use one of {', '.join(_SUFFIXES[kind])}")
    with create_temporary_path(path, path.suffix) as temporary_path:
        _write_output(output, kind, temporary_path, sampling_rate if kind == "audio" else frame_rate, output_id)
        if not (names := registry.attribute(temporary_path).embedded_names):
            raise CannotCarryMark(f"{path} was not written: the output is unmarked, or this format loses its watermark")
        if signer:
            signer.sign(temporary_path, path, registry.codebook, names)
        else:
            replace_atomically(temporary_path, path)
