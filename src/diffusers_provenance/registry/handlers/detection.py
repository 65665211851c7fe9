"""What one decoder detects in each image of a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ...codecs import ImageScan
from ...codecs.dsp.presence import measure_unevenness
from ...core import Attribution, Detector, Match
from ...core.statistics import Alignments, Floats, normalize_logits

# The cosine similarity of logits and payload is 0.6 to 0.9 in an unedited file, and 0.3 to 0.65 for half of a collage.
_DOMINANT_SIMILARITY = 0.7
_UNEDITED_SIMILARITY = 0.5  # the direct decoder of an image reads only one of the echo's octaves
_MAX_UNEVENNESS = 3.5  # a paste over a quarter of the image usually gives more than 4
# The concepts' power per bit, relative to the model's. It is 1 in one payload, and at most 0.5 in a grid.
_MIN_EXPLAINED_POWER = 0.55


@dataclass(eq=False, slots=True)
class Detection:
    """The detection state of the item at `index` of `scan`.

    Attributes:
        result: The result of `Detector.detect_batch`.
        names: The concepts that pass, in `result` or in `additional`.
        alignments: The item's search results, once they have been computed.
        peak_logits: The rows that `search_peaks` tested.
        additional: The concepts that it found there.
        is_dominant: Whether the concepts explain so much of the logits that no other watermark is detectable.
        is_explained: Whether the concepts are as strong as the model's watermark, at their best alignment.
        is_unedited: Whether one payload fills the untransformed item, and accounts for the model's watermark.
    """

    scan: ImageScan
    index: int
    result: Attribution
    names: list[str]
    alignments: Alignments | None
    peak_logits: Sequence[Floats] = ()
    additional: list[Match] = field(default_factory=list)
    is_dominant: bool = False
    is_explained: bool = False
    is_unedited: bool = False

    def get_best_rows(self, detector: Detector) -> Floats:
        """Return the logits at the best alignments, or the untransformed ones if there was no search."""
        if self.alignments is None:
            return self.scan.logits[self.index, None]
        return detector.get_best_rows(self.alignments)

    def get_aligned_logits(self, detector: Detector) -> Floats:
        """Return the sum of the best alignments' logits, without the model's bits, which selected them."""
        logits = np.array(self.get_best_rows(detector), np.float64)
        logits[:, : detector.model_bit_count] = 0
        return normalize_logits(normalize_logits(logits).sum(axis=0))


def _group_by_scan(detections: Sequence[Detection]) -> Iterator[tuple[ImageScan, tuple[int, ...], list[int]]]:
    """Yield each scan, with its items' indices in it and their positions in `detections`."""
    groups = defaultdict[int, list[int]](list)
    for position, detection in enumerate(detections):
        groups[id(detection.scan)].append(position)
    for positions in groups.values():
        yield detections[positions[0]].scan, tuple(detections[x].index for x in positions), positions


def _pad_rows(items: Sequence[Sequence[Floats] | Floats]) -> Floats:
    """Stack items that have different numbers of rows, with rows of zeros."""
    counts, rows = np.array(list(map(len, items))), np.concatenate(items)
    padded = np.zeros((len(items), counts.max(), rows.shape[1]))
    padded[np.arange(padded.shape[1]) < counts[:, None]] = rows
    return padded


