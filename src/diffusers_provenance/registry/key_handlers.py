"""Runs a handler for each key of a registry, and combines their results under one false-positive rate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, override

from ..core import DETAIL_FIELDS, Attribution, Codebook, Detector, Key, Match, ProvenanceError, check_fpr
from ..core.statistics import Floats, Search
from .handlers import ModalityHandler


class KeyHandler(NamedTuple):
    """A key, and the handler that detects its watermarks. The handler's p-values ignore the other keys."""

    handler: ModalityHandler
    key: Key


@dataclass(frozen=True, eq=False)
class VerificationDetector(Detector):
    """Verifies a new watermark at the part of the false-positive rate that its key gets in attribution."""

    @override
    def detect_batch(self, logits: Floats, *, fpr: float, search: Search | None = None) -> list[Attribution]:
        key_count = len(self.codebook.key_fingerprints)
        results = super().detect_batch(logits, fpr=fpr / key_count, search=search)
        return [result.apply_bonferroni(key_count) for result in results]


def _merge_intervals(intervals: Iterable[tuple[float, float]]) -> tuple[tuple[float, float], ...]:
    merged: list[tuple[float, float]] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return tuple(merged)


def credit_matches(codebook: Codebook, matches: Iterable[Match]) -> list[Match]:
    """Return one match for each concept that `matches` credit after merges, with the codebook's current fields.

    Its p-value and key are those of its strongest watermark under a key that is not compromised, if it has one.
    """
    groups: dict[str, list[Match]] = {}
    for match in sorted(matches, key=lambda match: (match.key_compromised, match.p_value)):
        groups.setdefault(codebook.resolve_concept(match.name).name, []).append(match)
    credited = []
    for name, group in groups.items():
        concept, embedded_names = codebook.get_concept(name), tuple(dict.fromkeys(match.name for match in group))
        fields = {field: getattr(concept, field) for field in ("name", "display_name", *DETAIL_FIELDS)}
        fields["revoked"] = any(map(codebook.is_revoked, embedded_names))
        fields["marked_as"] = () if embedded_names == (name,) else embedded_names
        fields["spans"] = _merge_intervals(span for match in group for span in match.spans)
        fields["regions"] = tuple(dict.fromkeys(region for match in group for region in match.regions))
        credited.append(replace(group[0], **fields))
    return sorted(credited, key=lambda match: match.p_value)


def combine_key_results(codebook: Codebook, results: Sequence[tuple[Key, Attribution]]) -> Attribution:
    """Combine the result of each key, which was tested at an equal part of the false-positive rate."""

    def label_result(key: Key, result: Attribution) -> Attribution:
        fingerprint, result = key.fingerprint, result.apply_bonferroni(len(results))
        labels: dict[str, Any] = {"key_fingerprint": fingerprint}
        labels["key_compromised"] = fingerprint in codebook.compromised_keys
        concepts, candidates = ([replace(x, **labels) for x in group] for group in (result.concepts, result.candidates))
        return replace(result, concepts=concepts, candidates=tuple(candidates), **labels)

    labelled = [label_result(*item) for item in results]
    concepts = credit_matches(codebook, (match for result in labelled for match in result.concepts))
    candidates = credit_matches(codebook, (match for result in labelled for match in result.candidates))
    candidates = [match for match in candidates if all(match.name != other.name for other in concepts)]
    if detected := [result for result in labelled if result.verdict != "not-found"]:
        result = min(detected, key=lambda result: (not result.concepts, result.key_compromised, result.p_value))
    else:
        result = replace(labelled[0], key_fingerprint=codebook.key_fingerprints[-1], key_compromised=False)
    if suspect := next((match for match in concepts if match.key_compromised), None):
        result = replace(result, key_fingerprint=suspect.key_fingerprint, key_compromised=True)
    p_value = min(item.p_value for item in labelled)
    return replace(result, p_value=p_value, concepts=concepts, candidates=tuple(candidates))


def attribute_with_keys(
    key_handlers: Sequence[KeyHandler], attribute: Callable[[Any, float], Attribution], fpr: float
) -> Attribution:
    """Call `attribute(handler, rate)` for each key with an equal part of `fpr`, and combine the results."""
    check_fpr(fpr)
    rate = fpr / len(key_handlers)
    results = [(key, handler.run(lambda active: attribute(active, rate))) for handler, key in key_handlers]
    return combine_key_results(key_handlers[0].handler.detector.codebook, results)


def attribute_items(
    key_handlers: Sequence[KeyHandler], sources: Sequence[Any], fpr: float, sampling_rate: int | None
) -> list[Attribution | ProvenanceError]:
    """Attribute `sources` in batches under every key, and decode each once. An item's error replaces its result."""
    (loader, _), rate = key_handlers[0], fpr / len(key_handlers)
    results = dict[int, Attribution | ProvenanceError]()

    def attribute_batch(batch: Any) -> list[Attribution]:
        columns = [x.run(lambda active: active.attribute_batch(batch, rate, sampling_rate)) for x, _ in key_handlers]
        rows = ([*zip((x.key for x in key_handlers), row, strict=True)] for row in zip(*columns, strict=True))
        return [combine_key_results(loader.detector.codebook, row) for row in rows]

    for indices, batch in loader.iter_batches(sources, sampling_rate, results.__setitem__):
        try:
            results.update(zip(indices, attribute_batch(batch), strict=True))
        except ProvenanceError as error:
            for index in indices:  # the error may be that of only one item
                item = sources[index : index + 1]
                results[index] = attribute_items(key_handlers, item, fpr, sampling_rate)[0] if indices[1:] else error
    return [results[index] for index in range(len(sources))]
