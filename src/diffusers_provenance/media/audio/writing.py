"""Encodes audio to a file in chunks, with all the metadata that the format supports."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from operator import attrgetter, itemgetter
from pathlib import Path

import numpy as np
lazy import av
lazy import soundfile

from ...core import ProvenanceError, UnreadableFile
from ..containers import copy_chunks, list_chunks
from .metadata import copy_chapters_and_covers, read_tags
from .reading import AudioStream, Samples, load_streams


@dataclass(frozen=True)
class AudioFormat:
    """An output format, by FFmpeg's names for its muxer and encoder."""

    container: str
    codec: str
    bits_per_channel: int | None = None  # per second, for a lossy codec; close to its maximum quality
    has_covers: bool = False
    has_streams: bool = False  # whether it supports several audio streams


_VORBIS = AudioFormat("ogg", "vorbis", has_streams=True)
FORMATS = {
    **{f".{name}": AudioFormat(name, "pcm_le") for name in ("wav", "w64", "caf")},
    **dict.fromkeys((".aif", ".aiff", ".aifc"), AudioFormat("aiff", "pcm_be")),
    **dict.fromkeys((".m4a", ".m4b"), AudioFormat("mp4", "aac", 128_000, has_covers=True, has_streams=True)),
    **dict.fromkeys((".ogg", ".oga"), _VORBIS),
    ".flac": AudioFormat("flac", "flac", has_covers=True),
    ".mp3": AudioFormat("mp3", "libmp3lame", 128_000, has_covers=True),
    ".aac": AudioFormat("adts", "aac", 128_000),
    ".mka": AudioFormat("matroska", "flac", has_streams=True),
    ".au": AudioFormat("au", "pcm_be"),
    ".opus": AudioFormat("ogg", "libopus", 96_000, has_streams=True),
}
_ROUNDING_SECONDS = 0.002  # of resampling, and of Matroska's timestamps
_LAYOUTS = dict(enumerate(["mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1"], start=1))
_VORBIS_ORDER = {3: [0, 2, 1], 5: [0, 2, 1, 3, 4], 6: [0, 2, 1, 4, 5, 3], 7: [0, 2, 1, 5, 6, 4, 3]}
_VORBIS_ORDER[8] = [0, 2, 1, 6, 7, 4, 5, 3]
_VORBIS_TAGS = {name: name for name in ("title", "artist", "album", "date", "genre", "comment", "copyright", "license")}
_VORBIS_TAGS["track"] = "tracknumber"


def get_audio_format(suffix: str) -> AudioFormat:
    """Return the format for a file name extension, or raise `ProvenanceError` if it cannot be written."""
    if suffix.lower() not in FORMATS:
        suffixes = ", ".join(sorted(FORMATS))
        raise ProvenanceError(f"cannot write audio as {suffix!r}; name an output file with one of {suffixes}")
    return FORMATS[suffix.lower()]


def write_audio(audio: AudioStream, path: Path, format: AudioFormat, bit_rate: int | None = None) -> None:
    """Write a single stream. See `write_streams`."""
    write_streams([audio], path, format, bit_rate)


