"""Decodes outputs into fingerprints, and attributed sources into queries, for each type of media."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
import torch

from ..core import Match, ProvenanceError
from ..media.audio.blocks import FRAMES_PER_SECOND, compute_stream_log_mel
from ..media.audio.reading import AudioStream, load_audio, load_streams
from ..media.image.reading import load_image
from ..media.media_types import detect_modality
from ..media.video.reading import load_video
from . import thumbnails
from .descriptors import Plane, View, compute_features
from .thumbnails import MAX_PART_COUNT, Thumbnail
lazy from ..registry.handlers import AudioStreams

type MediaKind = Literal["image", "audio", "video"]
type Query = Callable[[], list[list[View]]]  # computes the views of each part: an image, a frame or an excerpt
type QueryBuilder = Callable[[Match], list[list[Query]]]  # for each region or span, the queries to try in order

_LUMA_WEIGHTS = 255 * np.array([0.299, 0.587, 0.114], np.float32)
_MAX_LOGGED_FRAME_COUNT, _SAMPLED_FRAME_COUNT = 512, 20
_MAX_REPEATED_FRAME_DIFFERENCE = 0.15  # the relative distance between the features of two frames


def get_media_kind(output: Any, modality: str) -> MediaKind:
    """Return the type of one output of a registry of `modality`. A list of images, or 4 axes, is a video."""
    if modality == "audio":
        return "audio"
    is_video = isinstance(output, list | tuple) or getattr(output, "ndim", 0) == 4 or detect_modality(output) == "video"
    return "video" if is_video else "image"


def _load_luma(source: Any) -> Plane:
    pixels = load_image(source).composited_pixels[0].expand(3, -1, -1).numpy()
    return np.einsum("c,chw->hw", _LUMA_WEIGHTS, pixels)


def _load_log_mel(audio: AudioStream) -> Plane:
    with torch.autocast("cpu", enabled=False):
        return compute_stream_log_mel(audio).numpy()


def _select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _create_video_thumbnails(video: Any) -> list[Thumbnail]:
    """Return a thumbnail of each frame that differs from the last one kept."""
    if detect_modality(video) == "video":
        frames: Any = (frame.image for frame in load_video(video).iter_frames(_MAX_LOGGED_FRAME_COUNT))
    else:
        frames = _select_evenly(video, _MAX_LOGGED_FRAME_COUNT)
    distinct, previous = list[Thumbnail](), np.empty(0, np.float32)
    for frame in frames:
        features = compute_features(thumbnail := thumbnails.create_image_thumbnail(_load_luma(frame)))
        tolerance = _MAX_REPEATED_FRAME_DIFFERENCE * np.linalg.norm(features)
        if features.shape != previous.shape or np.linalg.norm(features - previous) > tolerance:
            distinct.append(thumbnail)
            previous = features
    if not distinct:
        raise ProvenanceError("a video must contain at least one frame")
    return distinct


def compute_fingerprint(output: Any, kind: MediaKind, sampling_rate: int | None) -> list[Thumbnail]:
    """Return the thumbnails to log for one output. Very short audio has none."""
    if kind == "audio":
        return thumbnails.create_audio_thumbnails(_load_log_mel(load_audio(output, sampling_rate)))
    if kind == "video":
        return _create_video_thumbnails(output)
    return [thumbnails.create_image_thumbnail(_load_luma(output))]


def _prepare_image_queries(source: Any) -> QueryBuilder:
    luma = _load_luma(source)
    entire_region = 0, 0, luma.shape[1], luma.shape[0]

    @cache
    def create_query(left: int, top: int, right: int, bottom: int) -> Query:
        pixels = luma[max(top, 0) : bottom, max(left, 0) : right]
        return lambda: [thumbnails.create_image_views(pixels)] if pixels.size else []

    # A region is an estimate, and may be only a part of an output that fills the image.
    return lambda match: [[create_query(*x), create_query(*entire_region)] for x in match.regions or [entire_region]]


def _prepare_video_queries(source: Any) -> QueryBuilder:
    frames = [
        (frame.start, frame.end, thumbnails.reduce_image(_load_luma(frame.image)))
        for frame in load_video(source).iter_frames(_SAMPLED_FRAME_COUNT)
    ]

    def create_query(start: float, end: float) -> Query:
        inside = [luma for first, last, luma in frames if start <= (first + last) / 2 <= end]
        return lambda: list(map(thumbnails.create_image_views, _select_evenly(inside, MAX_PART_COUNT)))

    return lambda match: [[create_query(*span)] for span in match.spans or [(0, frames[-1][1])]]


def _prepare_audio_queries(source: Any, sampling_rate: int | None) -> QueryBuilder:
    is_decoded = isinstance(source, AudioStreams)
    streams = source.streams if is_decoded else load_streams(source, sampling_rate, allow_truncated=True)
    log_mels = list(map(_load_log_mel, streams))

    def create_query(log_mel: Plane, span: tuple[float, float] | None) -> Query:
        frames = slice(*(round(seconds * FRAMES_PER_SECOND) for seconds in span)) if span else slice(None)
        return lambda: thumbnails.create_audio_views(log_mel[frames])

    return lambda match: [[create_query(log_mel, span) for log_mel in log_mels] for span in match.spans or [None]]


def prepare_queries(source: Any, modality: str, sampling_rate: int | None) -> QueryBuilder:
    """Decode an attributed `source` once, and return a function that builds the queries of one of its matches."""
    if modality == "audio":
        return _prepare_audio_queries(source, sampling_rate)
    return _prepare_video_queries(source) if detect_modality(source) == "video" else _prepare_image_queries(source)
