"""Audits files and shards on several ranks. Rank 0 pools their analyses in input order, as one process would."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from ...core import ProvenanceError, hash_file, track_progress, write_file
from ...jobs import Input, Outcome, Result, Runner, Sources
from ...jobs.journal import lock_journal
from ...media.media_types import detect_modality
from ...runtime import map_ordered
from ..handlers import OutputAnalysis
from ..registries import Registries
from .result import Audit
from .run import Auditor, analyze_source, combine_audits
from .serialization import deserialize_state, serialize_state

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_MIN_CHECKPOINT_SECONDS, _MAX_CHECKPOINT_FRACTION = 2, 0.02  # the latter is of the run time


def analyze_inputs(registries: Registries, fpr: float, inputs: Sequence[Input]) -> list[Result]:
    """Return each input's `sha256`, and as data its analyses by the registries of the `modality` in its options."""
    key_handlers = [(registry.codebook.modality, registry.key_handlers) for registry in registries.members]

    def analyze_input(item: Input) -> Result:
        selected = [handlers for modality, handlers in key_handlers if modality == item.options["modality"]]
        try:
            analyses = [analyze_source(x, item.path, fpr, None, item.options["registry_count"]) for x in selected]
            return Result({"sha256": hash_file(item.path)}, serialize_state(analyses))
        except (ProvenanceError, OSError) as error:
            return Result({"error": item.describe_error(error)})

    return list(map_ordered(analyze_input, inputs))


def _detect_modality(registries: Registries, item: Input) -> str | None:
    """Return the modality whose registries audit `item`, or `None` if it is not media. Of a video, that is audio."""
    if len(registries.modalities) == 1:
        return registries.modalities[0]
    modality = None if item.error else detect_modality(item.content)
    return "audio" if modality == "video" else modality


def _read_checkpoint(path: Path) -> dict[str, Any] | None:
    if not (path.exists() and path.stat().st_size):
        return None
    try:
        checkpoint = deserialize_state(path.read_bytes())
        version = checkpoint["format_version"]
    except SafetensorError, KeyError, TypeError, ValueError:
        raise ProvenanceError(f"{path} was not written by this command; move it, or choose another path") from None
    if version != _FORMAT_VERSION:
        raise ProvenanceError(f"{path} has an unknown format version: upgrade diffusers-provenance")
    return checkpoint


class _AuditJob:
    """The auditors of the registries whose modality occurs, and a hash of the settings and of the inputs so far.

    The analysis of an image is often larger than its file, so a job stores these sums, not a record for each input.
    """

    def __init__(self, registries: Registries, sources: Sources, fpr: float) -> None:
        modalities = set(registries.modalities)
        if len(modalities) > 1:  # their number divides `fpr`, so it must be known before the first analysis
            modalities = modalities & {_detect_modality(registries, x) for x in sources.iter_inputs()} or modalities
        selected = [registry for registry in registries.members if registry.codebook.modality in modalities]
        self._auditors = [(x.codebook.modality, Auditor(x.key_handlers, fpr, len(selected))) for x in selected]
        self._registries, self._sources, self._input_count = registries, sources, 0
        self._hash = hashlib.sha256(json.dumps([fpr, [x.compute_digest() for x in selected]]).encode())

    def resume(self, checkpoint: dict[str, Any] | None) -> Iterator[Input]:
        """Restore `checkpoint` if its inputs are the first of this job, and return the remaining inputs."""
        if checkpoint:
            inputs, prefix_hash = self._iter_inputs(), self._hash.copy()
            for item in islice(inputs, checkpoint["input_count"]):
                prefix_hash.update(json.dumps(item.identity).encode())
            if prefix_hash.hexdigest() == checkpoint["hash"]:
                states = deserialize_state(checkpoint["auditors"].tobytes())
                for (_, auditor), state in zip(self._auditors, states, strict=True):
                    auditor.set_state(state)
                self._hash, self._input_count = prefix_hash, checkpoint["input_count"]
                logger.info(f"Resuming after {self._input_count:,} inputs")
                return inputs
            logger.warning(
                "The inputs, the registries or --fpr differ from those of the journal, so the audit restarts"
            )
        return self._iter_inputs()

    def add_outcome(self, outcome: Outcome) -> None:
        item = outcome.input
        auditors = [auditor for modality, auditor in self._auditors if modality == item.options["modality"]]
        analyses = deserialize_state(outcome.data) if outcome.data else [[]] * len(auditors)
        for auditor, key_analyses in zip(auditors, analyses, strict=True):
            auditor.add_output({"file": item.name, **outcome.record}, [OutputAnalysis(*x) for x in key_analyses])
        self._hash.update(json.dumps(item.identity).encode())
        self._input_count += 1

    def save_checkpoint(self, path: Path) -> None:
        state = {"format_version": _FORMAT_VERSION, "input_count": self._input_count, "hash": self._hash.hexdigest()}
        # Nested, so that only the release with the same `hash` needs to parse them.
        auditors = serialize_state([auditor.get_state() for _, auditor in self._auditors])
        write_file(path, serialize_state(state | {"auditors": np.frombuffer(auditors, np.uint8)}))

    def build_audit(self) -> Audit:
        return combine_audits([auditor.build_audit() for _, auditor in self._auditors])

    def _iter_inputs(self) -> Iterator[Input]:
        for item in self._sources.iter_inputs():
            modality = _detect_modality(self._registries, item) or self._auditors[0][0]  # which reports the error
            yield replace(item, options={"modality": modality, "registry_count": len(self._auditors)})


def audit_sources(
    registries: Registries, sources: Sources, runner: Runner, fpr: float, checkpoint_path: Path | None
) -> Audit:
    """Return what `registries.audit` returns for the same files.

    Args:
        registries: The registries, which share `fpr`.
        sources: The outputs to pool.
        runner: Applies `analyze_inputs`, with `registries` and `fpr`.
        fpr: The false-positive rate of the whole audit.
        checkpoint_path: If set, the audit resumes from this file, and replaces it every few seconds.
    """
    with lock_journal(checkpoint_path) if checkpoint_path else nullcontext():
        checkpoint = _read_checkpoint(checkpoint_path) if checkpoint_path else None
        job, deadline = _AuditJob(registries, sources, fpr), time.monotonic() + _MIN_CHECKPOINT_SECONDS
        for outcome in track_progress(runner.process_inputs(job.resume(checkpoint)), "Pooling", sources.input_count):
            job.add_outcome(outcome)
            if checkpoint_path and (start := time.monotonic()) >= deadline:
                job.save_checkpoint(checkpoint_path)
                deadline = start + max((time.monotonic() - start) / _MAX_CHECKPOINT_FRACTION, _MIN_CHECKPOINT_SECONDS)
        audit = job.build_audit()
        if checkpoint_path:
            job.save_checkpoint(checkpoint_path)
    return audit
