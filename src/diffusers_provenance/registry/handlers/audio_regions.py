"""Tests spectrograms of any length in overlapping regions, which are decoded in batches of equal length."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...codecs import Decoder
from ...core import Attribution, Detector, Match, merge_attributions
from ...core.statistics import Floats
from .audio_detection import AudioDetection, detect_regions
from .spans import has_gap, merge_spans

REGION_STRIDE = 512  # frames; a multiple of the watermark's period, so that unedited audio needs no search
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 4, 64  # in regions; a CPU is fastest while a batch fits its cache


class Region(NamedTuple):
    """An excerpt `(frames, mels)` of a stream of the item at `item_index`, which is one of its `test_count` tests."""

    item_index: int
    start_frame: int
    test_count: int
    mel: Tensor


def split_regions(mel: Tensor, item_index: int = 0, stream_count: int = 1) -> Iterator[Region]:
    """Yield regions of one stream that overlap by half. The last one extends to the end."""
    starts = range(0, max(len(mel) - 2 * REGION_STRIDE, 0) + 1, REGION_STRIDE)
    for start in starts:
        end = None if start == starts[-1] else start + 2 * REGION_STRIDE
        # A region may wait for its batch, and a view would keep the entire stream in memory.
        yield Region(item_index, start, stream_count * len(starts), mel[start:end].clone())


def iter_detections(
    detector: Detector, codec: Decoder, regions: Iterable[Region], fpr: float
) -> Iterator[tuple[Region, AudioDetection]]:
    """Yield each region with the codec's direct test, at its fraction of `fpr`. The order may change."""

    def detect_batch(batch: list[Region]) -> Iterator[tuple[Region, AudioDetection]]:
        mels = torch.stack([region.mel for region in batch])[:, None]
        return zip(batch, detect_regions(detector, codec, mels, fpr / batch[0].test_count), strict=True)

    buckets = defaultdict[tuple[int, int], list[Region]](list)
    for region in regions:
        buckets[key := (len(region.mel), region.test_count)].append(region)
        if len(buckets[key]) == (_CPU_BATCH_SIZE if region.mel.is_cpu else _GPU_BATCH_SIZE):
            yield from detect_batch(buckets.pop(key))
    for batch in buckets.values():
        yield from detect_batch(batch)


@dataclass
class RegionResults:
    """Accumulates the results of one item's regions.

    Attributes:
        detector: The detector.
        latent_decoders: Those that run on a region that the codec's watermarks do not explain.
        fpr: The false-positive rate of the item.
    """

    detector: Detector
    latent_decoders: Sequence[Decoder]
    fpr: float
    _results: list[Attribution] = field(default_factory=list)
    _additional: list[Match] = field(default_factory=list)
    _scores: defaultdict[str, list[tuple[int, Floats]]] = field(default_factory=lambda: defaultdict(list))
    _frame_count: int = 0

    def add_region(self, region: Region, codec_detection: AudioDetection) -> None:
        """Complete the search of a region from `iter_detections`, and record its concepts with their frames."""
        self._frame_count = max(self._frame_count, region.start_frame + len(region.mel))
        for detection in self._search_region(region, codec_detection):
            self._results.append(detection.result.apply_bonferroni(region.test_count))
            self._additional += [match.apply_bonferroni(region.test_count) for match in detection.additional]
            for name, frame_scores in detection.locate_concepts().items():
                self._scores[name].append((region.start_frame, frame_scores))

    def build_attribution(self) -> Attribution:
        """Return the item's result, with each concept's spans."""
        result = merge_attributions(self._results, self.fpr, self._additional)
        spans = merge_spans({match.name: self._scores[match.name] for match in result.concepts}, self._frame_count)
        return replace(result, concepts=[replace(match, spans=spans[match.name]) for match in result.concepts])

    def _search_region(self, region: Region, codec_detection: AudioDetection) -> list[AudioDetection]:
        """Run the decoders and their searches, the cheapest first, until every frame is explained."""
        detections, mel, fpr = [codec_detection], region.mel[None, None], self.fpr / region.test_count

        def is_explained() -> bool:
            scores = [frames for detection in detections for frames in detection.locate_concepts().values()]
            return bool(scores) and not has_gap(np.any(scores, axis=0))

        def run_decoder(decoder: Decoder) -> bool:
            # A latent watermark is too weak to be dominant, so it suffices that it explains the frames.
            detections.extend(detect_regions(self.detector, decoder, mel, fpr))
            return bool(detections[-1].result.concepts) and is_explained()

        def run_search(detection: AudioDetection) -> bool:
            detection.search_best_alignments()
            # Additional concepts count only in a file that some test detects as marked.
            if detection.result.verdict != "not-found" or region.test_count > 1 or self.latent_decoders:
                detection.search_peaks()
            return detection.is_dominant() and is_explained()

        if codec_detection.is_dominant() and is_explained():
            return detections
        if any(run_decoder(decoder) for decoder in self.latent_decoders if not decoder.is_slow):
            return detections
        if any(map(run_search, detections)):
            return detections
        for decoder in self.latent_decoders:
            if decoder.is_slow and (run_decoder(decoder) or run_search(detections[-1])):
                break
        return detections
