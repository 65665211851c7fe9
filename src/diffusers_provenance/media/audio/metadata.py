"""Reads the tags, chapters and cover art of an audio file, and reports what a copy of the file lacks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from tinytag import TinyTag, TinyTagException
lazy import av

from ..containers import get_chunk_warnings
from ..inputs import open_input
from .reading import AudioStream, open_container

_ENCODER_TAGS = {"encoder", "major_brand", "minor_version", "compatible_brands", "itunsmpb"}
# FFmpeg reads the first value of these or none, which would drop a second artist. From tinytag's name to FFmpeg's.
_LIST_TAGS = {"albumartist": "album_artist"} | {name: name for name in ("artist", "composer", "genre", "url")}


def read_tags(audio: AudioStream) -> dict[str, str]:
    """Return the tags to copy, with multiple values joined by semicolons."""
    tags = {name: text for name, text in audio.tags.items() if name.lower() not in _ENCODER_TAGS}
    if audio.source is not None:
        with open_input(audio.source) as file, suppress(TinyTagException):
            fields: dict[str, Any] = TinyTag.get(file_obj=file, duration=False).as_dict()
            for field, name in _LIST_TAGS.items():
                name = next((existing for existing in tags if existing.lower() == name), name)
                if len(values := fields.get(field, ())) > (name in tags):
                    tags[name] = ";".join(values)
    return tags


def _list_covers(container: av.container.InputContainer) -> list[av.VideoStream]:
    return [stream for stream in container.streams.video if stream.disposition & stream.disposition.attached_pic]


def copy_chapters_and_covers(
    audio: AudioStream, target: av.container.OutputContainer, with_covers: bool
) -> Iterator[av.Packet]:
    """Give `target` the chapters of `audio`'s file and a stream for each cover image, and yield the covers' packets."""
    if audio.source is None:
        return
    with open_container(audio.source) as container:
        target.set_chapters(container.chapters())
        covers = _list_covers(container) if with_covers else []
        # FFmpeg returns the covers' packets first, in order.
        for cover, packet in zip(covers, container.demux(covers), strict=False):
            if cover.codec_context.name in ("mjpeg", "png"):
                copy = target.add_stream_from_template(cover, opaque=True)
                copy.disposition = cover.disposition
                packet.stream, packet.pts, packet.dts = copy, 0, 0
                yield packet


def count_contents(audio: AudioStream) -> Counter[str]:
    """Count the items in `audio`'s file: each `cover`, each `chapter`, and the other streams by FFmpeg's type."""
    if audio.source is None:
        return Counter()
    with open_container(audio.source) as container:
        counts = Counter(stream.type for stream in container.streams)
        counts.update(cover=len(_list_covers(container)), chapter=len(container.chapters()))
        has_chapter_track = "mp4" in container.format.name and counts["chapter"] > 0
        return counts - Counter(video=counts["cover"], data=int(has_chapter_track))


def _iter_stream_warnings(audio: AudioStream, saved: AudioStream, has_siblings: bool) -> Iterator[str]:
    if audio.skipped_packets:
        yield "bytes that are damaged or are not audio were skipped, as a player does"
    if saved.rate != audio.rate:
        yield f"resampled from {audio.rate} to {saved.rate} Hz, which {saved.codec} needs"
    if saved.channels != audio.channels:
        yield f"mixed from {audio.channels} channels down to the {saved.channels} that {saved.codec} supports"
    # Muxers give a single stream a default language and title, which distinguish nothing.
    tags = (audio.stream_tags if has_siblings else {}) | read_tags(audio)
    saved_values = {*saved.tags.values(), *saved.stream_tags.values()}
    if dropped := sorted(name for name, text in tags.items() if text and text not in saved_values):
        yield f"the tags {', '.join(dropped)} were not kept"


def get_audio_conversion_warnings(streams: Sequence[AudioStream], saved_streams: Sequence[AudioStream]) -> list[str]:
    """Describe what a file contains that its saved copy does not. Each argument is a result of `load_streams`."""
    audio, saved, get_index = streams[0], saved_streams[0], attrgetter("stream_index")
    written = sorted(streams[: len(saved_streams)], key=get_index)
    pairs = zip(written, sorted(saved_streams, key=get_index), strict=False)
    messages = [message for pair in pairs for message in _iter_stream_warnings(*pair, len(saved_streams) > 1)]
    counts = count_contents(audio)
    for item, count in (counts - count_contents(saved)).items():
        stream_count = f"{count} of {counts[item]} {item} streams {'was' if count == 1 else 'were'}"
        messages.append({"cover": "cover art was", "chapter": "chapters were"}.get(item, stream_count) + " not kept")
    return list(dict.fromkeys(messages)) + get_chunk_warnings(audio.source, saved.source, audio.tags.values())
