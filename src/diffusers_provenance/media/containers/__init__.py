"""Lists, copies and compares the chunks, segments, boxes and tag frames that Pillow and FFmpeg do not pass on.

A file's inventory omits its encoded content, data derived from that content, and metadata that is compared by value
elsewhere. Everything else is listed, so a chunk of an unknown type is reported when the output lacks it.

To support a container format, write a generator of its `Chunk`s and add it to `_CONTAINERS`.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..inputs import open_input
from . import id3, iff, images, mp4, png
from .chunks import MANIFEST, Chunk, read_at

_Source = Path | bytes | None


class _Container(NamedTuple):
    signature: bytes  # a regular expression for the first 12 bytes
    iter_chunks: Callable[[BinaryIO], Iterator[Chunk]]
    inserters: Mapping[str, Callable[[BinaryIO, bytes], object]] = {}  # by the first word of `Chunk.label`


_CONTAINERS = (
    _Container(png.SIGNATURE, png.iter_png_chunks, {"PNG": png.insert_png_chunks}),
    _Container(rb"\xff\xd8", images.iter_jpeg_segments, {"JPEG": images.insert_jpeg_segments}),
    _Container(rb"GIF8", images.iter_gif_extensions, {"GIF": images.insert_gif_extensions}),
    _Container(rb"RIFF....WEBP", images.iter_webp_chunks),
    _Container(rb"II[*+]\0|MM\0[*+]", images.iter_tiff_tags),
    _Container(rb"....ftyp", mp4.iter_mp4_boxes, {"MP4": mp4.insert_mp4_items}),
    _Container(rb".{8}WAVE", iff.WAV.iter_chunks, {"WAV": iff.append_chunks}),
    _Container(rb".{8}AIF[FC]", iff.AIFF.iter_chunks, {"AIFF": iff.append_chunks, "ID3": iff.insert_aiff_frames}),
    _Container(rb"caff", iff.CAF.iter_chunks),
    _Container(rb"fLaC", id3.iter_stream_chunks, {"FLAC": id3.insert_flac_blocks}),
    _Container(rb"ID3", id3.iter_stream_chunks, {"ID3": id3.insert_id3_frames}),
    _Container(rb"", id3.iter_stream_chunks),
)


def _find_container(file: BinaryIO) -> _Container:
    header = read_at(file, 0, 12)
    return next(container for container in _CONTAINERS if re.match(container.signature, header, re.DOTALL))


def list_chunks(source: _Source) -> list[Chunk]:
    """Return the inventory of a file that its decoder has accepted, or an empty list for `None`."""
    if source is None:
        return []
    with open_input(source) as file:
        return list(_find_container(file).iter_chunks(file))


def _iter_missing(chunks: Iterable[Chunk], saved_chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    saved_labels = Counter(chunk.label for chunk in saved_chunks)
    for chunk in chunks:
        saved_labels[chunk.label] -= 1
        if saved_labels[chunk.label] < 0:
            yield chunk


def copy_chunks(source: _Source, file: BinaryIO) -> None:
    """Add the copyable chunks of `source` to `file`, a newly encoded copy, as far as its format can store them.

    Positions in samples stay valid, because WAV, AIFF and FLAC are never resampled.
    """
    if chunks := list_chunks(source):
        container = _find_container(file)
        missing = list(_iter_missing(chunks, container.iter_chunks(file)))
        for format_name, insert in container.inserters.items():
            if data := b"".join(chunk.data for chunk in missing if chunk.label.startswith(format_name)):
                insert(file, data)


def get_chunk_warnings(source: _Source, saved: _Source, tags: Collection[str] = ()) -> list[str]:
    """Describe the chunks of `source` that its copy `saved` lacks.

    Args:
        source: The original file.
        saved: The copy.
        tags: The tag values of `source`. A chunk with such a value is compared as a tag instead.
    """
    missing = _iter_missing(list_chunks(source), list_chunks(saved))
    labels = dict.fromkeys(chunk.label for chunk in missing if chunk.is_reported and chunk.text not in {"", *tags})
    # With the `c2pa` extra, the registry reports or re-signs the manifest.
    return [f"not kept: its {label}" for label in labels if label != MANIFEST.label or not find_spec("c2pa")]
