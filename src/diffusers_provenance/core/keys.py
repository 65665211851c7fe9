"""The secret key, and the signs that are derived from it for a model and for each concept."""

import hashlib
import hmac
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Key:
    """256 random bits. Every derivation uses SHAKE-256 or HMAC, so its result is the same in every release."""

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    @property
    def fingerprint(self) -> str:
        """A public identifier, from which the key cannot be recovered."""
        return hashlib.shake_256(self.secret + b"fingerprint").hexdigest(16)

    def compute_checksum(self, data: bytes) -> str:
        """Return the HMAC-SHA-256 of `data`, which detects an edit of the settings that are stored with this key."""
        return hmac.digest(self.secret, b"settings" + data, "sha256").hex()

    def derive_null_key(self, index: int) -> Key:
        """Derive an independent key for a negative control. The same `index` always gives the same key."""
        return Key(hashlib.shake_256(self.secret + f"decoy {index}".encode()).digest(32))

    def derive_bits(self, model_id: str, labels: Iterable[str], bit_count: int) -> NDArray[np.uint8]:
        """Derive a row of independent, uniform bits for each label, packed and padded to a multiple of 64 bits."""
        prefix = self.secret + b"signs" + hashlib.sha256(model_id.encode()).digest()
        byte_count = -(-bit_count // 64) * 8
        rows = b"".join(hashlib.shake_256(prefix + label.encode()).digest(byte_count) for label in labels)
        return np.frombuffer(rows, dtype=np.uint8).reshape(-1, byte_count)


def unpack_signs(packed: NDArray[np.uint8], bit_count: int) -> NDArray[np.float32]:
    """Convert the first `bit_count` bits of each row to -1 and 1."""
    return np.unpackbits(packed, axis=-1, count=bit_count).astype(np.float32) * 2 - 1
