"""The output log, which records each output and identifies it later."""

import json
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..core import Attribution, Codebook, Match, OutputMatch, PathLike, ProvenanceError, compute_concept_code
from .database import ConceptKey, Fingerprint, OutputFields, open_transaction
from .descriptors import describe_indexed_windows
from .fingerprints import Query, compute_fingerprint, get_media_kind, prepare_queries
from .search import search_thumbnails

_ANY_CONCEPT = ""  # not a valid name
_ALTERNATIVE_SCORE_MARGIN = 0.01
_STATUS_PRECEDENCE = ("matched", "partial", "unmatched", "inconclusive")


@dataclass(frozen=True)
class OutputRecord:
    """One output in an `OutputLog`.

    Attributes:
        id: A unique id, as the text of a UUID.
        time: When it was recorded, in UTC.
        model: The model's id.
        concepts: The concepts of its watermark.
        media_type: `"image"`, `"audio"` or `"video"`.
    """

    id: str
    time: datetime
    model: str
    concepts: tuple[str, ...]
    media_type: str


def _get_concept_keys(codebook: Codebook, names: Sequence[str]) -> list[ConceptKey]:
    return [(codebook.model_id, codebook.modality, compute_concept_code(name)) for name in names]


def _prepare_row(
    output: Any, codebook: Codebook, concepts: str | Sequence[str], sampling_rate: int | None
) -> tuple[OutputFields, list[ConceptKey], Fingerprint]:
    """Do all the work of recording an output that needs no lock."""
    indices = dict.fromkeys(map(codebook.index, [concepts] if isinstance(concepts, str) else concepts))
    names, kind = [codebook.concepts[index].name for index in indices], get_media_kind(output, codebook.modality)
    fingerprint = [(x, describe_indexed_windows(x)) for x in compute_fingerprint(output, kind, sampling_rate)]
    time, names_json = datetime.now(UTC).isoformat(), json.dumps(names, ensure_ascii=False)
    fields = str(uuid.uuid7()), time, codebook.model_id, names_json, kind
    return fields, _get_concept_keys(codebook, names or [_ANY_CONCEPT]), fingerprint


def _parse_fields(fields: OutputFields) -> OutputRecord:
    output_id, time, model, concepts, media_type = fields
    return OutputRecord(output_id, datetime.fromisoformat(time), model, tuple(json.loads(concepts)), media_type)


