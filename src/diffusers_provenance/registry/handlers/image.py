"""Attributes images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from ...codecs import Decoder, ImageCodec, ImageScan
from ...codecs.ranking import rank_codewords_on_device
from ...core import DEFAULT_FPR, Attribution, Detector, merge_attributions
from ...core.errors import ErrorHandler, raise_error
from ...core.statistics import Alignments, Floats, normalize_logits
from ...media.image.batches import iter_image_batches
from ...media.image.channels import compute_displayed_pixels
from .base import EARLY_STOP_P_VALUE, ModalityHandler, OutputAnalysis
from .detection import detect_scan
from .image_scans import ImageScans
from .regions import FULL_VIEW_FRACTION, RegionSearch

_SEARCHED_FRAME_COUNT = 4


def _pool_scan(scan: ImageScan) -> ImageScan:
    """Return the scan of one item that is the sum of the frames of `scan`. Without evidence, one frame is searched."""
    frame_count = len(scan.logits)

    def search_with_pilot(_: tuple[int, ...], pilot: Floats) -> list[Alignments]:
        if scan.get_evidence is None:
            return scan.search_with_pilot((frame_count // 2,), pilot)
        indices = range(0, frame_count, math.ceil(frame_count / _SEARCHED_FRAME_COUNT))
        return [reduce(lambda x, y: x.add(y), map(scan.get_evidence, indices)).search(pilot)]

    logits = normalize_logits(scan.logits).sum(axis=0, keepdims=True)
    return ImageScan(logits, lambda _: scan.search((frame_count // 2,)), search_with_pilot=search_with_pilot)


class _LoadedImages:
    """Decoded images of one shape. All keys share their scans, unless one falls back to the CPU."""

    def __init__(self, channels: Tensor) -> None:
        self.channels, self.scans = channels, dict[torch.device, ImageScans]()

    def get_scans(self, device: torch.device) -> ImageScans:
        if device not in self.scans:
            self.scans = {device: ImageScans(compute_displayed_pixels(self.channels.to(device)))}
        return self.scans[device]


@dataclass(frozen=True)
class ImageHandler(ModalityHandler):
    """The attribution of images. It decodes the first frame, composited as a viewer displays it."""

    batch_ndim, batch_description = 4, "a batch of images is a list, or an array or tensor with 4 axes"
    has_gpu_batches = True

    codec: ImageCodec

    @override
    def load_source(self, source: Any, sampling_rate: int | None) -> _LoadedImages:
        if isinstance(source, _LoadedImages):
            return source
        (batch,) = iter_image_batches([source], self.device, raise_error)
        return _LoadedImages(batch.channels)

    @override
    def iter_batches(
        self, sources: Sequence[Any], sampling_rate: int | None, on_error: ErrorHandler
    ) -> Iterator[tuple[Sequence[int], Any]]:
        for batch in iter_image_batches(sources, self.device, on_error):
            yield batch.indices, _LoadedImages(batch.channels)

    @override
    def attribute(self, source: Any, fpr: float, sampling_rate: int | None) -> Attribution:
        return self.attribute_batch(self.load_source(source, None), fpr, None)[0]

    @override
    def attribute_batch(self, batch: Any, fpr: float, sampling_rate: int | None) -> list[Attribution]:
        try:
            return self.attribute_scans(batch.get_scans(self.device), fpr)
        except torch.OutOfMemoryError:
            if len(batch.channels) == 1:
                raise
        batch.scans.clear()
        halves = map(_LoadedImages, batch.channels.chunk(2))
        return [result for half in halves for result in self.attribute_batch(half, fpr, sampling_rate)]

    def attribute_scans(self, scans: ImageScans, fpr: float) -> list[Attribution]:
        """Attribute each image of `scans`, which are on the handler's device."""
        return RegionSearch(self._device_detector, self._list_decoders(), scans, fpr).attribute(scans.rectangles)

    def verify_pixels(self, pixels: Tensor, concepts: Sequence[Sequence[str]] | None = None) -> list[Attribution]:
        """Test each whole image with the codec, with a search unless a concept passes by a wide margin.

        With each image's `concepts`, the rest of the codebook is not scored. The p-values remain those of `attribute`.
        """
        scans, detector = ImageScans(pixels), self._device_detector
        if concepts is not None:
            detector = detector.with_candidates({name for names in concepts for name in names})
        return [
            merge_attributions([detection.result.apply_bonferroni(1 / FULL_VIEW_FRACTION)], DEFAULT_FPR)
            for scan in scans.iter_scans(self.codec, scans.list_full_crops())
            for detection in detect_scan(detector, scan, EARLY_STOP_P_VALUE)
        ]

    def attribute_frames(self, frames: Tensor, fpr: float) -> Attribution:
        """Attribute the frames `(count, 3, height, width)` of one video, by pooling their logits and their evidence."""
        results = []
        for decoder in self._list_decoders(is_slow_allowed=False):
            scan = _pool_scan(ImageScan.from_scan(decoder.scan(frames.to(self.device))))
            results.append(detect_scan(self._device_detector, scan, fpr)[0].result)
            if results[-1].concepts:
                break
        return merge_attributions(results, fpr)

    @override
    def analyze_output(self, source: Any, fpr: float, sampling_rate: int | None) -> OutputAnalysis:
        scans = self.load_source(source, None).get_scans(self.device)
        decoders = self._list_decoders(is_slow_allowed=False)
        search = RegionSearch(self._device_detector, decoders, scans, fpr)
        (result,), aligned_logits = search.attribute(scans.rectangles), np.zeros((len(decoders), self.codec.bit_count))
        for index, detection in search.full_views[0].detections.items():
            aligned_logits[index] = detection.get_aligned_logits(self.detector)
        full_scans = [next(scans.iter_scans(decoder, scans.list_full_crops())) for decoder in self._list_decoders()]
        logits, get_evidence = np.concatenate([scan.logits for scan in full_scans]), full_scans[0].get_evidence
        matches = [*result.concepts, *result.candidates[:1]]
        return OutputAnalysis(logits, aligned_logits, get_evidence(0) if get_evidence else None, matches)

    @cached_property
    def _device_detector(self) -> Detector:
        if self.device.type == "cpu":
            return self.detector
        return self.detector.with_ranking(partial(rank_codewords_on_device, self.device))

    def _list_decoders(self, is_slow_allowed: bool = True) -> list[Decoder]:
        return [self.codec, *(x for x in self.latent_decoders if is_slow_allowed or not x.is_slow)]
