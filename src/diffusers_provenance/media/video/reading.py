"""Samples the frames of a video file as a player displays them, with bounded time and memory."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import av

from ...core import PathLike, UnreadableFile
from ..audio.reading import MAX_SECONDS, AudioStream, Samples, load_streams, open_container
from ..containers.integrity import check_container
from ..image.reading import DecodedImage, load_image
from ..inputs import open_input

MAX_FRAME_PIXELS, MAX_FRAME_COUNT = 4096 * 4096, 1_000_000
MAX_DECODED_PIXELS = 40_000_000_000  # about 20,000 frames of 1080p
_DEFAULT_FRAME_RATE = 25


class VideoFrame(NamedTuple):
    """A sampled frame, and the interval in seconds that it represents."""

    start: float
    end: float
    image: DecodedImage


@dataclass(frozen=True)
class Video:
    """The index of a file's video stream, which `load_video` builds without decoding.

    Attributes:
        source: The file.
        width: The width of a frame in square pixels, before rotation.
        height: The height of a frame, before rotation.
        timestamps: The start of each frame and the end of the last one, in seconds.
        keyframe_indices: The packets at which decoding can start.
        max_seconds: The limit on the duration of the soundtrack.
    """

    source: Path | bytes = field(repr=False)
    width: int
    height: int
    timestamps: Sequence[float] = field(repr=False)
    keyframe_indices: Sequence[int] = field(repr=False)
    max_seconds: float = MAX_SECONDS

    @property
    def seconds(self) -> float:
        """The duration."""
        return self.timestamps[-1]

    @property
    def frame_count(self) -> int:
        """The number of frames."""
        return len(self.timestamps) - 1

    def iter_frames(self, count: int) -> Iterator[VideoFrame]:
        """Split the video into at most `count` intervals with equally many frames, and yield one frame of each.

        That is the interval's first keyframe, which decodes fastest and has the least distortion, or its middle frame.

        Raises:
            UnreadableFile: If the file is damaged, or its keyframes are too far apart for `MAX_DECODED_PIXELS`.
        """
        bounds = np.linspace(0, self.frame_count, min(count, self.frame_count) + 1).round().astype(int).tolist()
        intervals = defaultdict[int, dict[int, tuple[float, float]]](dict)  # by keyframe, and by offset from it
        for start, stop in pairwise(bounds):
            position = bisect_left(self.keyframe_indices, start)
            index = next((x for x in self.keyframe_indices[position : position + 1] if x < stop), (start + stop) // 2)
            keyframe = self.keyframe_indices[bisect_right(self.keyframe_indices, index) - 1]
            intervals[keyframe][index - keyframe] = self.timestamps[start], self.timestamps[stop]
        with open_container(self.source, "video") as container:
            if sum(max(offsets) + 1 for offsets in intervals.values()) * self.width * self.height > MAX_DECODED_PIXELS:
                raise UnreadableFile(f"it has too few keyframes; the limit is {MAX_DECODED_PIXELS:,} decoded pixels")
            stream, decoded_count = _get_video_stream(container), 0
            stream.codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # the size can change midstream
            packets, position = _iter_packets(stream), 0
            for keyframe, offsets in intervals.items():
                stop = keyframe + max(offsets) + 1
                group, position = islice(packets, keyframe - position, stop - position), stop
                for offset, frame in _select_frames(_decode_group(stream, group), list(offsets)):
                    decoded_count += 1
                    yield VideoFrame(*offsets[offset], self._convert_to_image(frame))
            if not decoded_count:
                raise UnreadableFile("it is truncated or damaged: no frame can be decoded")

    def load_preview(self) -> DecodedImage:
        """Decode the first frame."""
        (frame,) = self.iter_frames(1)
        return frame.image

    def _convert_to_image(self, frame: av.VideoFrame) -> DecodedImage:
        levels = frame.to_ndarray(format="rgb24", width=self.width, height=self.height, interpolation="BICUBIC")
        return load_image(np.rot90(levels, round(frame.rotation / 90)))


def load_video(source: PathLike | bytes | Video, *, max_seconds: float = MAX_SECONDS) -> Video:
    """Index the main video stream of a file. A `Video` is returned as it is.

    Args:
        source: A path or a file's bytes.
        max_seconds: The limit on the duration, which is measured and not read from the header.

    Raises:
        UnreadableFile: If the file is damaged, has no video stream, or is beyond a limit.
    """
    if isinstance(source, Video):
        return source
    source = source if isinstance(source, bytes) else Path(source)
    with open_container(source, "video") as container, open_input(source) as file:
        check_container(file, container.format.name, allow_truncated=True)
        stream = _get_video_stream(container)
        width = round(stream.codec_context.width * (stream.sample_aspect_ratio or 1))
        height = stream.codec_context.height
        if not 0 < width * height <= MAX_FRAME_PIXELS:
            raise UnreadableFile(f"a frame must have 1 to {MAX_FRAME_PIXELS:,} pixels, got {width} x {height}")
        period, times, keyframe_indices = 1 / float(stream.guessed_rate or _DEFAULT_FRAME_RATE), list[float](), []
        for index, packet in enumerate(_iter_packets(stream)):
            if index == MAX_FRAME_COUNT:
                raise UnreadableFile(f"it has more than the limit of {MAX_FRAME_COUNT:,} frames")
            if packet.is_keyframe:
                keyframe_indices.append(index)
            next_time = times[-1] + period if times else 0.0
            times.append(next_time if packet.pts is None else float(packet.pts * stream.time_base))
            _check_duration(times[-1] - times[0], max_seconds)
        if not times:
            raise UnreadableFile("it is truncated or damaged: its video stream has no keyframe")
    times.sort()
    timestamps = [time - times[0] for time in [*times, times[-1] + period]]
    return Video(source, width, height, timestamps, keyframe_indices, max_seconds)


def load_soundtrack(source: PathLike | bytes | Video) -> list[AudioStream]:
    """Return the audio streams of a video file, if it has any. Those of a `Video` are limited to its `max_seconds`."""
    file, max_seconds = (source.source, source.max_seconds) if isinstance(source, Video) else (source, MAX_SECONDS)
    with open_container(file if isinstance(file, bytes) else Path(file), "video") as container:
        has_audio = bool(container.streams.audio)
    streams = load_streams(file, allow_truncated=True) if has_audio else []
    return [limit_duration(stream, max_seconds) for stream in streams]


def limit_duration(stream: AudioStream, max_seconds: float) -> AudioStream:
    """Return a copy of `stream` whose `iter_chunks` raises `UnreadableFile` after `max_seconds` of decoded audio."""

    def iter_chunks() -> Iterator[Samples]:
        sample_count = 0
        for chunk in stream.iter_chunks():
            sample_count += chunk.shape[1]
            _check_duration(sample_count / stream.rate, max_seconds)
            yield chunk

    return replace(stream, iter_chunks=iter_chunks)


def list_video_streams(container: av.container.InputContainer) -> list[av.VideoStream]:
    """Return the video streams that FFmpeg can decode, without cover art."""
    return [x for x in container.streams.video if x.codec_context and not x.disposition & x.disposition.attached_pic]


def _get_video_stream(container: av.container.InputContainer) -> av.VideoStream:
    if not (streams := list_video_streams(container)):
        raise UnreadableFile("it has no video stream")
    return max(streams, key=lambda x: (bool(x.disposition & x.disposition.default), x.codec_context.width))


def _check_duration(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise UnreadableFile(f"it is longer than the limit of {max_seconds / 60:g} minutes")


def _iter_packets(stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield one packet for each frame, from the first keyframe on. A recording may start between two keyframes."""
    has_keyframe = False
    for packet in stream.container.demux(stream):
        has_keyframe |= packet.is_keyframe
        if has_keyframe and packet.size:
            yield packet


def _decode_group(stream: av.VideoStream, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
    """Decode consecutive packets, of which the first is a keyframe, and reset the decoder."""
    for packet in packets:
        yield from stream.decode(packet)
    yield from stream.decode(None)
    stream.codec_context.flush_buffers()


def _select_frames(frames: Iterator[av.VideoFrame], offsets: list[int]) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the frames at `offsets`. The last frame replaces the next offset if the decoder has dropped frames."""
    frame = None
    for offset, frame in enumerate(frames):
        if offsets and offset == offsets[0]:
            yield offsets.pop(0), frame
    if offsets and frame is not None:
        yield offsets[0], frame
