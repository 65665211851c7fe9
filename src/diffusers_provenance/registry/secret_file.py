"""The format of `secret.json`: a registry's keys, model id and codec settings, under a checksum."""

import json
from operator import not_
from typing import Annotated, Literal, NamedTuple

from pydantic import AwareDatetime, Field, JsonValue

from ..codecs import Codec
from ..codecs.base import parse_codec
from ..core import Key, KeyEntry, KeyRing, PathLike, ProvenanceError, Record, parse_record

SECRET_FILE = "secret.json"

_HexKey = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Secret(NamedTuple):
    """The content of `secret.json`. A `codec` that was read from it has no weights yet."""

    keys: KeyRing
    model_id: str
    codec: Codec


class _Rotation(Record):
    key: _HexKey = Field(repr=False)
    created: AwareDatetime


class _Document(Record):
    format_version: Literal[1, 2, 3]
    model_id: str
    key: _HexKey = Field(repr=False)  # the first key
    rotations: tuple[_Rotation, ...] = Field(default=(), exclude_if=not_)  # from version 3
    compromised_keys: tuple[str, ...] = Field(default=(), exclude_if=not_)  # from version 3
    codec: dict[str, JsonValue] = Field(repr=False)
    checksum: str | None = None  # from version 2


def _compute_checksum(first_key: Key, text: str | bytes) -> str:
    """Cover the fields as stored, so that a default cannot hide a removed one. JSON formatting has no effect."""
    fields = json.loads(text, parse_int=float)
    covered = {name: value for name, value in fields.items() if name not in ("format_version", "key", "checksum")}
    return first_key.compute_checksum(json.dumps(covered, sort_keys=True).encode())


def serialize_secret(secret: Secret) -> bytes:
    """Return the content of `secret.json`: version 3 if the key was rotated, and otherwise version 2."""
    first, *later = secret.keys.entries
    document = _Document(
        format_version=3 if later else 2,
        model_id=secret.model_id,
        key=first.key.secret.hex(),
        rotations=tuple(_Rotation.model_validate({"key": x.key.secret.hex(), "created": x.created}) for x in later),
        compromised_keys=secret.keys.compromised_fingerprints,
        codec=secret.codec.model_dump(mode="json"),
    )
    checksum = _compute_checksum(first.key, document.model_dump_json())
    return document.replace(checksum=checksum).model_dump_json(indent=1).encode()


def parse_secret(data: bytes, source: PathLike) -> Secret:
    """Validate `data`, in any format version. `source` identifies it in the message of a `ProvenanceError`."""
    document = parse_record(_Document, data, source)
    first_key = Key(bytes.fromhex(document.key))
    expected = _compute_checksum(first_key, data) if document.format_version > 1 else None
    if document.checksum != expected or bool(document.rotations) != (document.format_version == 3):
        raise ProvenanceError(
            f"{source} is corrupt or was edited: its checksum does not belong to its key, model_id and codec settings. "
            "Watermarks are only detected with the original values; undo the edit, or restore the file from a backup"
        )
    pairs = [(first_key, None), *((Key(bytes.fromhex(x.key)), x.created) for x in document.rotations)]
    entries = (KeyEntry(key, created, key.fingerprint in document.compromised_keys) for key, created in pairs)
    return Secret(KeyRing(tuple(entries)), document.model_id, parse_codec(document.codec, source))


def is_same_registry(first: Secret, second: Secret) -> bool:
    """Return whether two secrets differ at most by key rotations."""
    identities = [(x.keys.fingerprints[0], x.model_id, x.codec.model_dump(mode="json")) for x in (first, second)]
    return identities[0] == identities[1]
