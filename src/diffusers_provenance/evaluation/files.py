"""The evaluation protocol for a codec: watermark files, save them, attack them and attribute them."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from ..core import Attribution, CannotCarryMark, ProvenanceError, track_progress
from ..registry import Registry
from ..runtime import map_ordered
from .counts import AttributionCounts
from .handlers import EVALUATION_HANDLERS, Attacks

logger = logging.getLogger(__name__)

NO_ATTACK, WRONG_KEY_CONTROL = "as saved", "control: wrong key"
_NOT_FOUND = Attribution("not-found", None, 1.0, [])


@dataclass(frozen=True)
class FileReport:
    """The result of `evaluate_files`.

    Attributes:
        fpr: The false-positive rate for each file.
        concept_count: The number of concepts in the registry.
        counts: The outcomes of each attack and each control.
        distortions: For each distortion metric, the value in dB of every watermarked file.
    """

    fpr: float
    concept_count: int
    counts: dict[str, AttributionCounts] = field(default_factory=lambda: defaultdict(AttributionCounts))
    distortions: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of report.json."""
        summary = {name: {"least": min(v), "median": median(v), "most": max(v)} for name, v in self.distortions.items()}
        settings = {"format_version": 1, "fpr": self.fpr, "concepts": self.concept_count}
        return settings | {"distortion": summary, "results": {name: c.to_dict() for name, c in self.counts.items()}}


def evaluate_files(
    registry: Registry, files: Sequence[Path], attacks: Attacks[Any], fpr: float, size: int | None = None
) -> FileReport:
    """Watermark each file in its own format, and attribute it with and without each attack.

    The controls are the original file, and the watermarked file with a wrong key. A file that cannot carry the
    watermark is logged, and counts as not found.

    Args:
        registry: The registry, whose concepts are distributed evenly over `files`.
        files: Files without a watermark.
        attacks: Attacks by name, such as `EvaluationHandler.attacks`.
        fpr: The false-positive rate for each file.
        size: If set, each image is first converted to a square PNG with this side length.

    Raises:
        ProvenanceError: The registry has no concepts that are not revoked.
    """
    names, handler = registry.codebook.active_names, EVALUATION_HANDLERS[registry.codebook.modality]
    if not names:
        raise ProvenanceError("the registry has no concepts to embed")
    wrong_key_registry = registry.with_random_key()

    def evaluate_file(index: int) -> tuple[dict[str, float], dict[str, tuple[str | None, Attribution]]]:
        source, concept = files[index], names[index * len(names) // len(files)]
        with tempfile.TemporaryDirectory() as directory:
            if size and handler.crop_to_square:
                square, source = handler.crop_to_square(source, size), Path(directory, "square.png")
                square.save(source, compress_level=1)
            controls = {"control: unmarked": (None, registry.attribute(source, fpr))}
            try:
                registry.mark_file(source, target := Path(directory, f"marked{source.suffix}"), concept)
            except CannotCarryMark as error:
                logger.warning(f"{files[index]}: {error}")
                return {}, {**dict.fromkeys([NO_ATTACK, *attacks], (concept, _NOT_FOUND)), **controls}
            attack_input = handler.to_attack_input(watermarked := handler.load_file(target))
            outcomes = {NO_ATTACK: (concept, registry.attribute(watermarked, fpr))}
            outcomes |= {name: (concept, registry.attribute(run(attack_input), fpr)) for name, run in attacks.items()}
            controls[WRONG_KEY_CONTROL] = None, wrong_key_registry.attribute(watermarked, fpr)
            return handler.compute_file_distortion(source, watermarked), {**outcomes, **controls}

    report = FileReport(fpr, len(names))
    for distortions, outcomes in track_progress(map_ordered(evaluate_file, range(len(files))), "Testing", len(files)):
        for name, value in distortions.items():
            report.distortions[name].append(value)
        for name, outcome in outcomes.items():
            report.counts[name].add(*outcome)
    return report
