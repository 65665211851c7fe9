"""Attributes video files by pooling frames."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple, override

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import Attribution, ProvenanceError, merge_attributions
from ...core.errors import ErrorHandler
from ...media.media_types import detect_modality
from ...media.video.reading import Video, VideoFrame, load_video
from .batches import is_array
from .image import ImageHandler
from .image_files import ImageFileHandler

SAMPLED_FRAME_COUNT, MAX_POOLED_FRAME_COUNT = 64, 32
_MAX_SEGMENT_FRAME_COUNT = 8
_MAX_POOLED_PIXELS = 32 << 20  # 400 MB in float32
_THUMBNAIL_SIZE, _MIN_SHOT_CORRELATION = 16, 0.5  # of the thumbnails of consecutive samples
_SPAN_P_VALUE = 1e-3  # at which a segment is added to the spans of a concept that has passed elsewhere


class _SegmentResult(NamedTuple):
    start: float
    end: float
    result: Attribution


@dataclass(frozen=True)
class VideoHandler(ImageFileHandler):
    """The handler of an image registry. It adds video files to what `ImageHandler` attributes."""

    @override
    def iter_batches(
        self, sources: Sequence[Any], sampling_rate: int | None, on_error: ErrorHandler
    ) -> Iterator[tuple[Sequence[int], Any]]:
        if is_array(sources):
            yield from super().iter_batches(sources, sampling_rate, on_error)
            return
        images = list[int]()
        for index, source in enumerate(sources):
            try:
                if detect_modality(source) == "video":
                    yield [index], load_video(source)
                else:
                    images.append(index)
            except ProvenanceError as error:
                on_error(index, error)
        batches = super().iter_batches([sources[x] for x in images], None, lambda x, error: on_error(images[x], error))
        yield from (([images[position] for position in positions], batch) for positions, batch in batches)

    @override
    def attribute_batch(self, batch: Any, fpr: float, sampling_rate: int | None) -> list[Attribution]:
        if isinstance(batch, Video):
            return [self._attribute_video(batch, fpr)]
        return super().attribute_batch(batch, fpr, sampling_rate)

    @override
    def attribute(self, source: Any, fpr: float, sampling_rate: int | None) -> Attribution:
        if detect_modality(source) == "video":
            return self._attribute_video(load_video(source), fpr)
        return super().attribute(source, fpr, sampling_rate)

    def _attribute_video(self, video: Video, fpr: float) -> Attribution:
        """Test each segment, and then frames from the entire video.

        The segments share half of `fpr` in proportion to their frame counts, and the entire video gets the other half.
        The segmentation does not depend on the key.
        """
        frame_count, pixel_count = min(SAMPLED_FRAME_COUNT, video.frame_count), video.width * video.height
        stride = ceil(frame_count / limit_frame_count(MAX_POOLED_FRAME_COUNT, pixel_count))
        max_length = limit_frame_count(_MAX_SEGMENT_FRAME_COUNT, pixel_count)
        segments, pooled, index = list[_SegmentResult](), list[Tensor](), 0
        for frames in _split_segments(video.iter_frames(frame_count), max_length):
            pixels = [frame.image.pixels for frame in frames]
            result = attribute_pooled_frames(self, pixels, fpr, 2 * frame_count / len(frames))
            segments.append(_SegmentResult(frames[0].start, frames[-1].end, result))
            pooled += pixels[-index % stride :: stride]
            index += len(frames)
        results = [segment.result for segment in segments]
        if len(segments) > 1 and not all(result.concepts for result in results):
            results.append(attribute_pooled_frames(self, pooled, fpr, 2))
        result = merge_attributions(results, fpr)
        entire_span = ((0.0, round(video.seconds, 2)),)
        concepts = [replace(match, spans=_find_spans(match.name, segments) or entire_span) for match in result.concepts]
        return replace(result, concepts=concepts)


def attribute_pooled_frames(handler: ImageHandler, frames: list[Tensor], fpr: float, test_count: float) -> Attribution:
    """Test `frames` together, as one of `test_count` tests. Those whose shape is not the first one's are left out."""
    batch = torch.cat([frame for frame in frames if frame.shape == frames[0].shape])
    return handler.attribute_frames(batch, fpr / test_count).apply_bonferroni(test_count)


def limit_frame_count(frame_count: int, pixel_count: int) -> int:
    """Return at most `frame_count`, so that the frames of `pixel_count` pixels each fit in `_MAX_POOLED_PIXELS`."""
    return max(min(frame_count, _MAX_POOLED_PIXELS // pixel_count), 1)


def _split_segments(frames: Iterable[VideoFrame], max_length: int) -> Iterator[list[VideoFrame]]:
    """Group consecutive frames, and start a new group at each cut and after `max_length` frames."""
    segment, previous = list[VideoFrame](), torch.zeros(1)
    for frame in frames:
        thumbnail = F.adaptive_avg_pool2d(frame.image.pixels, _THUMBNAIL_SIZE)
        thumbnail = F.normalize((thumbnail - thumbnail.mean(dim=(2, 3), keepdim=True)).flatten(), dim=0)
        if segment and (len(segment) == max_length or thumbnail @ previous < _MIN_SHOT_CORRELATION):
            yield segment
            segment = []
        segment.append(frame)
        previous = thumbnail
    yield segment


def _find_spans(name: str, segments: Iterable[_SegmentResult]) -> tuple[tuple[float, float], ...]:
    """Return the intervals of the runs of segments that carry the concept `name`."""
    spans = list[tuple[float, float]]()
    for start, end, result in segments:
        if any(x.name == name and x.p_value <= _SPAN_P_VALUE for x in (*result.concepts, *result.candidates)):
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
    return tuple((round(start, 2), round(end, 2)) for start, end in spans)
