"""The result of looking up attributed content in an output log."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

type OutputStatus = Literal["matched", "partial", "unmatched", "inconclusive", "not-logged"]

_DESCRIPTIONS = {
    "matched": "matches {output}",
    "partial": "partly matches {output}: it may be an edit of that output, or other content that resembles it",
    "unmatched": "matches no logged output: the watermark may have been copied onto other content, "
    "or the output was heavily edited or never logged",
    "inconclusive": "too short or too uniform to compare with the logged outputs",
    "not-logged": "not compared: the log has no output with this watermark",
}


@dataclass(frozen=True)
class OutputMatch:
    """How the content that carries a concept's watermark compares with that concept's logged outputs.

    Attributes:
        status: `"matched"` if the content is a logged output, possibly edited, and `"partial"` if only a part of it
            agrees with one. `"unmatched"` flags a possible copy of the watermark, but a heavily edited or unlogged
            output gets it too. `"inconclusive"` content has too little detail, and a `"not-logged"` concept has no
            records.
        id: The output's id, if the status is `"matched"` or `"partial"`.
        time: When that output was recorded, in UTC.
        similarity: The correlation with that output's fingerprint, at most 1. It is not a probability.
        alternatives: The ids of other outputs that match about as well, such as repeats of one seed.

    Example:
        ```python
        for match in registry.attribute("upload.jpg").concepts:
            print(match.name, [(output.status, output.id) for output in match.outputs])
        ```
    """

    status: OutputStatus
    id: str | None = None
    time: datetime | None = None
    similarity: float | None = None
    alternatives: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON-serializable values, with `time` in ISO 8601 format."""
        time = self.time and self.time.isoformat()
        return vars(self) | {"time": time, "alternatives": list(self.alternatives)}

    def __str__(self) -> str:
        output = f"output {self.id} of {self.time:%Y-%m-%d %H:%M:%S} UTC" if self.time else ""
        suffix = f" (or {len(self.alternatives)} near-identical)" if self.alternatives else ""
        return _DESCRIPTIONS[self.status].format(output=output + suffix)
