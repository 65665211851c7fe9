"""What every decoder detects in rectangles of a batch of images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...codecs import Decoder
from ...codecs.dsp.presence import find_boxes
from ...core import Attribution, Detector, merge_attributions
from ...core.attribution import Region
from .detection import Detection, assess_detections, detect_scan, measure_presence, search_peaks
from .image_scans import Crop, ImageScans

# A latent model's output has sides that are multiples of this, and an echo in it would have a higher z-score.
_LATENT_SIDE_MULTIPLE, _MAX_ABSENT_MODEL_Z = 8, 2.0


@dataclass(frozen=True, eq=False)
class View:
    """The test of one crop.

    Attributes:
        crop: The rectangle.
        detections: Those of the decoders that ran, by the decoder's index. A dominant watermark stops the others.
        result: The result, corrected for the number of tests.
        names: The concepts that pass.
        is_unedited: Whether one watermark fills the view, in its original geometry.
    """

    crop: Crop
    detections: dict[int, Detection]
    result: Attribution
    names: list[str]
    is_unedited: bool

    @property
    def is_explained(self) -> bool:
        """Whether the detected concepts account for the strength of the model's watermark."""
        return any(detection.is_explained for detection in self.detections.values())

    @property
    def has_unexplained_model(self) -> bool:
        """Whether the model's watermark is present, and probably that of further concepts too."""
        return self.result.verdict != "not-found" and not self.is_explained

    def get_p_value(self, name: str) -> float:
        """Return the p-value of a concept that passes."""
        return self.result.concepts[self.names.index(name)].p_value


class _ViewGroup:
    """Tests `crops` of one size, each at the false-positive rate `rate`."""

    def __init__(self, detector: Detector, scans: ImageScans, crops: Sequence[Crop], rate: float) -> None:
        self._detector, self._scans, self._crops, self._rate = detector, scans, crops, rate
        self._detections = [dict[int, Detection]() for _ in crops]
        self._pending = list(range(len(crops)))

    def create_views(self, decoders: Sequence[Decoder], test_count: float) -> list[View]:
        if len(decoders) > 1 and not any(side % _LATENT_SIDE_MULTIPLE for side in self._crops[0].size):
            self._accept_latent_samples(decoders)
        partial = [list[Detection]() for _ in self._crops]
        for index, decoder in enumerate(decoders):
            for position, detection in self._detect_crops(decoder, self._pending, is_searched=True).items():
                self._detections[position][index] = detection
                if detection.is_dominant or detection.is_unedited:
                    self._pending.remove(position)
                elif not (decoder.is_slow and detection.names):
                    partial[position].append(detection)
        # Without the model's watermark, no further concept could pass.
        is_marked = (any(x.result.verdict != "not-found" for x in item.values()) for item in self._detections)
        if searched := [x for item, flag in zip(partial, is_marked, strict=True) if flag for x in item]:
            search_peaks(self._detector, searched, self._rate)
        return [self._create_view(*item, test_count) for item in zip(self._crops, self._detections, strict=True)]

    def _accept_latent_samples(self, decoders: Sequence[Decoder]) -> None:
        """Spare the codec's search for the unedited outputs of a latent model that have no sign of its watermark."""
        logits = np.concatenate([scan.logits for scan in self._scans.iter_scans(decoders[0], self._crops)])
        positions = np.flatnonzero(self._detector.score_model(logits) < _MAX_ABSENT_MODEL_Z).tolist()
        for index, decoder in enumerate(decoders):
            if index == 0 or decoder.is_slow:
                continue
            for position, detection in self._detect_crops(decoder, positions, is_searched=False).items():
                if detection.is_unedited:
                    self._detections[position][index] = detection
                    self._pending.remove(position)
                    positions.remove(position)

    def _detect_crops(self, decoder: Decoder, positions: list[int], *, is_searched: bool) -> dict[int, Detection]:
        scans = self._scans.iter_scans(decoder, [self._crops[position] for position in positions])
        detections = [
            x for scan in scans for x in detect_scan(self._detector, scan, self._rate, is_searched=is_searched)
        ]
        assess_detections(self._detector, detections)
        return dict(zip(positions, detections, strict=True))

    def _create_view(self, crop: Crop, detections: dict[int, Detection], test_count: float) -> View:
        results = [detection.result for detection in detections.values()]
        additional = [match for detection in detections.values() for match in detection.additional]
        result = merge_attributions(results, self._rate, additional).apply_bonferroni(test_count)
        is_unedited = detections[max(detections)].is_unedited
        return View(crop, detections, result, [match.name for match in result.concepts], is_unedited)


def create_views(
    detector: Detector, decoders: Sequence[Decoder], scans: ImageScans, tests: Sequence[tuple[Crop, float]], fpr: float
) -> list[View]:
    """Test each crop as one of as many tests as its number says. Crops of one size are decoded together."""
    groups, views = defaultdict[tuple[tuple[int, int], float], list[int]](list), dict[int, View]()
    for position, (crop, test_count) in enumerate(tests):
        groups[crop.size, test_count].append(position)
    for (_, test_count), positions in groups.items():
        group = _ViewGroup(detector, scans, [tests[position][0] for position in positions], fpr / test_count)
        views.update(zip(positions, group.create_views(decoders, test_count), strict=True))
    return [views[position] for position in range(len(tests))]


def locate_concepts(detector: Detector, requests: Sequence[tuple[View, str]]) -> list[Region]:
    """Estimate the part of each view that carries a concept which passes in it."""
    regions, detections = [view.crop.region for view, _ in requests], dict[int, Detection]()
    for position, (view, name) in enumerate(requests):
        for detection in () if view.is_unedited else view.detections.values():
            if name in detection.names and detection.scan.compute_presence:
                detections.setdefault(position, detection)
    positions, names = list(detections), [[requests[position][1]] for position in detections]
    boxes = measure_presence(
        detector, list(detections.values()), names, lambda x, _: find_boxes(x).tolist(), is_direct=False
    )
    for index, box in boxes.items():
        crop = requests[positions[index]][0].crop
        left, top, right, bottom = (round(x) for x in np.multiply(box, crop.size * 2) + crop.region[:2] * 2)
        regions[positions[index]] = left, top, right, bottom
    return regions
