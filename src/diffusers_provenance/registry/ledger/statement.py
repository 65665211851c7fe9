"""Converts attribution counts into fractions with confidence intervals, corrected for each concept's recall."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ...core import Concept
from ...core.statistics import compute_binomial_interval
from ...jobs import Input
from .calibration import Calibration
from .entries import CodebookIndex, ConceptId, Entry, resolve_concept_id
from .weights import OutputWeights

Statement = dict[str, Any]  # the content of `ledger.json`
_MAX_REPORTED_CONCEPTS = 1000
_CORRECTION_KEYS = ("recall", "recall_files", "corrected_share", "corrected_low", "corrected_high")


@dataclass
class _Credit:
    """The files that credit one concept or contributor."""

    file_count: int = 0
    shared_count: int = 0  # those that also credit another
    credit: float = 0.0  # the file count, with each file divided evenly among its concepts
    copy_count: int = 0
    revoked_count: int = 0  # those with a revoked concept's watermark
    compromised_count: int = 0  # those with a watermark under a compromised key
    weight: Decimal = Decimal()  # divided as `credit` is

    def summarize(self, total: int) -> dict[str, Any]:
        low, high = compute_binomial_interval(self.file_count, total)
        fraction = {"share": self.file_count / max(total, 1), "share_low": low, "share_high": high}
        return {"files": self.file_count, "shared_files": self.shared_count, "credit": self.credit, **fraction}


def _correct_for_recall(file_count: int, total: int, detected_count: int, tested_count: int) -> dict[str, Any]:
    """Divide a fraction by the recall. Both intervals are at 97.5%, so that their quotient has 95% coverage."""
    if not tested_count:
        return dict.fromkeys(_CORRECTION_KEYS)
    low, high = compute_binomial_interval(file_count, total, 0.975)
    recall_low, recall_high = compute_binomial_interval(detected_count, tested_count, 0.975)
    estimate = min(file_count / max(total, 1) * tested_count / detected_count, 1) if detected_count else None
    interval = min(low / recall_high, 1), min(high / recall_low, 1) if recall_low else 1
    return dict(zip(_CORRECTION_KEYS, (detected_count / tested_count, tested_count, estimate, *interval), strict=True))


class CreditCounts:
    """Accumulates journal entries by concept and by contributor: a concept's owner, or else the concept itself."""

    def __init__(self, index: CodebookIndex, count_copies: bool = False, weights: OutputWeights | None = None) -> None:
        self._index, self._count_copies, self._weights = index, count_copies, weights
        self._concepts = defaultdict[ConceptId, _Credit](_Credit)
        self._contributors = defaultdict[str, _Credit](_Credit)
        self._verdicts, self._verdict_weights = Counter[str](), defaultdict[str, Decimal](Decimal)
        self._multi_concept_count = self._copy_count = self._unattributed_copy_count = self._unlisted_count = 0

    def _get_concept(self, concept_id: ConceptId) -> Concept:
        return self._index.get_codebook(concept_id).get_concept(concept_id.name)

    def _get_contributor(self, concept_id: ConceptId) -> str:
        """Without an owner, equal names in several registries are not known to be one contributor."""
        if owner := self._get_concept(concept_id).owner:
            return owner
        return concept_id.name if len(self._index.codebooks) == 1 else f"{concept_id.name} ({concept_id.model_id})"

    def add_entry(self, item: Input, entry: Entry) -> None:
        """Count one file. A copy earns credit only if `count_copies` is set, but its own weight always counts."""
        watermarks, is_copy = list(self._index.iter_credits(entry)), "copy_of" in entry
        concepts = {concept for concept, _, _ in watermarks}
        table_weight = self._weights.get_weight(item) if self._weights else None
        self._unlisted_count += table_weight is None
        self._verdict_weights[entry["verdict"]] += (weight := table_weight or Decimal())
        self._copy_count += is_copy
        self._unattributed_copy_count += is_copy and not concepts
        if is_counted := self._count_copies or not is_copy:
            self._verdicts[entry["verdict"]] += 1
            self._multi_concept_count += len(concepts) > 1

        def add_credits[K](credits: dict[K, _Credit], get_key: Callable[[ConceptId], K]) -> None:
            for key, multiplicity in Counter(map(get_key, concepts)).items():
                credit, own = credits[key], [flags for concept, *flags in watermarks if get_key(concept) == key]
                credit.copy_count += is_copy
                credit.weight += weight * multiplicity / len(concepts)
                if is_counted:
                    credit.file_count += 1
                    credit.shared_count += multiplicity < len(concepts)
                    credit.credit += multiplicity / len(concepts)
                    credit.revoked_count += any(is_revoked for is_revoked, _ in own)
                    credit.compromised_count += any(is_compromised for _, is_compromised in own)

        add_credits(self._concepts, lambda concept: concept)
        add_credits(self._contributors, self._get_contributor)

    def _summarize_weight(self, weight: Decimal) -> dict[str, Any]:
        """The fraction is that of the readable files' weight."""
        if not self._weights:
            return {}
        total = sum(value for verdict, value in self._verdict_weights.items() if verdict != "error")
        return {"weight": float(weight), "weight_share": float(weight / total) if total else None}

    def _summarize_flags(self, credit: _Credit) -> dict[str, Any]:
        counts = {"revoked_files": credit.revoked_count, "compromised_key_files": credit.compromised_count}
        return {"copies": credit.copy_count, **counts, **self._summarize_weight(credit.weight)}

    def _list_concepts(self, calibration: Calibration) -> list[ConceptId]:
        small_codebooks = (x for x in self._index.codebooks if len(x.concepts) <= _MAX_REPORTED_CONCEPTS)
        registered = (resolve_concept_id(codebook, name) for codebook in small_codebooks for name in codebook.names)
        return sorted({*registered, *calibration.tested_counts, *self._concepts})

    def _list_contributors(self, calibration: Calibration, total: int) -> list[dict[str, Any]]:
        rows, display_names = defaultdict[str, list[dict[str, Any]]](list), {}
        for key in self._list_concepts(calibration):
            concept, credit, contributor = self._get_concept(key), self._concepts[key], self._get_contributor(key)
            recall = calibration.detected_counts[key], calibration.tested_counts[key]
            row = {"name": concept.name, "licence": concept.licence, **credit.summarize(total)}
            row |= _correct_for_recall(credit.file_count, total, *recall) | self._summarize_flags(credit)
            row |= {"model": key.model_id, "display_name": concept.display_name, "url": concept.url}
            rows[contributor].append(row | {"revoked": concept.revoked})
            display_names[contributor] = None if concept.owner else concept.display_name
        credits = sorted(
            ((name, self._contributors[name]) for name in rows), key=lambda x: (-x[1].weight, -x[1].credit)
        )
        return [
            {"name": name, **credit.summarize(total), **self._summarize_flags(credit)}
            | {"display_name": display_names[name], "concepts": rows[name]}
            for name, credit in credits
        ]

    def _summarize_table(self, weights: OutputWeights) -> dict[str, Any]:
        """`total` is the sum of the table: of the contributors, the unattributed, the unreadable and the unmatched."""
        unmatched = sum(weights.unmatched.values())
        amounts = {"total": sum(self._verdict_weights.values()) + unmatched, "unmatched": unmatched}
        amounts["unreadable"] = self._verdict_weights["error"]
        files = {"unmatched_files": list(weights.unmatched), "unlisted_files": self._unlisted_count}
        return {name: float(amount) for name, amount in amounts.items()} | files

    def build_statement(self, calibration: Calibration, fpr: float, repeated_path_count: int) -> Statement:
        """Compute fractions of the readable files. A large codebook lists only detected and calibrated concepts."""
        total, codebooks = self._verdicts.total() - self._verdicts["error"], self._index.codebooks
        unattributed_count = total - self._verdicts["attributed"]
        remainder = _Credit(unattributed_count, 0, unattributed_count).summarize(total)
        remainder["copies"] = self._unattributed_copy_count
        remainder |= self._summarize_weight(self._verdict_weights["model-only"] + self._verdict_weights["not-found"])
        registries = [
            {"model": x.model_id, "keys": list(x.key_fingerprints), "compromised_keys": list(x.compromised_keys)}
            for x in codebooks
        ]
        return {
            "format_version": 3,
            "model": codebooks[0].model_id,
            "key_fingerprint": codebooks[0].key_fingerprint,
            "registries": registries,
            "fpr": fpr,
            "files": total,
            "unreadable": self._verdicts["error"],
            "count_copies": self._count_copies,
            "copies": self._copy_count,
            "repeated_paths": repeated_path_count,
            "calibration": calibration.totals,
            "weights": self._weights and self._summarize_table(self._weights),
            "several_concepts": self._multi_concept_count,
            "unattributed": {"model_only": self._verdicts["model-only"], **remainder},
            "contributors": self._list_contributors(calibration, total),
        }