def write_streams(streams: Sequence[AudioStream], path: Path, format: AudioFormat, bit_rate: int | None = None) -> None:
    """Write `streams` in their source's stream order, and verify that `path` then contains all their samples.

    Args:
        streams: The audio, with the default stream first. Without `format.has_streams`, only that is written.
        path: The output file.
        format: A result of `get_audio_format`.
        bit_rate: Bits per second for a lossy codec; by default, close to its maximum quality.

    Raises:
        ProvenanceError: If the format cannot store the audio.
        OSError: If a write fails.
    """
    streams = sorted(streams, key=attrgetter("stream_index")) if format.has_streams else streams[:1]
    durations = [0.0] * len(streams)

    def measure_chunks(index: int) -> Iterator[Samples]:
        for chunk in streams[index].iter_chunks():
            durations[index] += chunk.shape[1] / streams[index].rate
            yield chunk

    measured = [replace(audio, iter_chunks=partial(measure_chunks, index)) for index, audio in enumerate(streams)]
    try:
        if format == _VORBIS and len(streams) == 1 and streams[0].codec != "opus":
            _write_vorbis(measured[0], path)
        else:
            _write_with_ffmpeg(measured, path, FORMATS[".opus"] if format == _VORBIS else format, bit_rate)
    except av.FFmpegError as error:
        description = " and ".join(f"{audio.channels} channels at {audio.rate} Hz" for audio in streams)
        raise ProvenanceError(f"cannot write {description} as {format.codec}: {error.strerror}") from None
    with path.open("r+b") as file:
        copy_chunks(streams[0].source, file)
    if any(durations):
        _verify_durations(path, durations)


def _probe_write_error(path: Path) -> None:
    """Raise the cause of a failed write, such as a full disk, which libsndfile discards, by writing once more."""
    with path.open("ab") as file:
        file.write(bytes(1 << 16))


def _verify_durations(path: Path, durations: Sequence[float]) -> None:
    try:
        saved = sorted(load_streams(path), key=attrgetter("stream_index"))
        saved_durations = [sum(chunk.shape[1] for chunk in audio.iter_chunks()) / audio.rate for audio in saved]
    except UnreadableFile:
        saved_durations = []
    pairs = zip_longest(saved_durations, durations, fillvalue=0.0)
    if any(actual < expected - _ROUNDING_SECONDS for actual, expected in pairs):
        _probe_write_error(path)
        raise ProvenanceError(f"the written file does not contain all {max(durations):.2f} s of the audio")


def _select_encoder(audio: AudioStream, format: AudioFormat) -> tuple[str, str | None]:
    """Return the encoder, and its sample format where there is a choice. Lossless formats keep the bit depth."""
    is_float = audio.codec.startswith("pcm_f")
    bits = 24 if is_float else max(audio.bits or 16, 16)
    if format.codec.startswith("pcm"):
        return f"pcm_{'f32' if is_float else f's{bits}'}{format.codec[-2:]}", None
    if format.codec == "flac":
        return "flac", "s16" if bits == 16 else "s32"
    if format.codec == "aac" and audio.codec == "alac":
        return "alac", "s16p" if bits == 16 else "s32p"
    return format.codec, None


def _select_rate(audio: AudioStream, format: AudioFormat) -> int:
    codec = _select_encoder(audio, format)[0]
    rates = [48_000] if codec == "libopus" else av.Codec(codec, "w").audio_rates or [audio.rate]
    return int(min((rate for rate in rates if rate >= audio.rate), default=max(rates)))


def _select_layout(audio: AudioStream, format: AudioFormat) -> str:
    if audio.layout and "channels" not in audio.layout and not format.bits_per_channel:
        return audio.layout
    return _LAYOUTS[audio.channels]


def _add_stream(
    container: av.container.OutputContainer, audio: AudioStream, format: AudioFormat, bit_rate: int | None
) -> av.AudioStream:
    (codec, sample_format), rate = _select_encoder(audio, format), _select_rate(audio, format)
    stream = container.add_stream(codec, rate=rate)
    context = stream.codec_context
    if codec == "libmp3lame":
        context.options = {"abr": "1"}  # at a constant rate, LAME 4 buffers more than FFmpeg can flush
    context.layout = "stereo" if codec == "libmp3lame" and audio.channels > 2 else _select_layout(audio, format)
    if sample_format:
        context.format = sample_format
    if format.bits_per_channel:
        channels = context.layout.nb_channels
        target_rate = max(format.bits_per_channel * channels, 0 if audio.bits else audio.bit_rate or 0)
        context.bit_rate = bit_rate or min(target_rate, 160_000 * channels, 4 * rate * channels)
    if format.has_streams:
        tags = read_tags(audio) if format.container == "ogg" else {}
        stream.metadata.update(_replace_surrogates(tags | audio.stream_tags))
        stream.disposition = av.stream.Disposition(audio.disposition)
    return stream


