"""The result of attributing a file."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .concepts import DETAIL_FIELDS
from .output_match import OutputMatch

Verdict = Literal["attributed", "model-only", "not-found"]
type Region = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Match:
    """A concept whose watermark was detected.

    Attributes:
        name: The concept's name, as the codebook spells it. After a merge, it names the concept that is credited.
        p_value: An upper bound on the probability of a match this strong in a file without this watermark. It is
            already corrected for every hypothesis that was tested.
        owner: The concept's owner, if the codebook records one.
        licence: The concept's licence, if the codebook records one.
        url: The concept's URL, if the codebook records one.
        spans: For audio, the estimated `(start, end)` in seconds of each interval that carries the watermark.
            Empty for images.
        regions: For an image, the estimated `(left, top, right, bottom)` in pixels of each rectangle that carries the
            watermark, after any EXIF rotation. Empty for audio.
        display_name: The name to show in place of `name`, if the codebook records one.
        revoked: Whether the concept is revoked. The watermark does not tell whether the file is older than that.
        marked_as: The concepts whose watermarks were detected, if a merge credits them to `name`. Otherwise empty.
        key_fingerprint: Identifies the key under which the watermark was detected.
        key_compromised: Whether that key was marked as compromised, so that anyone may have forged the watermark.
        outputs: With an output log, the look-up of each region or span.

    Example:
        ```python
        for match in registry.attribute("upload.mp3").concepts:
            print(match.name, match.p_value, match.spans)
        ```
    """

    name: str
    p_value: float
    owner: str | None = None
    licence: str | None = None
    url: str | None = None
    spans: tuple[tuple[float, float], ...] = ()
    regions: tuple[Region, ...] = ()
    display_name: str | None = None
    revoked: bool = False
    marked_as: tuple[str, ...] = ()
    key_fingerprint: str | None = None
    key_compromised: bool = False
    outputs: tuple[OutputMatch, ...] = ()

    @property
    def embedded_names(self) -> tuple[str, ...]:
        """The concepts whose watermarks were detected, regardless of merges."""
        return self.marked_as or (self.name,)

    def apply_bonferroni(self, test_count: float) -> Match:
        """Return a copy whose p-value is corrected for being one of `test_count` tests."""
        return replace(self, p_value=min(self.p_value * test_count, 1))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form: all attributes, except for empty `spans`, `regions`, `marked_as` and `outputs`."""
        lists: dict[str, list[Any]] = {"spans": list(map(list, self.spans)), "regions": list(map(list, self.regions))}
        lists |= {"marked_as": list(self.marked_as), "outputs": [output.to_dict() for output in self.outputs]}
        return {key: lists.get(key, value) for key, value in vars(self).items() if lists.get(key, True)}


@dataclass(frozen=True)
class Attribution:
    """The watermarks that a registry detected in one file.

    Attributes:
        verdict: `"attributed"` if a concept passes the test, `"model-only"` if only the model's part of the payload
            does, and otherwise `"not-found"`, which does not prove that the model or a concept was not used.
        model: The model's id, or `None` if the verdict is `"not-found"`.
        p_value: An upper bound on the probability of evidence this strong in an unmarked file. It is already
            corrected for every hypothesis that was tested.
        concepts: The concepts that pass the test, by increasing p-value.
        others: From `Registries`, the results of any further models whose watermarks were detected.
        candidates: The best-scoring concepts that do not pass the test. They are not evidence.
        key_fingerprint: Identifies the key under which the watermarks were detected, or the newest key if none was.
            If the concepts have different keys, a compromised one takes priority.
        key_compromised: Whether that key was marked as compromised, so that anyone may have forged the watermark.

    Example:
        ```python
        result = registry.attribute("upload.jpg")
        if result.verdict == "attributed":
            print(result.model, [match.name for match in result.concepts])
        ```
    """

    verdict: Verdict
    model: str | None
    p_value: float
    concepts: list[Match]
    others: tuple[Attribution, ...] = ()
    candidates: tuple[Match, ...] = field(default=(), repr=False, compare=False)
    key_fingerprint: str | None = None
    key_compromised: bool = False

    @property
    def embedded_names(self) -> list[str]:
        """The concepts whose watermarks were detected, regardless of merges."""
        return [name for match in self.concepts for name in match.embedded_names]

    def apply_threshold(self, fpr: float) -> Attribution:
        """Return this result at the stricter false-positive rate `fpr`."""
        rejected = (*(match for match in self.concepts if match.p_value > fpr), *self.candidates)
        if self.p_value > fpr:
            return replace(self, verdict="not-found", model=None, concepts=[], others=(), candidates=rejected)
        concepts = [match for match in self.concepts if match.p_value <= fpr]
        others = tuple(other.apply_threshold(fpr) for other in self.others if other.p_value <= fpr)
        verdict: Verdict = "attributed" if concepts else "model-only"
        if verdict == self.verdict and len(concepts) == len(self.concepts) and not self.others:
            return self
        return replace(self, verdict=verdict, concepts=concepts, others=others, candidates=rejected)

    def apply_bonferroni(self, test_count: float) -> Attribution:
        """Return this result with its p-values corrected for being one of `test_count` tests. The verdict is kept."""
        if test_count == 1:
            return self
        concepts = [match.apply_bonferroni(test_count) for match in self.concepts]
        candidates = tuple(match.apply_bonferroni(test_count) for match in self.candidates)
        return replace(self, p_value=min(self.p_value * test_count, 1), concepts=concepts, candidates=candidates)

    def without_details(self) -> Attribution:
        """Return a copy without the concepts' owners, licences and URLs, which may be confidential."""
        blank: dict[str, Any] = dict.fromkeys(DETAIL_FIELDS)
        concepts, candidates = ([replace(x, **blank) for x in group] for group in (self.concepts, self.candidates))
        others = tuple(other.without_details() for other in self.others)
        return replace(self, concepts=concepts, candidates=tuple(candidates), others=others)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form: all attributes except `candidates`, and `others` only if there are any."""
        fields = {"verdict": self.verdict, "model": self.model, "p_value": self.p_value}
        keys = {"key_fingerprint": self.key_fingerprint, "key_compromised": self.key_compromised}
        others = {"others": [other.to_dict() for other in self.others]} if self.others else {}
        return {**fields, "concepts": [match.to_dict() for match in self.concepts], **keys, **others}


def sort_by_p_value(results: Iterable[Attribution]) -> list[Attribution]:
    """Sort `results` by p-value, with those that name a concept first."""
    return sorted(results, key=lambda result: (not result.concepts, result.p_value))
