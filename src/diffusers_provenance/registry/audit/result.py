"""The result of an audit."""

from dataclasses import dataclass
from typing import Any

from ...core import Match, Verdict


@dataclass(frozen=True)
class AuditPoint:
    """The evidence in the first outputs of an audit.

    Attributes:
        samples: The number of distinct outputs pooled.
        p_values: The p-values of the strongest concepts, by name.
        decoy: The smallest p-value under any null key.
    """

    samples: int
    p_values: dict[str, float]
    decoy: float


@dataclass(frozen=True)
class Audit:
    """The result of `Registry.audit`: the hypothesis tests on the pooled evidence of all outputs.

    Attributes:
        verdict: `"attributed"`, `"model-only"` or `"not-found"`.
        model: The registry's model id, if its watermark was detected.
        p_value: An upper bound on the probability of such evidence from outputs that are independent of the key.
        concepts: The concepts whose p-value is at most `fpr`, strongest first.
        p_values: Each concept's p-value, corrected for multiple testing. A codebook of more than 1,000 concepts
            lists only the strongest.
        fpr: The false-positive rate of the whole audit.
        key_fingerprint: Identifies the key under which a watermark was detected, or else the newest key.
        key_compromised: Whether that key was marked as compromised, so that anyone may have forged the watermark.
        key_fingerprints: All keys that were tested, oldest first.
        codebook_size: The number of concepts tested.
        samples: The number of distinct outputs pooled.
        duplicates: The number of outputs excluded because their logits equal an earlier output's.
        curve: The evidence after 1, 2, 5, 10, ... outputs, and after all. Only the last point decides the verdict.
        decoys: A negative control: the pooled p-value under each of 20 null keys, which never embedded a watermark.
        files: For each input, its `file` name and, for a path, its `sha256` or an `error`.
        others: From `Registries`, the audits of any further models whose watermarks were detected.

    Example:
        ```python
        audit = Registry.from_pretrained("registry").audit("their-outputs")
        print(audit.verdict, [(match.name, match.p_value) for match in audit.concepts])
        ```
    """

    verdict: Verdict
    model: str | None
    p_value: float
    concepts: list[Match]
    p_values: dict[str, float]
    fpr: float
    key_fingerprint: str
    key_compromised: bool
    key_fingerprints: list[str]
    codebook_size: int
    samples: int
    duplicates: int
    curve: list[AuditPoint]
    decoys: list[float]
    files: list[dict[str, str]]
    others: tuple[Audit, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Convert the audit to JSON-serializable values.

        Returns:
            The content of `audit.json`: all attributes, and a `format_version`.
        """
        curve, concepts = [vars(point) for point in self.curve], [match.to_dict() for match in self.concepts]
        others = [other.to_dict() for other in self.others]
        return {"format_version": 2, **vars(self), "concepts": concepts, "curve": curve, "others": others}
