"""How the files of each modality are recognised, compared and used as training data."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from ..core import UnreadableFile
from .audio.reading import SUFFIXES as AUDIO_SUFFIXES
from .audio.reading import VIDEO_SUFFIXES, is_silent_video, open_container
from .audio.writing import AudioFormat, get_audio_format
from .content import hash_pixels, hash_samples, have_same_pixels, have_same_samples
from .dataset.concept_dataset import AudioDataset, ConceptDataset, ImageDataset
from .image.reading import FORMATS
from .image.writing import get_image_format
from .inputs import open_input
from .video.reading import Video, list_video_streams

# An audio registry also reads the soundtrack of a video, so the suffixes of audio include those of video.
SUFFIXES: dict[str, Collection[str]] = {"image": FORMATS, "audio": AUDIO_SUFFIXES, "video": VIDEO_SUFFIXES}


def _is_unreadable_entry(path: Path) -> bool:
    """Return whether `path` is a broken link, a special file or inaccessible."""
    try:
        if path.is_dir():
            path.iterdir()
            return False
        path.lstat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return not path.is_file()


@dataclass(frozen=True)
class MediaType:
    """The file operations of one modality.

    Attributes:
        suffixes: The readable file name extensions, in lower case.
        get_output_format: Returns the format for a suffix, or raises `ProvenanceError` if it cannot be written.
        hash_content: Returns the SHA-256 of a file's decoded content, regardless of its container and metadata.
        have_same_content: Returns whether two files decode to the same content, up to rounding.
        dataset_class: Serves such files as training tensors.
        lacks_content: Returns whether a file is of another type despite its suffix.
    """

    suffixes: Collection[str]
    get_output_format: Callable[[str], str | AudioFormat]
    hash_content: Callable[[Path], str]
    have_same_content: Callable[[Path, Path], bool]
    dataset_class: type[ConceptDataset]
    lacks_content: Callable[[Path], bool] = lambda _: False

    @property
    def plural(self) -> str:
        """The noun for several such files, in messages."""
        return self.dataset_class.plural

    def matches(self, path: Path) -> bool:
        """Return whether `path` is to be read as this type. An unreadable entry matches, so that it is reported."""
        return not self.lacks_content(path) if path.suffix.lower() in self.suffixes else _is_unreadable_entry(path)


MEDIA_TYPES = {
    "image": MediaType(FORMATS, get_image_format, hash_pixels, have_same_pixels, ImageDataset),
    "audio": MediaType(
        AUDIO_SUFFIXES, get_audio_format, hash_samples, have_same_samples, AudioDataset, is_silent_video
    ),
}


def detect_modality(source: object) -> str | None:
    """Classify a file by its suffix if that is an image's or only used for audio, and otherwise by its content.

    Returns:
        `"image"`, `"audio"` or `"video"`. `None` if `source` is none of these, or is not a path, bytes or a `Video`.
    """
    if isinstance(source, Video):
        return "video"
    if isinstance(source, bytes):
        return _probe_modality(source)
    if not isinstance(source, str | os.PathLike):
        return None
    if (suffix := (path := Path(source)).suffix.lower()) in VIDEO_SUFFIXES:
        return _probe_modality(path) or "video"  # a damaged file, whose reader names the cause
    return next((modality for modality in MEDIA_TYPES if suffix in SUFFIXES[modality]), None) or _probe_modality(path)


def is_video_file(path: Path) -> bool:
    """Return whether a directory scan reads `path` as a video. A damaged one is read, so that it is reported."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        return False
    modality = _probe_modality(path)
    return modality == "video" or (modality is None and not is_silent_video(path))  # which also detects TypeScript


def _probe_modality(source: Path | bytes) -> str | None:
    try:  # first, because FFmpeg takes HEIF and AVIF images for videos
        with open_input(source) as file, Image.open(file, formats=sorted(set(FORMATS.values()))):
            return "image"
    except UnidentifiedImageError:
        pass
    except Image.DecompressionBombError, Image.DecompressionBombWarning, ValueError:
        return "image"
    except OSError:
        return None
    try:
        with open_container(source) as container:
            return "video" if list_video_streams(container) else "audio" if container.streams.audio else None
    except UnreadableFile:
        return None
