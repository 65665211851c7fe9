"""Runs an audit under every key of a registry, within one false-positive rate."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...core import Attribution, ProvenanceError, check_fpr, hash_file
from ...runtime import map_ordered
from ..handlers import OutputAnalysis
from ..key_handlers import KeyHandler, combine_key_results
from .pool import Pool
from .result import Audit, AuditPoint

_MAX_REPORTED_CONCEPTS, _DIGEST_BYTES = 1000, 32
# An output's own p-value is multiplied by the number of outputs, so a weak direct match must not end its search.
_SINGLE_OUTPUT_FACTOR = 1e-4


def analyze_source(
    key_handlers: Sequence[KeyHandler], source: object, fpr: float, sampling_rate: int | None, registry_count: int
) -> list[OutputAnalysis]:
    """Return each key's analysis of one output, for one of `registry_count` registries that share `fpr`."""
    rate = _SINGLE_OUTPUT_FACTOR * fpr / (len(key_handlers) * registry_count)
    loaded = key_handlers[0].handler.run(lambda active: active.load_source(source, sampling_rate))
    return [x.run(lambda active: active.analyze_output(loaded, rate, sampling_rate)) for x, _ in key_handlers]


class Auditor:
    """Pools distinct outputs under each key of one of `registry_count` registries that share `fpr`."""

    def __init__(self, key_handlers: Sequence[KeyHandler], fpr: float, registry_count: int) -> None:
        check_fpr(fpr)
        self._fpr, self._registry_count = fpr, registry_count
        self._codebook = key_handlers[0].handler.detector.codebook
        self._pools = {key: Pool(handler.detector, key) for handler, key in key_handlers}
        self._digests, self._files, self._curve = set[bytes](), list[dict[str, str]](), list[AuditPoint]()

    def add_output(self, record: dict[str, str], analyses: Sequence[OutputAnalysis]) -> None:
        """Add an entry of `Audit.files`, with the result of `analyze_source` unless the entry has an `error`."""
        self._files.append(record)
        if analyses and (digest := hashlib.sha256(analyses[0].logits.tobytes()).digest()) not in self._digests:
            if str(len(self._digests)).rstrip("0") in ("1", "2", "5"):
                self._curve.append(self._test_pools()[2])
            self._digests.add(digest)
            for pool, analysis in zip(self._pools.values(), analyses, strict=True):
                pool.add_output(analysis)

    def get_state(self) -> dict[str, Any]:
        """Return what the outputs have contributed, for `serialize_state`. It contains no key."""
        pools, curve = [pool.get_state() for pool in self._pools.values()], list(map(vars, self._curve))
        digests = np.frombuffer(b"".join(self._digests), np.uint8).reshape(-1, _DIGEST_BYTES)
        return {"pools": pools, "digests": digests, "files": self._files, "curve": curve}

    def set_state(self, state: dict[str, Any]) -> None:
        """Continue from the result of `get_state`."""
        for pool, pool_state in zip(self._pools.values(), state["pools"], strict=True):
            pool.set_state(pool_state)
        self._digests, self._files = set(map(bytes, state["digests"])), state["files"]
        self._curve = [AuditPoint(**point) for point in state["curve"]]

    def build_audit(self) -> Audit:
        """Test all outputs. Raises `ProvenanceError` if none was readable."""
        codebook, files = self._codebook, self._files
        if not self._digests:
            raise ProvenanceError(f"there is nothing to audit{': ' + files[0]['error'] if files else ''}")
        result, decoys, point = self._test_pools()
        reported_names = codebook.names if len(codebook.concepts) <= _MAX_REPORTED_CONCEPTS else ()
        credited = (codebook.resolve_concept(name).name for name in reported_names)
        return Audit(
            **{name: getattr(result, name) for name in ("verdict", "model", "p_value", "concepts", "key_compromised")},
            p_values=point.p_values | {name: 1.0 for name in credited if name not in point.p_values},
            fpr=self._fpr,
            key_fingerprint=result.key_fingerprint or codebook.key_fingerprint,
            key_fingerprints=list(codebook.key_fingerprints),
            codebook_size=len(codebook.concepts),
            samples=len(self._digests),
            duplicates=sum("error" not in record for record in files) - len(self._digests),
            curve=[*self._curve, point],
            decoys=decoys,
            files=files,
        )

    def _test_pools(self) -> tuple[Attribution, list[float], AuditPoint]:
        test_count = len(self._pools) * self._registry_count
        tests = (pool.test_outputs(self._fpr / test_count) for pool in self._pools.values())
        results, null_p_values = zip(*tests, strict=True)
        keyed_results = list(zip(self._pools, results, strict=True))
        result = combine_key_results(self._codebook, keyed_results).apply_bonferroni(self._registry_count)
        decoys = [min(test_count * min(p_values), 1) for p_values in zip(*null_p_values, strict=True)]
        p_values = {match.name: match.p_value for match in (*result.concepts, *result.candidates)}
        return result, decoys, AuditPoint(len(self._digests), p_values, min(decoys))


def run_audit(
    key_handlers: Sequence[KeyHandler],
    sources: Iterable[object],
    fpr: float,
    sampling_rate: int | None,
    registry_count: int = 1,
) -> Audit:
    """Pool `sources` for one of `registry_count` registries. Only a path's error is recorded and not raised."""
    auditor = Auditor(key_handlers, fpr, registry_count)

    def analyze_item(item: tuple[int, object]) -> tuple[dict[str, str], list[OutputAnalysis]]:
        index, source = item
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        try:
            analyses = analyze_source(key_handlers, source, fpr, sampling_rate, registry_count)
            return {"file": str(source), "sha256": hash_file(path)} if path else {"file": f"item {index}"}, analyses
        except (ProvenanceError, OSError) as error:
            if path is None:
                raise
            return {"file": str(source), "error": str(error)}, []

    for record, analyses in map_ordered(analyze_item, enumerate(sources)):
        auditor.add_output(record, analyses)
    return auditor.build_audit()


def combine_audits(audits: Sequence[Audit]) -> Audit:
    """Return the strongest of several registries' audits, with any further ones that detect a model as `others`."""
    if not audits:
        raise ProvenanceError("there is nothing to audit")
    best, *others = sorted(audits, key=lambda audit: (not audit.concepts, audit.p_value))
    # An unreadable file of another modality must still be reported.
    errors = {x["file"]: x for audit in others for x in audit.files if "error" in x}
    files = list(({record["file"]: record for record in best.files} | errors).values()) if errors else best.files
    return replace(best, files=files, others=tuple(x for x in others if x.verdict != "not-found"))