def _iter_frames(audio: AudioStream, layout: str, index: int) -> Iterator[tuple[float, int, av.AudioFrame | None]]:
    """Yield the start in seconds, `index` and each frame. The last frame is `None`, which flushes the encoder."""
    position = 0
    for chunk in audio.iter_chunks():
        frame = av.AudioFrame.from_ndarray(chunk.T.reshape(1, -1).copy(), "flt", layout)
        frame.sample_rate, frame.pts = audio.rate, position
        yield position / audio.rate, index, frame
        position += chunk.shape[1]
    yield position / audio.rate, index, None


def _write_with_ffmpeg(streams: Sequence[AudioStream], path: Path, format: AudioFormat, bit_rate: int | None) -> None:
    tags = read_tags(streams[0])
    options = {
        "wav": {"rf64": "auto", "write_bext": str(int("time_reference" in tags))},  # preserves a Broadcast Wave
        "aiff": {"write_id3v2": str(int(bool(tags or list_chunks(streams[0].source))))},
        "adts": {"write_id3v2": str(int(bool(tags)))},
        "mp4": {"movie_timescale": str(_select_rate(streams[0], format))},
    }.get(format.container, {})
    with path.open("w+b") as file, av.open(file, "w", format.container, container_options=options) as container:
        outputs = [_add_stream(container, audio, format, bit_rate) for audio in streams]
        timelines = [_iter_frames(audio, _select_layout(audio, format), index) for index, audio in enumerate(streams)]
        if format.container != "ogg":
            # Windows writes a WAV's tags in a code page that the file does not name, so their bytes are kept.
            container.metadata.update(tags if format.container == "wav" else _replace_surrogates(tags))
        container.mux(list(copy_chapters_and_covers(streams[0], container, format.has_covers)))
        for _, index, frame in heapq.merge(*timelines, key=itemgetter(0)):
            container.mux(_encode_frame(outputs[index], frame))


def _encode_frame(stream: av.AudioStream, frame: av.AudioFrame | None) -> list[av.Packet]:
    """Encode `frame`. Below 32 kHz, FFmpeg records only a part of LAME's delay, which would add silence."""
    packets = stream.encode(frame)
    for packet in packets[:1]:
        if stream.codec_context.name == "libmp3lame" and packet.pts < 0 and packet.has_sidedata("skip_samples"):
            skip = packet.get_sidedata("skip_samples")
            skip.update((-packet.pts).to_bytes(4, "little") + bytes(skip)[4:])
            packet.set_sidedata(skip)
    return list(packets)


def _replace_surrogates(tags: dict[str, str]) -> dict[str, str]:
    return {name: text.encode(errors="replace").decode() for name, text in tags.items()}


def _write_vorbis(audio: AudioStream, path: Path) -> None:
    """Write with libsndfile, because PyAV's wheels have no Vorbis encoder."""
    order = _VORBIS_ORDER.get(audio.channels, list(range(audio.channels)))
    try:
        with soundfile.SoundFile(path, "w", audio.rate, audio.channels, format="OGG", compression_level=0) as file:
            for name, text in _replace_surrogates(read_tags(audio)).items():
                if text and name.lower() in _VORBIS_TAGS:
                    setattr(file, _VORBIS_TAGS[name.lower()], text)
            for chunk in audio.iter_chunks():
                for part in np.array_split(chunk[order].T, chunk.shape[1] // 8192 + 1):  # large arrays crash libvorbis
                    file.write(part)
    except soundfile.LibsndfileError as error:
        _probe_write_error(path)
        raise ProvenanceError(f"cannot write {audio.channels} channels at {audio.rate} Hz as Vorbis: {error}") from None
