"""Measures each concept's recall on outputs whose concepts are known."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ...core import ProvenanceError, format_items, track_progress
from ...jobs import Input, Runner
from ...media.files import decode_directory_name, iter_media_files
from ...media.media_types import detect_modality
from ..registries import Registries
from .entries import CodebookIndex, ConceptId, CopyIndex, build_entry, resolve_concept_id

logger = logging.getLogger(__name__)


@dataclass
class Calibration:
    """The numbers of files that were tested for each concept, and of those in which it was detected."""

    tested_counts: Counter[ConceptId] = field(default_factory=Counter)
    detected_counts: Counter[ConceptId] = field(default_factory=Counter)
    totals: dict[str, int] = field(default_factory=lambda: {"files": 0, "copies": 0, "unreadable": 0})


def _label_file(registries: Registries, file: Path, parts: tuple[str, ...]) -> tuple[list[ConceptId], list[str]]:
    """Return the concepts that the directories `parts` name for `file`, and the names that are unknown."""
    codebooks = [registry.codebook for registry in registries.members]
    if len(registries.modalities) > 1:
        codebooks = [x for x in codebooks if x.modality == detect_modality(file)] or codebooks
    for codebook in codebooks:
        depth = len(model_parts := tuple(codebook.model_id.split("/")))
        if len(registries.members) > 1 and parts[:depth] == model_parts and len(parts) > depth + 1:
            codebooks, parts = [codebook], parts[depth:]
            break
    subdirectory, concepts, unknown_names = decode_directory_name(parts[0]), [], []
    for name in [subdirectory] if any(subdirectory in x for x in codebooks) else subdirectory.split(" + "):
        if len(matches := [resolve_concept_id(x, name) for x in codebooks if name in x]) > 1:
            remedy = f"put its directory below one with its model id, as in {matches[0].model_id}/{parts[0]}"
            raise ProvenanceError(f"--calibration: several registries have the concept {name!r}; {remedy}")
        concepts += matches
        unknown_names += [] if matches else [name]
    return concepts, unknown_names


def _label_files(registries: Registries, directory: Path) -> dict[Path, frozenset[ConceptId]]:
    if not directory.is_dir():
        raise ProvenanceError(f"--calibration {directory} is not a directory")
    labels, unknown_names = {}, set[str]()
    for file in iter_media_files([directory], registries.input_modalities):
        concepts, names = _label_file(registries, file, file.relative_to(directory).parts or (file.name,))
        labels[file] = frozenset(concepts)
        if file.is_file():  # a broken link is reported as unreadable, whatever its name
            unknown_names.update(names)
    if unknown_names:
        examples = format_items(sorted(unknown_names), 3)
        raise ProvenanceError(f"{directory} must contain a subdirectory for each concept, but {examples} name none")
    return labels


def measure_recall(
    registries: Registries, directory: Path, runner: Runner, *, count_copies: bool = False
) -> Calibration:
    """Attribute the files in `directory`, whose subdirectories name the expected concepts, as `generate` writes them.

    `runner` applies `complete_entries`. An unreadable file is logged and excluded, as is a copy of a file with the same
    label unless `count_copies`.
    """
    calibration, copies = Calibration(), CopyIndex()
    labels, index = _label_files(registries, directory), CodebookIndex(registries)
    inputs = [x for path in labels for x in copies.filter_distinct([Input.from_file(path)], sorted(labels[path]))]
    for outcome in track_progress(runner.process_inputs(inputs), "Measuring recall", len(inputs)):
        entry, file = build_entry(outcome), outcome.input.path
        if "error" in entry:
            logger.warning(f"error: {entry['error']}")
            calibration.totals["unreadable"] += 1
            continue
        is_copy = "copy_of" in copies.link_copy(entry, sorted(labels[file]))
        calibration.totals["copies"] += is_copy
        if count_copies or not is_copy:
            calibration.totals["files"] += 1
            calibration.tested_counts.update(labels[file])
            calibration.detected_counts.update(labels[file] & {concept for concept, _, _ in index.iter_credits(entry)})
    return calibration
