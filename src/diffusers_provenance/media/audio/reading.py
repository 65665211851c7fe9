"""Decodes audio from files and arrays in chunks, so that a long file is never entirely in memory."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy import av

from ...core import ProvenanceError, UnreadableFile
from ..containers.integrity import check_container
from ..inputs import describe_error, open_input

Samples = NDArray[np.float32]  # `(channels, length)`, with full scale at 1

MAX_SECONDS, MAX_CHANNELS, MAX_STREAMS = 4 * 3600, 8, 16
RATES = range(4000, 384_001)
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".ogv", ".avi", ".wmv", ".flv"}
VIDEO_SUFFIXES |= {".ts", ".mts", ".m2ts", ".mpg", ".mpeg"}
SUFFIXES = VIDEO_SUFFIXES | {".wav", ".w64", ".aif", ".aiff", ".aifc", ".au", ".caf", ".flac", ".wv", ".mka", ".weba"}
SUFFIXES |= {".mp3", ".mp2", ".m4a", ".m4b", ".aac", ".ac3", ".ogg", ".oga", ".opus", ".wma"}
# Only self-contained formats: FFmpeg would open every file or URL that a playlist names.
_DEMUXERS = "wav,w64,aiff,flac,mp3,mov,aac,ogg,matroska,au,caf,asf,wv,ac3,eac3,mpegts,mpeg,avi,flv"
_DEMUXER_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
# Seconds by which the decoded audio may be shorter than the header states, in formats where that shows damage.
_DURATION_TOLERANCES = {"flac": 0.0, "wv": 0.0, "mp3": 0.2, "asf": 0.5, "avi": 0.25}
# These demuxers resynchronise after damage without an error, which leaves a gap in the timestamps.
_RESYNCHRONISING_FORMATS, _MAX_GAP_SECONDS = ("mpegts", "mpeg", "asf", "flv"), 0.2
_CHUNK_LENGTH, _MAX_SKIPPED_FRACTION = 1 << 16, 0.1


@dataclass(frozen=True)
class AudioStream:
    """One audio stream. Each call of `iter_chunks` decodes it again, as arrays of shape `(channels, length)`."""

    rate: int
    channels: int
    iter_chunks: Callable[[], Iterator[Samples]]
    source: Path | bytes | None = None  # the file, whose cover art can be copied
    codec: str = "pcm_f32le"
    bits: int | None = None  # of a lossless codec's integer samples
    bit_rate: int | None = None
    layout: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    skipped_packets: set[int] = field(default_factory=set)  # undecodable packets, added by `iter_chunks`
    stream_index: int = 0  # in the container of `source`
    stream_tags: dict[str, str] = field(default_factory=dict)  # language and title
    disposition: int = 0  # FFmpeg's flags, such as "default" and "commentary"

    @classmethod
    def from_samples(cls, samples: Samples, rate: int) -> AudioStream:
        """Wrap an array of shape `(channels, length)`."""
        starts = range(0, samples.shape[1], _CHUNK_LENGTH)
        return cls(rate, len(samples), lambda: (samples[:, start : start + _CHUNK_LENGTH] for start in starts))

    def load_into_memory(self) -> AudioStream:
        """Return a copy without metadata that is decoded only once."""
        return AudioStream.from_samples(self.read_all(), self.rate)

    def read_all(self) -> Samples:
        """Decode the entire stream to `(channels, length)`."""
        return np.concatenate([np.zeros((self.channels, 0), np.float32), *self.iter_chunks()], axis=1)


def load_audio(
    source: object, sampling_rate: int | None = None, *, allow_truncated: bool = False, name: str | None = None
) -> AudioStream:
    """Return the default audio stream of `source`. See `load_streams`; `name` is prefixed to its read errors."""
    try:
        return load_streams(source, sampling_rate, allow_truncated=allow_truncated)[0]
    except UnreadableFile as error:
        raise UnreadableFile(f"{name}: {error}" if name else str(error)) from None


def load_streams(
    source: object, sampling_rate: int | None = None, *, allow_truncated: bool = False
) -> list[AudioStream]:
    """Return every audio stream that FFmpeg can decode, with the default stream first.

    Args:
        source: A path, a file's bytes, an `AudioStream`, or an array or tensor with 1 or 2 axes.
        sampling_rate: The rate of an array or tensor, in hertz.
        allow_truncated: Decode an unfinished Ogg or transport stream up to its end, instead of refusing it.

    Raises:
        UnreadableFile: If the file is damaged, unsupported or beyond a limit. `iter_chunks` may raise it too.
        ProvenanceError: If `source` has an unsupported type or shape, or lacks its `sampling_rate`.
    """
    if isinstance(source, AudioStream):
        return [source]
    if isinstance(source, np.ndarray | Tensor):
        return [_load_array(source, sampling_rate)]
    if not isinstance(source, str | os.PathLike | bytes):
        raise ProvenanceError(f"audio must be a path, bytes, an array or a tensor, got a {type(source).__name__}")
    source = source if isinstance(source, bytes) else Path(source)
    with open_container(source) as container, open_input(source) as file:
        check_container(file, container.format.name, allow_truncated)
        streams = [stream for stream in container.streams.audio if stream.codec_context and stream.codec_context.format]
        if not streams:
            raise UnreadableFile("it has no audio stream")
        if len(streams) > MAX_STREAMS:
            raise UnreadableFile(f"it has {len(streams)} audio streams; the limit is {MAX_STREAMS}")
        streams.sort(key=lambda stream: not stream.disposition & stream.disposition.default)
        return [_describe_stream(source, stream, allow_truncated) for stream in streams]


def _describe_stream(source: Path | bytes, stream: av.AudioStream, allow_truncated: bool) -> AudioStream:
    container, context, skipped_packets = stream.container, stream.codec_context, set[int]()
    _check_size(context.sample_rate, context.layout.nb_channels, (container.duration or 0) / 1e6)
    max_bits = 32 if "pcm_s32" in context.name else 24
    # MP4 calls a stream's title its name.
    stream_tags = {"title" if name == "name" else name.lower(): text for name, text in stream.metadata.items()}
    return AudioStream(
        rate=context.sample_rate,
        channels=context.layout.nb_channels,
        iter_chunks=partial(_decode_chunks, source, stream.index, skipped_packets, allow_truncated),
        source=source,
        codec=context.codec.canonical_name,
        bits=min(context.format.bits, max_bits) if "s" in context.format.name else None,
        bit_rate=context.bit_rate or container.bit_rate,
        layout=context.layout.name,
        tags=dict((stream if container.format.name == "ogg" else container).metadata),  # Ogg has only stream tags
        skipped_packets=skipped_packets,
        stream_index=stream.index,
        stream_tags={name: text for name in ("language", "title") if (text := stream_tags.get(name, "und")) != "und"},
        disposition=int(stream.disposition),
    )


def _open_demuxer(file: BinaryIO) -> av.container.InputContainer:
    try:
        return av.open(file, "r", container_options=_DEMUXER_OPTIONS)
    except av.ArgumentError:  # the demuxer is not on the whitelist
        raise UnreadableFile("its format is not supported; playlists and other lists of files are never read") from None
    except av.InvalidDataError, av.EOFError:
        raise UnreadableFile("it is truncated or damaged, or its format is not supported") from None


@contextmanager
def open_container(source: Path | bytes, kind: str = "audio") -> Iterator[av.container.InputContainer]:
    """Open `source` with FFmpeg. Read errors inside the `with` block become an `UnreadableFile` that names it."""
    try:
        with open_input(source) as file, _open_demuxer(file) as container:
            yield container
    except (av.FFmpegError, OSError, MemoryError, UnreadableFile) as error:
        name = "the bytes" if isinstance(source, bytes) else source
        raise UnreadableFile(f"cannot read {name} as {kind}: {describe_error(error)}") from None


def is_silent_video(path: Path) -> bool:
    """Return whether `path` has a video suffix and no audio stream. False if unreadable, so that it is reported."""
    if (suffix := path.suffix.lower()) not in VIDEO_SUFFIXES:
        return False
    try:
        with open_input(path) as file:
            if suffix in (".ts", ".mts") and (header := file.read(1024)) and b"\0" not in header:  # TypeScript source
                return True
        with open_container(path) as container:
            return not container.streams.audio
    except UnreadableFile, OSError:
        return False


def _check_size(rate: int, channels: int, seconds: float) -> None:
    if rate not in RATES or not 0 < channels <= MAX_CHANNELS:
        limits = f"{RATES[0]:,} to {RATES[-1]:,} Hz and {MAX_CHANNELS} channels"
        raise UnreadableFile(f"the audio has {channels} channels at {rate} Hz; the limits are {limits}")
    if seconds > MAX_SECONDS:
        raise UnreadableFile(f"the audio is longer than the limit of {MAX_SECONDS // 3600} hours")


def _check_samples(samples: Samples) -> Samples:
    if not np.abs(samples).max(initial=0) < 1e6:
        raise UnreadableFile("the audio contains NaN, or values far beyond the full scale of 1")
    return samples


def _decode_frames(stream: av.AudioStream, skipped_packets: set[int], allow_truncated: bool) -> Iterator[av.AudioFrame]:
    index, seconds, next_time, format_name = 0, 0.0, math.inf, stream.container.format.name
    if format_name in ("flac", "wv"):
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    for index, packet in enumerate(packets := stream.container.demux(stream)):
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            if allow_truncated and format_name == "mpegts" and seconds and not any(later.size for later in packets):
                break  # only the last packet is incomplete
            if format_name != "mp3" or not isinstance(error, av.InvalidDataError):
                raise UnreadableFile(f"it is truncated or damaged at {seconds:.1f} s, where decoding fails") from None
            skipped_packets.add(index)  # padding, an old tag or the join of two MP3 files, which players skip
            continue
        duration = sum(frame.samples / frame.sample_rate for frame in frames)
        if format_name in _RESYNCHRONISING_FORMATS and frames and frames[0].time is not None:
            if (gap := frames[0].time - next_time) > _MAX_GAP_SECONDS:
                raise UnreadableFile(f"it is damaged: {gap:.1f} s of audio are missing at {seconds:.1f} s")
            next_time = frames[0].time
        seconds, next_time = seconds + duration, next_time + duration
        yield from frames
    if len(skipped_packets) > _MAX_SKIPPED_FRACTION * index:
        raise UnreadableFile("too much of it is damaged")
    _check_duration(stream, seconds / (1 - _MAX_SKIPPED_FRACTION) if skipped_packets else seconds)


def _check_duration(stream: av.AudioStream, seconds: float) -> None:
    tolerance = _DURATION_TOLERANCES.get((container := stream.container).format.name)
    is_estimate = "bitrate" in str(container.duration_estimation_method).lower()
    is_shared = container.format.name == "asf" and len(container.streams) > 1  # ASF states one duration for all
    if tolerance is None or not stream.duration or is_estimate or is_shared:
        return
    if seconds < (expected := float(stream.duration * stream.time_base)) - tolerance - 1e-4:
        raise UnreadableFile(f"it is truncated or damaged: its header states {expected:.2f} s, but it ends sooner")


def _decode_chunks(source: Path | bytes, index: int, skipped: set[int], allow_truncated: bool) -> Iterator[Samples]:
    with open_container(source) as container:
        stream = container.streams[index]
        rate, layout, length = stream.codec_context.sample_rate, stream.codec_context.layout, 0
        # MP4 states its length, and its decoder runs on to the end of a frame.
        has_length = "mp4" in container.format.name and stream.duration
        end = round(stream.duration * stream.time_base * rate) if has_length else MAX_SECONDS * rate + _CHUNK_LENGTH
        # Packed, not planar: PyAV miscounts the planes of eight channels.
        converter = av.AudioResampler("flt", rate=rate, frame_size=_CHUNK_LENGTH)
        for frame in chain(_decode_frames(stream, skipped, allow_truncated), [None]):  # `None` flushes
            try:
                converted = converter.resample(frame)
            except ValueError:
                raise UnreadableFile("its rate or channels change within the stream") from None
            for chunk in converted:
                _check_size(rate, chunk.layout.nb_channels, (length + chunk.samples) / rate)
                if chunk.layout.nb_channels != layout.nb_channels:
                    raise UnreadableFile("its channels are not those that its header states")
                yield _check_samples(chunk.to_ndarray().reshape(-1, layout.nb_channels).T[:, : max(end - length, 0)])
                length += chunk.samples


def _is_channels_last(array: np.ndarray | Tensor) -> bool:
    return array.ndim == 2 and array.shape[0] > array.shape[1]


def _get_full_scale(array: np.ndarray) -> float:
    return 1.0 if array.dtype.kind == "f" else -float(np.iinfo(array.dtype).min)


def _convert_to_numpy(array: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(array, Tensor):
        return (array.float() if array.is_floating_point() else array).numpy(force=True)
    return array


def _load_array(source: np.ndarray | Tensor, rate: int | None) -> AudioStream:
    array = _convert_to_numpy(source)
    if rate is None:
        raise ProvenanceError("an array or a tensor needs its sampling_rate=")
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)):
        raise ProvenanceError(f"audio has 1 or 2 axes of floats, int16 or int32; got {array.shape} of {array.dtype}")
    array = np.atleast_2d(array.T if _is_channels_last(array) else array)
    _check_size(rate, len(array), array.shape[1] / max(rate, 1))
    samples = np.divide(array, _get_full_scale(array), dtype=np.float32)
    return AudioStream.from_samples(_check_samples(samples), int(rate))


def convert_to_source_type(samples: Samples, source: np.ndarray | Tensor) -> np.ndarray | Tensor:
    """Convert `(channels, length)` to the type, shape, dtype and device of `source`."""
    original = _convert_to_numpy(source)
    array: np.ndarray = (samples.T if _is_channels_last(original) else samples).reshape(original.shape)
    if (scale := _get_full_scale(original)) != 1:
        array = np.rint(array.astype(np.float64) * scale).clip(-scale, scale - 1)
    array = np.ascontiguousarray(array, original.dtype)
    return torch.from_numpy(array).to(source) if isinstance(source, Tensor) else array
