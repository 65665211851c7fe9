"""A concept, the validation of its name and details, and its public code."""

import hashlib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import not_
from typing import Annotated, Any

from pydantic import AwareDatetime, ConfigDict, Field

from .errors import ProvenanceError
from .storage import Record

MAX_NAME_LENGTH = 200
DETAIL_FIELDS = ("owner", "licence", "url")  # may be confidential
UPDATABLE_FIELDS = (*DETAIL_FIELDS, "display_name", "merged_into", "revoked")


def normalize_name(name: object, description: str = "concept name") -> str:
    """Validate and strip `name`, and convert it to NFC, since macOS decomposes accents in directory names."""
    if not isinstance(name, str):
        raise ProvenanceError(f"a {description} must be a string, got {name!r}")
    name = unicodedata.normalize("NFC", name).strip()
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ProvenanceError(f"a {description} must have 1 to {MAX_NAME_LENGTH} characters, got {name!r:.200}")
    if not name.isprintable() and any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ProvenanceError(f"a {description} must not contain control characters, got {name!r}")
    return name


def compute_concept_code(name: str) -> str:
    """Hash `name` to its public code. Copies of a registry that add concepts independently thus agree on them."""
    return hashlib.sha256(name.casefold().encode()).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class Concept:
    """A source of training data that a watermark can credit: an artist, a style or a data set.

    Wherever a concept is expected, a name or a mapping with these fields (without `code`) is accepted too.

    Attributes:
        name: 1 to 200 characters, unique in a codebook without regard to case. It determines the watermark, so it
            never changes.
        owner: The rights holder. The ledger sums the concepts of one owner.
        licence: The terms under which the data may be used.
        url: A link to the data or its owner.
        code: The public identifier, which the codebook derives from `name`.
        display_name: The name to show in place of `name`. It is public, as `name` is.
        merged_into: The concept that is credited for this one's watermark.
        revoked: Whether new watermarks of this concept are refused.

    Example:
        ```python
        from diffusers_provenance import Concept, Registry

        ana = Concept("ana", owner="Ana Silva", licence="CC-BY-4.0")
        registry = Registry.create(model_id="acme/studio-v1", concepts=[ana, "bo"])
        ```
    """

    __pydantic_config__ = ConfigDict(extra="forbid", strict=True)

    name: str
    owner: str | None = None
    licence: str | None = None
    url: str | None = None
    code: str = ""
    display_name: str | None = None
    merged_into: str | None = None
    revoked: Annotated[bool, Field(exclude_if=not_)] = False

    @property
    def has_public_updates(self) -> bool:
        """Whether the concept has a display name, is merged or is revoked."""
        return bool(self.display_name or self.merged_into or self.revoked)


class ConceptUpdate(Record):
    """An entry of `Codebook.history`.

    Attributes:
        time: When the update was made, in UTC.
        concept: The concept's name.
        field: The attribute of `Concept` that changed.
        old: Its value before the update.
        new: Its value after the update.
    """

    time: AwareDatetime
    concept: str
    field: str
    old: str | bool | None = None
    new: str | bool | None = None


ConceptLike = str | Concept | Mapping[str, str | bool | None]


def parse_field(name: str, field: str, value: object) -> Any:
    """Validate the `value` of a `field` of the concept `name`. Blank text becomes `None`."""
    if not isinstance(value, bool if field == "revoked" else str | None):
        expected = "True or False" if field == "revoked" else "a string"
        raise ProvenanceError(f"the {field} of {name!r} must be {expected}, got {value!r}")
    if not isinstance(value, str):
        return value
    if value.encode(errors="replace").decode() != value:  # JSON cannot store a lone surrogate
        raise ProvenanceError(f"the {field} of {name!r} is not valid Unicode: {value!r}")
    if not value.strip():
        return None
    return value if field in DETAIL_FIELDS else normalize_name(value, f"{field} value")


def parse_concept(source: ConceptLike) -> Concept:
    """Validate `source`, and return it with its normalized name and its code."""
    if isinstance(source, Mapping):
        if "name" not in source or not set(source) <= {"name", *UPDATABLE_FIELDS}:
            optional = ", ".join(UPDATABLE_FIELDS)
            raise ProvenanceError(f"a concept has a name and optionally {optional}; got {list(source)}")
        name, values = normalize_name(source["name"]), {key: source[key] for key in source if key != "name"}
    elif isinstance(source, Concept):
        name, values = normalize_name(source.name), {key: getattr(source, key) for key in UPDATABLE_FIELDS}
    else:
        name, values = normalize_name(source), {}
    fields = {field: parse_field(name, field, value) for field, value in values.items() if value is not None}
    return Concept(name, code=compute_concept_code(name), **fields)


def merge_details(known: Concept, new: Concept) -> Concept:
    """Return `known` with the fields that only `new` has. A conflicting field raises `ProvenanceError`."""
    for field in UPDATABLE_FIELDS:
        old_value, value = getattr(known, field), getattr(new, field)
        if value and old_value and value != old_value:
            cause = f"{known.name!r} already has the {field} {old_value!r}; it cannot become {value!r}"
            raise ProvenanceError(f"{cause}, except through `provenance update` or Registry.update")
        if value and not old_value:
            known = replace(known, **{field: value})
    return known
