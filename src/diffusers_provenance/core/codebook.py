"""The public part of a registry: the model id, the concepts and the keys' fingerprints."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from operator import not_
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from .concepts import (
    DETAIL_FIELDS,
    Concept,
    ConceptLike,
    ConceptUpdate,
    compute_concept_code,
    merge_details,
    normalize_name,
    parse_concept,
)
from .errors import ProvenanceError, format_items
from .garbage_collection import pause_garbage_collection
from .storage import Digest, Record, read_record, write_file

CODEBOOK_FILE = "codebook.json"
MAX_CONCEPTS = 1 << 22

Label = tuple[str, ...]  # the concepts that one sample credits


def format_label(label: Sequence[str]) -> str:
    """Join the concept names of a label with ` + `."""
    return " + ".join(label)


def get_concept_names(labels: Iterable[Label]) -> list[str]:
    """Return the distinct names in `labels`, in order of first appearance."""
    return list(dict.fromkeys(name for label in labels for name in label))


class Codebook(Record):
    """The public part of a registry. It is immutable, contains no secret, and matches names without regard to case.

    Concepts are only ever appended, so each keeps its index.

    Attributes:
        format_version: The version of `codebook.json`.
        model_id: The name by which an attribution identifies the model.
        modality: The type of media that the registry marks.
        key_fingerprint: A hash that identifies, without revealing it, the secret key of new watermarks. In a model's
            codebook, it identifies the key that the model was trained with.
        concepts: The concepts, in order of registration.
        readers: The digests of the registry's latent decoders, so that a missing weight file is detected.
        rotated_keys: The fingerprints of all keys, oldest first. Empty until the first rotation.
        compromised_keys: The fingerprints of the keys that were marked as compromised.
        history: The updates of the concepts, oldest first. It has former owners, so no public file contains it.

    Example:
        ```python
        from diffusers_provenance import Registry

        codebook = Registry.create(model_id="acme/studio-v1", concepts=["ana", "bo"]).codebook
        assert codebook.names == ["ana", "bo"]
        assert "Bo" in codebook and codebook.index("bo") == 1
        ```
    """

    format_version: Literal[1, 2]
    model_id: str
    modality: Literal["image", "audio"]
    key_fingerprint: str
    concepts: tuple[Concept, ...]
    readers: tuple[Digest, ...] = ()
    rotated_keys: tuple[str, ...] = Field(default=(), exclude_if=not_)
    compromised_keys: tuple[str, ...] = Field(default=(), exclude_if=not_)
    history: tuple[ConceptUpdate, ...] = Field(default=(), exclude_if=not_)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {concept.code: index for index, concept in enumerate(self.concepts)}

    @property
    def names(self) -> list[str]:
        """The names of the concepts, in order."""
        return [concept.name for concept in self.concepts]

    @property
    def active_names(self) -> list[str]:
        """The names of the concepts that new watermarks may have, in order."""
        return [x.name for x in self.concepts if not (self.is_revoked(x.name) if x.merged_into else x.revoked)]

    @property
    def key_fingerprints(self) -> tuple[str, ...]:
        """The fingerprints of all keys, oldest first. The first identifies the registry permanently."""
        return self.rotated_keys or (self.key_fingerprint,)

    def __contains__(self, name: str) -> bool:
        return compute_concept_code(normalize_name(name)) in self._indices

    def index(self, name: str) -> int:
        """Find a concept.

        Args:
            name: The concept's name, in any letter case.

        Returns:
            Its index in `concepts`.

        Raises:
            ProvenanceError: If it is not in the codebook. The message suggests a similar name.
        """
        if (index := self._indices.get(compute_concept_code(normalize_name(name)))) is None:
            similar = difflib.get_close_matches(name, [concept.name for concept in self.concepts[:5000]], n=1)
            hint = f"; did you mean {similar[0]!r}?" if similar else ""
            raise ProvenanceError(f"unknown concept {name!r}: it is not in the codebook of {self.model_id}{hint}")
        return index

    def get_concept(self, name: str) -> Concept:
        """Return the concept named `name`. It raises as `index` does."""
        return self.concepts[self.index(name)]

    def list_merge_chain(self, name: str) -> list[Concept]:
        """Return the concept named `name`, the concept that it was merged into, and so on."""
        chain = {(concept := self.get_concept(name)).name: concept}
        while concept.merged_into:
            if (concept := self.get_concept(concept.merged_into)).name in chain:
                cycle = " into ".join(map(repr, [*chain, concept.name]))
                raise ProvenanceError(f"a concept cannot be merged into itself: {cycle}")
            chain[concept.name] = concept
        return list(chain.values())

    def resolve_concept(self, name: str) -> Concept:
        """Return the concept that is credited for the watermark of `name`, after any merges."""
        return self.list_merge_chain(name)[-1]

    def is_revoked(self, name: str) -> bool:
        """Return whether the concept named `name`, or one that it was merged into, is revoked."""
        return any(concept.revoked for concept in self.list_merge_chain(name))

    def check_not_revoked(self, names: Iterable[str]) -> None:
        """Raise `ProvenanceError` if one of `names` is revoked or unknown."""
        if revoked := [name for name in dict.fromkeys(names) if self.is_revoked(name)]:
            raise ProvenanceError(f"revoked in {self.model_id}, so refused for new watermarks: {format_items(revoked)}")

    def rebuild(self, **changes: Any) -> Codebook:
        """Return a copy with `changes` to its fields, in the oldest format version that can store it.

        Raises:
            ProvenanceError: If there are too many concepts, or a merge has an unknown target or is part of a cycle.
        """
        fields = {name: getattr(self, name) for name in Codebook.model_fields} | changes
        if len(fields["concepts"]) > MAX_CONCEPTS:
            raise ProvenanceError(f"a codebook can contain at most {MAX_CONCEPTS:,} concepts")
        is_updated = any(concept.has_public_updates for concept in fields["concepts"])
        needs_version_2 = is_updated or fields["history"] or fields["rotated_keys"] or fields["compromised_keys"]
        fields["format_version"] = 2 if needs_version_2 else 1
        codebook = Codebook.model_construct(**fields)
        codebook._check_merges()
        return codebook

    def _check_merges(self) -> None:
        for concept in self.concepts:
            if concept.merged_into:
                self.list_merge_chain(concept.name)

    @pause_garbage_collection()
    def with_concepts(self, concepts: Iterable[ConceptLike]) -> Codebook:
        """Append concepts to a copy of this codebook.

        Args:
            concepts: The concepts to add. An existing concept keeps its index, and gains the details that it lacked.

        Returns:
            The new codebook.

        Raises:
            ProvenanceError: If a name is invalid, two names differ only in case, or a stored detail would change.
        """
        if isinstance(concepts, str):
            raise ProvenanceError(f"concepts must be a list of names, got the single string {concepts!r}")
        table = {concept.code: concept for concept in self.concepts}
        spellings: dict[str, str] = {}
        for concept in map(parse_concept, concepts):
            if (other := spellings.setdefault(concept.code, concept.name)) != concept.name:
                raise ProvenanceError(f"{other!r} and {concept.name!r} differ only in letter case: keep one")
            table[concept.code] = merge_details(table[concept.code], concept) if concept.code in table else concept
            if len(table) > MAX_CONCEPTS:
                break
        return self.rebuild(concepts=tuple(table.values()))

    def check_same_key(self, model_codebook: Codebook | None, hint: str = "") -> None:
        """Raise `ProvenanceError`, with `hint` appended, if `model_codebook` has none of this codebook's keys."""
        if model_codebook and model_codebook.key_fingerprint not in self.key_fingerprints:
            if model_codebook.key_fingerprints[0] == self.key_fingerprints[0]:
                cause = f"this copy of the registry lacks the model's key {model_codebook.key_fingerprint}"
                raise ProvenanceError(f"{cause}: pass the copy in which the key was rotated{hint}")
            cause = f"the model carries the watermarks of {model_codebook.model_id}, from another registry"
            raise ProvenanceError(f"{cause}: pass that registry{hint}")

    def with_readers(self, digests: Iterable[str]) -> Codebook:
        """Return a copy that also lists the latent decoders with these `digests`."""
        return self.replace(readers=tuple(dict.fromkeys([*self.readers, *digests])))

    def with_updates_from(self, registry_codebook: Codebook) -> Codebook:
        """Return a copy of a model's codebook with its registry's current concept fields and compromised keys.

        It gains the concepts that its own were merged into, and has no history.
        """
        registry_codebook.check_same_key(self)
        concepts = {concept.code: concept for concept in self.concepts}
        for name in filter(registry_codebook.__contains__, self.names):
            concepts.update((concept.code, concept) for concept in registry_codebook.list_merge_chain(name))
        compromised_keys = {*self.compromised_keys, *registry_codebook.compromised_keys}
        own_keys = tuple(fingerprint for fingerprint in self.key_fingerprints if fingerprint in compromised_keys)
        return self.rebuild(concepts=tuple(concepts.values()), compromised_keys=own_keys, history=())

    @pause_garbage_collection()
    def without_details(self) -> Codebook:
        """Return a copy without owners, licence terms, URLs and the history, which may be confidential."""
        blank: dict[str, Any] = dict.fromkeys(DETAIL_FIELDS)
        concepts = (x if x.owner is x.licence is x.url is None else replace(x, **blank) for x in self.concepts)
        return self.rebuild(concepts=tuple(concepts), history=())

    def to_bytes(self) -> bytes:
        """Return the content of `codebook.json`."""
        return self.model_dump_json(indent=1, exclude_none=True).encode()

    def save(self, directory: Path) -> None:
        """Write `codebook.json` into `directory`, atomically."""
        write_file(directory / CODEBOOK_FILE, self.to_bytes())

    @classmethod
    @pause_garbage_collection()
    def load(cls, directory: Path) -> Codebook:
        """Read `codebook.json`.

        Args:
            directory: A registry or model directory.

        Returns:
            The stored codebook.

        Raises:
            ProvenanceError: If the file is missing, corrupt or of an unknown format version.
        """
        path = directory / CODEBOOK_FILE
        codebook = read_record(cls, path)
        for concept in codebook.concepts:
            if concept.code != compute_concept_code(concept.name):
                raise ProvenanceError(f"{path} is corrupt: {concept.name!r} does not match its code")
        if len(codebook._indices) != len(codebook.concepts):
            raise ProvenanceError(f"{path} is corrupt: it lists a concept twice")
        try:
            codebook._check_merges()
        except ProvenanceError as error:
            raise ProvenanceError(f"{path} is corrupt: {error}") from None
        return codebook
