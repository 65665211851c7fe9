"""Updates the concepts of a codebook, and merges copies of a codebook that were updated independently."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from .codebook import Codebook
from .concepts import DETAIL_FIELDS, Concept, ConceptUpdate, merge_details, parse_field
from .timestamps import get_next_timestamp


def update_concept(codebook: Codebook, name: str, values: Mapping[str, object]) -> Codebook:
    """Return a copy in which the concept `name` has the field `values`, with a history entry for each that changed."""
    concepts, history, index = list(codebook.concepts), list(codebook.history), codebook.index(name)
    for field, value in values.items():
        concept = concepts[index]
        old, new = getattr(concept, field), parse_field(concept.name, field, value)
        if field == "merged_into" and new:
            new = codebook.get_concept(new).name
        if new != old:
            time = get_next_timestamp(history[-1].time if history else None)
            history.append(ConceptUpdate(time=time, concept=concept.name, field=field, old=old, new=new))
            concepts[index] = replace(concept, **{field: new})
    return codebook.rebuild(concepts=tuple(concepts), history=tuple(history))


def _merge_concept(stored: Concept, local: Concept, is_local_newer: Mapping[str, bool]) -> Concept:
    """Take each field of `is_local_newer` from the copy that updated it last. The others may only gain a value."""
    values = {field: getattr(local if is_local else stored, field) for field, is_local in is_local_newer.items()}
    return merge_details(replace(stored, **values), replace(local, **values))


def merge_codebooks(stored: Codebook, local: Codebook) -> Codebook:
    """Return `stored` with the concepts, updates and latent decoders of `local`. A field's latest update wins.

    Raises:
        ProvenanceError: If the copies were given different details without an update, or their merges form a cycle.
    """
    stored_times, local_times = ({(x.concept, x.field): x.time for x in copy.history} for copy in (stored, local))
    is_local_newer = defaultdict[int, dict[str, bool]](dict)
    for name, field in stored_times | local_times:
        stored_time, local_time = stored_times.get((name, field)), local_times.get((name, field))
        if stored_time != local_time and name in stored:
            is_newer = local_time is not None and (stored_time is None or local_time > stored_time)
            is_local_newer[stored.index(name)][field] = is_newer
    concepts = {concept.code: concept for concept in stored.concepts}
    for concept in local.concepts:
        if (known := concepts.setdefault(concept.code, concept)) != concept:
            concepts[concept.code] = _merge_concept(known, concept, is_local_newer[stored.index(known.name)])
    # A public copy's entries lack their values, so an entry with values replaces them.
    entries = sorted([*stored.history, *local.history], key=lambda x: (x.time, x.old != x.new))
    history = tuple({(x.time, x.concept, x.field): x for x in entries}.values())
    return stored.rebuild(concepts=tuple(concepts.values()), history=history).with_readers(local.readers)


def keep_published_updates(codebook: Codebook, published: Codebook) -> Codebook:
    """Return a model's `codebook` with the public updates and compromised keys that only its `published` copy has."""
    if published.key_fingerprints[0] != codebook.key_fingerprints[0]:
        return codebook
    concepts, published = {concept.code: concept for concept in codebook.concepts}, published.without_details()
    for name in (concept.name for concept in published.concepts if concept.has_public_updates):
        for concept in published.list_merge_chain(name):
            if not concepts.setdefault(concept.code, concept).has_public_updates:
                concepts[concept.code] = concept
    compromised_keys = tuple(dict.fromkeys([*codebook.compromised_keys, *published.compromised_keys]))
    return codebook.rebuild(concepts=tuple(concepts.values()), compromised_keys=compromised_keys)


def redact_codebook(codebook: Codebook, *, concept_details: bool) -> Codebook:
    """Return a registry's codebook for a public repository.

    Its history keeps the times that `merge_codebooks` needs, and no values.
    """
    public = codebook if concept_details else codebook.without_details()
    history = [entry for entry in codebook.history if concept_details or entry.field not in DETAIL_FIELDS]
    return public.rebuild(history=tuple(entry.replace(old=None, new=None) for entry in history))
