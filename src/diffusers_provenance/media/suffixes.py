"""Chooses a file name extension for content that has no name."""

import io
from contextlib import suppress

from PIL import Image

from .audio.reading import open_container
from .image.reading import FORMATS
from .video.reading import list_video_streams

_IMAGE_SUFFIXES = {format: suffix for suffix, format in reversed(FORMATS.items())} | {"MPO": ".jpg"}
# By FFmpeg's name of the demuxer, if that is not the extension.
_AUDIO_SUFFIXES = {"mov": ".m4a", "matroska": ".mka", "asf": ".wma"}
_VIDEO_SUFFIXES = {"mov": ".mp4", "matroska": ".mkv", "asf": ".wmv", "ogg": ".ogv", "mpegts": ".ts"}


def detect_suffix(content: bytes) -> str:
    """Return the usual extension of the format of `content`, or an empty string if it is not a supported one.

    It never raises, whatever a parser does with a damaged header. Reading the content will name the cause.
    """
    with suppress(Exception), Image.open(io.BytesIO(content), formats=sorted(set(FORMATS.values()))) as image:
        return _IMAGE_SUFFIXES[str(image.format)]
    with suppress(Exception), open_container(content) as container:
        demuxer = container.format.name.partition(",")[0]
        if demuxer == "ogg" and any(stream.codec_context.name == "opus" for stream in container.streams.audio):
            return ".opus"
        return (_VIDEO_SUFFIXES if list_video_streams(container) else _AUDIO_SUFFIXES).get(demuxer, f".{demuxer}")
    return ""
