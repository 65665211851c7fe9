"""The keys of a registry: the newest embeds watermarks, and all of them detect."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from .errors import ProvenanceError, format_items
from .keys import Key
from .timestamps import get_next_timestamp

MAX_KEY_COUNT = 64  # attribution searches each file once for each key


@dataclass(frozen=True)
class KeyEntry:
    """A key, the time of the rotation that `created` it (`None` for the first key), and whether it has leaked."""

    key: Key
    created: datetime | None = None
    compromised: bool = False


@dataclass(frozen=True)
class KeyRing:
    """An append-only sequence of keys, oldest first. The newest is never compromised."""

    entries: tuple[KeyEntry, ...]

    @property
    def fingerprints(self) -> tuple[str, ...]:
        """The fingerprints of all keys, oldest first."""
        return tuple(entry.key.fingerprint for entry in self.entries)

    @property
    def compromised_fingerprints(self) -> tuple[str, ...]:
        """The fingerprints of the compromised keys, oldest first."""
        return tuple(entry.key.fingerprint for entry in self.entries if entry.compromised)

    def get_key(self, fingerprint: str) -> Key:
        """Return the key with `fingerprint`, or raise `ProvenanceError`."""
        if fingerprint not in self.fingerprints:
            known = format_items(self.fingerprints)
            raise ProvenanceError(f"the registry has no key with the fingerprint {fingerprint!r}; it has {known}")
        return self.entries[self.fingerprints.index(fingerprint)].key

    def with_new_key(self) -> KeyRing:
        """Return a copy that ends with a new random key."""
        if len(self.entries) >= MAX_KEY_COUNT:
            raise ProvenanceError(f"a registry can contain at most {MAX_KEY_COUNT} keys; create another registry")
        return KeyRing((*self.entries, KeyEntry(Key(), get_next_timestamp(self.entries[-1].created))))

    def with_compromised(self, fingerprints: Iterable[str]) -> KeyRing:
        """Return a copy in which these keys are compromised, with a new key if the newest is among them."""
        keys = set(map(self.get_key, fingerprints))
        ring = self.with_new_key() if self.entries[-1].key in keys else self
        return KeyRing(tuple(replace(x, compromised=True) if x.key in keys else x for x in ring.entries))

    def merge(self, other: KeyRing) -> KeyRing:
        """Return the keys of two rings with the same first key. A key that either has as compromised stays so."""
        first, *later = {x.key: x for x in (*self.entries, *other.entries)}.values()
        ring = KeyRing((first, *sorted(later, key=lambda entry: (entry.created, entry.key.fingerprint))))
        return ring.with_compromised([*self.compromised_fingerprints, *other.compromised_fingerprints])