def _compare_with_payloads(detector: Detector, detections: Iterable[Detection]) -> None:
    """Set the flags of each detection that has a concept."""
    if not (detections := [detection for detection in detections if detection.names]):
        return
    split, counts = detector.model_bit_count, np.array([len(x.names) for x in detections])
    rows = [
        [x.scan.logits[x.index], *x.peak_logits, *(x.get_best_rows(detector) if x.alignments else ())]
        for x in detections
    ]
    logits = normalize_logits(_pad_rows(rows))
    signs = np.zeros((len(detections), counts.max(), detector.concept_bit_count))
    names = [[name] for detection in detections for name in detection.names]
    signs[np.arange(signs.shape[1]) < counts[:, None]] = detector.get_payloads(names)[:, split:]
    model = np.vecdot(logits[..., :split], detector.model_signs)  # by item and row
    concepts = np.vecdot(logits[:, :, None, split:], signs[:, None])  # by item, row and concept
    model_lengths, concept_lengths = (np.count_nonzero(x, axis=2) for x in np.split(logits, [split], axis=2))

    # The cosine similarity of the untransformed logits with the payload of all concepts, on the bits that fit.
    concept_payloads = signs.sum(axis=1) * (logits[:, 0, split:] != 0)
    payload_norms = np.sqrt(model_lengths[:, 0] + np.vecdot(concept_payloads, concept_payloads) / counts)
    similarities = (model[:, 0] + concepts[:, 0].sum(axis=1) / np.sqrt(counts)) / payload_norms.clip(1)

    # The amplitudes per bit, in the row with the strongest concepts.
    model, concepts = (model / model_lengths.clip(1)).clip(0), (concepts / concept_lengths.clip(1)[..., None]).clip(0)
    best = np.arange(len(detections)), concepts.sum(axis=2).argmax(axis=1)
    explained = np.square(concepts[best]).sum(axis=1) >= _MIN_EXPLAINED_POWER * model[best] ** 2
    for x, similarity, is_explained in zip(detections, similarities.tolist(), explained.tolist(), strict=True):
        x.is_dominant, x.is_explained = similarity >= _DOMINANT_SIMILARITY, is_explained
        x.is_unedited = is_explained and x.alignments is None and similarity >= _UNEDITED_SIMILARITY


def measure_presence[T](
    detector: Detector,
    detections: Sequence[Detection],
    concepts: Sequence[Sequence[str]],
    measure: Callable[[Tensor, list[int]], list[T]],
    *,
    is_direct: bool,
) -> dict[int, T]:
    """Apply `measure(maps, positions)` to the presence maps of each detection's `concepts`, one scan at a time.

    Returns:
        Its results by position in `detections`, for the decoders that have such maps.
    """
    results = dict[int, T]()
    for scan, indices, positions in _group_by_scan(detections):
        if compute_presence := scan.compute_direct_presence if is_direct else scan.compute_presence:
            presence = compute_presence(indices, detector.get_payloads([concepts[x] for x in positions]))
            results.update(zip(positions, measure(presence, positions), strict=True))
    return results


def detect_scan(detector: Detector, scan: ImageScan, fpr: float, *, is_searched: bool = True) -> list[Detection]:
    """Run `Detector.detect_batch` on `scan`, and keep each item's search results. The flags are not set."""
    searched = dict[int, Alignments]()

    def search(indices: tuple[int, ...]) -> list[Alignments]:
        searched.update(zip(indices, scan.search_with_pilot(indices, detector.model_signs), strict=True))
        return list(searched.values())

    results = detector.detect_batch(scan.logits, fpr=fpr, search=search if is_searched else None)
    return [
        Detection(scan, index, result, sorted(match.name for match in result.concepts), searched.get(index))
        for index, result in enumerate(results)
    ]


def assess_detections(detector: Detector, detections: Sequence[Detection]) -> None:
    """Set the flags. A weak watermark is unedited too if it is evenly spread, which leaves no room for another."""
    _compare_with_payloads(detector, detections)
    weak = [x for x in detections if x.is_explained and x.alignments is None and not x.is_unedited]
    names = [detection.names for detection in weak]
    measured = measure_presence(detector, weak, names, lambda x, _: measure_unevenness(x).tolist(), is_direct=True)
    for position, unevenness in measured.items():
        weak[position].is_unedited = unevenness <= _MAX_UNEVENNESS


def search_peaks(detector: Detector, detections: Sequence[Detection], fpr: float) -> None:
    """Test the concepts at every distinct alignment of the model's watermark, as in a collage."""
    unsearched = [detection for detection in detections if detection.alignments is None]
    for scan, indices, positions in _group_by_scan(unsearched):
        for position, alignments in zip(positions, scan.search_with_pilot(indices, detector.model_signs), strict=True):
            unsearched[position].alignments = alignments
    peak_logits = []
    for x in detections:
        assert x.alignments is not None
        peaks = detector.select_peaks(x.alignments, x.scan.logits[x.index])
        peak_logits.append(x.alignments.get_rows(peaks) if len(peaks) else x.scan.logits[:0])
    additional = detector.find_additional_concepts_in_batch(peak_logits)
    for x, logits, matches in zip(detections, peak_logits, additional, strict=True):
        x.peak_logits, x.additional = list(logits), matches
        x.names = sorted({*x.names, *(match.name for match in matches if match.p_value <= fpr)})
    _compare_with_payloads(detector, detections)