class OutputLog:
    """A SQLite file with the id, time, concepts and perceptual fingerprint of each output.

    Threads and processes can share one log, and the object can be pickled. Several models can share it too. It has no
    key, but **a fingerprint is a 40 px greyscale thumbnail**, so keep it as confidential as the outputs.

    Args:
        path: The file.
        create: Create the file if it is missing, readable only by its owner.

    Attributes:
        path: The file's absolute path.

    Raises:
        ProvenanceError: If the file cannot be opened, or is not an output log of a known schema version.

    Example:
        ```python
        from diffusers_provenance import OutputLog

        output_log = OutputLog("outputs.sqlite")
        record = output_log.record_output(marked := registry.mark("photo.png", "ana"), registry.codebook, ["ana"])
        assert registry.attribute(marked, output_log=output_log).concepts[0].outputs[0].status == "matched"
        ```
    """

    def __init__(self, path: PathLike, *, create: bool = True) -> None:
        self.path = Path(path).absolute()
        if create:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        elif not self.path.exists():
            raise ProvenanceError(f"the output log {path} does not exist")
        with open_transaction(self.path, "create" if create else "read"):
            pass  # validates the file before any long job

    def __repr__(self) -> str:
        return f"OutputLog({str(self.path)!r})"

    def count_records(self) -> int:
        """Return the number of recorded outputs."""
        with open_transaction(self.path) as database:
            return database.count_outputs()

    def get_record(self, output_id: str) -> OutputRecord | None:
        """Look up an output by its id.

        Args:
            output_id: The `id` of an `OutputRecord` or an `OutputMatch`.

        Returns:
            The record, or `None` if the log has no such output.
        """
        return self._fetch_record(str(output_id))

    def record_output(
        self,
        output: Any,
        codebook: Codebook,
        concepts: str | Sequence[str],
        *,
        sampling_rate: int | None = None,
        deduplicate: bool = False,
    ) -> OutputRecord:
        """Record one watermarked output.

        Args:
            output: An image or audio, in any form that `Registry.mark` accepts; or a video, as a file, a list of
                frames, or an array or tensor with 4 axes.
            codebook: The codebook of its watermark.
            concepts: The name or names in its watermark. With an empty list, the look-up of every concept includes it.
            sampling_rate: The sampling rate of an audio array or tensor, in Hz.
            deduplicate: If a record has the same concepts and exactly the same fingerprint, return it and add none.

        Returns:
            The record, which is on disk by then.

        Raises:
            ProvenanceError: If `output` is invalid, a name is unknown, or the log cannot be written.
        """
        fields, keys, fingerprint = _prepare_row(output, codebook, concepts, sampling_rate)
        with open_transaction(self.path, "write") as database:
            if not (duplicate := deduplicate and database.find_duplicate(keys, fingerprint)):
                database.insert_output(fields, keys, fingerprint)
        return _parse_fields(duplicate or fields)

    def record_outputs(
        self,
        outputs: Sequence[Any],
        codebook: Codebook,
        concepts: Sequence[str | Sequence[str]],
        *,
        sampling_rate: int | None = None,
    ) -> list[OutputRecord]:
        """Record several outputs in one transaction.

        Args:
            outputs: The outputs, each as for `record_output`.
            codebook: The codebook of their watermarks.
            concepts: One entry for each output: a name, or a list of names.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.

        Returns:
            A record for each output, in order.

        Raises:
            ProvenanceError: As for `record_output`. Nothing is recorded then.
        """
        if isinstance(concepts, str) or len(concepts) != len(outputs):
            raise ProvenanceError(f"concepts must be a list with one entry for each of the {len(outputs)} outputs")
        rows = [_prepare_row(x, codebook, entry, sampling_rate) for x, entry in zip(outputs, concepts, strict=True)]
        with open_transaction(self.path, "write") as database:
            for row in rows:
                database.insert_output(*row)
        return [_parse_fields(fields) for fields, _, _ in rows]

    def identify_outputs(
        self, source: Any, result: Attribution, codebook: Codebook, *, sampling_rate: int | None = None
    ) -> Attribution:
        """Compare attributed content with the logged outputs of its concepts. `attribute(output_log=)` calls this.

        Args:
            source: The image, audio or video file that was attributed.
            result: Its attribution by one registry.
            codebook: That registry's codebook.
            sampling_rate: The sampling rate of an audio array or tensor, in Hz.

        Returns:
            A copy of `result` in which each concept has `outputs`: the distinct results for its regions or spans.

        Raises:
            ProvenanceError: If `source` or the log cannot be read.
        """
        get_query_builder = cache(partial(prepare_queries, source, codebook.modality, sampling_rate))

        def identify_match(match: Match) -> Match:
            with open_transaction(self.path) as database:
                keys = _get_concept_keys(codebook, [*match.embedded_names, _ANY_CONCEPT])
                concept_rows = [row for key in keys if (row := database.find_concept_row(key)) is not None]
            if not concept_rows:
                return replace(match, outputs=(OutputMatch("not-logged"),))
            run_query, distinct = cache(partial(self._run_query, concept_rows)), dict[object, OutputMatch]()
            for queries in get_query_builder()(match):
                output = next((x for x in map(run_query, queries) if x.status == "matched"), None)
                output = output or min(map(run_query, queries), key=lambda x: _STATUS_PRECEDENCE.index(x.status))
                distinct.setdefault((output.status, output.id), output)
            return replace(match, outputs=tuple(distinct.values()))

        return replace(result, concepts=list(map(identify_match, result.concepts)))

    def _run_query(self, concept_rows: list[int], query: Query) -> OutputMatch:
        """Search each part of `query`. An output is matched if it matches most of the parts that have detail."""
        part_count, match_counts, score_sums, similarities = 0, Counter[int](), dict[int, float](), dict[int, float]()
        for views in query():
            with open_transaction(self.path) as database:  # one for each part, since it blocks writers
                candidates = search_thumbnails(database, concept_rows, views)
            part_count += candidates is not None
            match_counts.update({x.output_row for x in candidates or () if x.is_match})
            best_alignments = {x.output_row: x.alignment for x in reversed(candidates or ()) if x.is_partial_match}
            for row, alignment in best_alignments.items():
                score_sums[row] = score_sums.get(row, 0) + alignment.score
                similarities[row] = max(similarities.get(row, 0), alignment.similarity)
        if not score_sums:
            return OutputMatch("unmatched" if part_count else "inconclusive")
        matched_rows = [row for row, count in match_counts.items() if 2 * count > part_count]
        rows = sorted(matched_rows or score_sums, key=lambda row: (-score_sums[row], row))
        min_score_sum = score_sums[rows[0]] - _ALTERNATIVE_SCORE_MARGIN * part_count
        best, *others = filter(None, (self._fetch_record(row) for row in rows if score_sums[row] >= min_score_sum))
        similarity, alternatives = round(similarities[rows[0]], 3), tuple(record.id for record in others)
        return OutputMatch("matched" if matched_rows else "partial", best.id, best.time, similarity, alternatives)

    def _fetch_record(self, key: int | str) -> OutputRecord | None:
        with open_transaction(self.path) as database:
            fields = database.fetch_output(key)
        return _parse_fields(fields) if fields else None
