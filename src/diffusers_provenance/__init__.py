"""Which model made this, and whose training data did it draw on?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    from .core.attribution import Attribution, Match
    from .core.codebook import Codebook, Concept
    from .core.errors import CannotCarryMark, MarksNotLearned, ProvenanceError
    from .core.output_match import OutputMatch
    from .evaluation.check import check_watermarks
    from .objective import WatermarkConfig, WatermarkObjective
    from .outputs.log import OutputLog, OutputRecord
    from .outputs.saving import save_output
    from .pipelines.dualmark import DualMarkAudioPipeline
    from .pipelines.mirror import MirrorDiffusionPipeline
    from .pipelines.serving.pipeline import watermark_pipeline
    from .pipelines.watermarked_ldm import WatermarkedLDMPipeline
    from .registry.audit import Audit
    from .registry.registries import Registries
    from .registry.registry import Registry
    from .training.mirror.frames import train_table_pipeline

__version__ = "0.8.0"

__all__ = [
    "Attribution",
    "Audit",
    "CannotCarryMark",
    "Codebook",
    "Concept",
    "DualMarkAudioPipeline",
    "MarksNotLearned",
    "Match",
    "MirrorDiffusionPipeline",
    "OutputLog",
    "OutputMatch",
    "OutputRecord",
    "ProvenanceError",
    "Registries",
    "Registry",
    "WatermarkConfig",
    "WatermarkObjective",
    "WatermarkedLDMPipeline",
    "check_watermarks",
    "save_output",
    "train_table_pipeline",
    "watermark_pipeline",
]

_HOMES = {
    "Attribution": "core.attribution",
    "Audit": "registry.audit",
    "CannotCarryMark": "core.errors",
    "Codebook": "core.codebook",
    "Concept": "core.codebook",
    "DualMarkAudioPipeline": "pipelines.dualmark",
    "MarksNotLearned": "core.errors",
    "Match": "core.attribution",
    "MirrorDiffusionPipeline": "pipelines.mirror",
    "OutputLog": "outputs.log",
    "OutputMatch": "core.output_match",
    "OutputRecord": "outputs.log",
    "ProvenanceError": "core.errors",
    "Registries": "registry.registries",
    "Registry": "registry.registry",
    "WatermarkConfig": "objective",
    "WatermarkObjective": "objective",
    "WatermarkedLDMPipeline": "pipelines.watermarked_ldm",
    "check_watermarks": "evaluation.check",
    "save_output": "outputs.saving",
    "train_table_pipeline": "training.mirror.frames",
    "watermark_pipeline": "pipelines.serving.pipeline",
}


def __getattr__(name: str) -> Any:
    # Lazy, because torch and Diffusers take seconds to import and `provenance --help` needs neither.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with pause_garbage_collection():
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
