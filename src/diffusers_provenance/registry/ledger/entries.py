"""Journal entries: a file's identity, verdict and content hash, and the earlier file that it duplicates."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...core import Attribution, Codebook, ProvenanceError, hash_file, prefix_path
from ...jobs import DiskIndex, Input, Outcome, Result
from ...media.media_types import MEDIA_TYPES
from ...runtime import map_ordered
from ..registries import Registries

Entry = dict[str, Any]  # a line of `files.jsonl`
WATERMARK_FIELDS = ("concepts", "models", "keys")


class ConceptId(NamedTuple):
    """A concept of one registry, which its model id and its first key identify."""

    model_id: str
    first_key: str
    name: str


class CodebookIndex:
    """Finds the current codebook of a journal's results, so that they follow updates without being attributed again."""

    def __init__(self, registries: Registries) -> None:
        self.codebooks = [registry.codebook for registry in registries.members]
        self._by_key = {(x.model_id, key): x for x in self.codebooks for key in x.key_fingerprints}

    def get_codebook(self, concept: ConceptId) -> Codebook:
        """Return the codebook that contains `concept`."""
        return self._by_key[concept.model_id, concept.first_key]

    def iter_credits(self, entry: Entry) -> Iterator[tuple[ConceptId, bool, bool]]:
        """Yield for each watermark the credited concept, whether it is revoked, and whether its key is compromised."""
        for name, model_id, key in zip(entry["concepts"], entry["models"], entry["keys"], strict=True):
            codebook = self._by_key[model_id, key]
            yield resolve_concept_id(codebook, name), codebook.is_revoked(name), key in codebook.compromised_keys


def resolve_concept_id(codebook: Codebook, name: str) -> ConceptId:
    """Return the concept that is credited for the watermark of `name`."""
    return ConceptId(codebook.model_id, codebook.key_fingerprints[0], codebook.resolve_concept(name).name)


def _describe_attribution(best: Attribution) -> Entry:
    """Return the verdict, and in three parallel lists each watermark's embedded name, model id and key."""
    matches = [(result.model, match) for result in (best, *best.others) for match in result.concepts]
    rows = [(name, model_id, match.key_fingerprint) for model_id, match in matches for name in match.embedded_names]
    return {"verdict": best.verdict} | {field: [row[i] for row in rows] for i, field in enumerate(WATERMARK_FIELDS)}


def _hash_content(registries: Registries, file: Path) -> str:
    """Hash a video's bytes, unless only its soundtrack is attributed."""
    modality = registries.get_modality(file)
    hash_content = MEDIA_TYPES[modality].hash_content if modality in MEDIA_TYPES else hash_file
    return registries.members[0].handler.run(lambda _: hash_content(file))


def complete_entries(registries: Registries, fpr: float, inputs: Sequence[Input]) -> list[Result]:
    """Return each input's attribution, unless that is in its `options`, and its `content_hash`; or else an `error`."""
    indices = [index for index, item in enumerate(inputs) if not item.options]
    attributions = dict(zip(indices, registries.iter_attributions([inputs[i].path for i in indices], fpr), strict=True))

    def complete_entry(index: int) -> Result:
        item, attribution = inputs[index], attributions.get(index)
        if isinstance(attribution, ProvenanceError):
            return Result({"error": item.describe_error(attribution)})
        fields = _describe_attribution(attribution) if attribution else item.options
        try:
            return Result({**fields, "content_hash": _hash_content(registries, item.path)})
        except (ProvenanceError, OSError) as error:
            return Result({"error": item.describe_error(error)})

    return list(map_ordered(complete_entry, range(len(inputs))))


def build_entry(outcome: Outcome) -> Entry:
    """Return the entry of an input and its record from `complete_entries`."""
    item, record = outcome.input, outcome.record
    if "error" in record:
        error = prefix_path(item.name, record["error"])
        record = {"verdict": "error", **dict.fromkeys(WATERMARK_FIELDS, ()), "error": error}
    return item.identity | record


@dataclass
class CopyIndex:
    """Detects repeated paths to a file, and distinct files with equal content, among the files of each `group`."""

    repeated_path_count: int = 0
    _file_ids: DiskIndex = field(default_factory=DiskIndex)
    _first_names: DiskIndex = field(default_factory=DiskIndex)

    def filter_distinct(self, inputs: Iterable[Input], group: object = None) -> Iterator[Input]:
        """Omit further spellings of a path, and symbolic or hard links to a file that was already listed."""
        for item in inputs:
            if self._file_ids.insert([group, item.file_id]):
                self.repeated_path_count += 1
            else:
                yield item

    def link_copy(self, entry: Entry, group: object = None) -> Entry:
        """Return `entry`, with `copy_of` if an earlier entry had its content."""
        if "error" not in entry and (name := self._first_names.insert([group, entry["content_hash"]], entry["file"])):
            return entry | {"copy_of": name}
        return entry

    def has_content(self, content_hash: str) -> bool:
        """Return whether `link_copy` has received an entry with `content_hash` and no group."""
        return [None, content_hash] in self._first_names
