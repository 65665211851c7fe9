"""Pickles a registry for another process, and keeps its keys out of the fingerprints of `datasets`."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import __version__
from ..codecs import Codec, LatentDecoder, WeightFile
from ..core import Codebook, KeyRing
from .persistence import RegistryState


def _dump_codec(codec: Codec) -> str:
    return codec.model_dump_json(exclude={"name"})  # only a registered class has a name


def compute_state_digest(state: RegistryState) -> str:
    """Return a public hash of all that decides a result. The codec's settings may be secret, so they are keyed."""
    settings = f"{type(state.codec).__qualname__} {_dump_codec(state.codec)}".encode()
    checksum = state.keys.entries[0].key.compute_checksum(settings)
    return hashlib.sha256(f"{__version__} {checksum} ".encode() + state.codebook.to_bytes()).hexdigest()


def _rebuild_state(
    codebook: Codebook,
    keys: KeyRing,
    codec: Codec,
    decoders: Sequence[tuple[type[LatentDecoder], str]],
    files: Mapping[str, bytes],
) -> RegistryState:
    def get_file(digest: str) -> WeightFile:
        return WeightFile(digest, lambda: files[digest])

    codec.load_weights(get_file)
    return RegistryState(codebook, keys, codec, [cls(get_file(digest)) for cls, digest in decoders])


@dataclass(frozen=True)
class _CodecFields:
    """Is unpickled as a codec without weights."""

    codec: Codec

    def __reduce__(self) -> tuple[Any, ...]:
        return _parse_codec, (type(self.codec), _dump_codec(self.codec))


def _parse_codec(codec_class: type[Codec], fields: str) -> Codec:
    return codec_class.model_validate_json(fields)


@dataclass(frozen=True)
class _SecretState:
    """Is unpickled as its `state`, with the keys and without the caches and locks that using it has created."""

    state: RegistryState

    def __reduce__(self) -> tuple[Any, ...]:
        codebook, keys, codec, decoders = self.state
        files = {weight_file.digest: weight_file.to_bytes() for weight_file in self.state.weight_files}
        decoder_files = [(type(decoder), decoder.weights.digest) for decoder in decoders]
        return _rebuild_state, (codebook, keys, _CodecFields(codec), decoder_files, files)


def wrap_state(state: RegistryState) -> object:
    """Return an object that is unpickled as `state`, but that `datasets` hashes by `compute_state_digest`.

    `datasets` hashes a mapped function with a pickler of its own, and sends it to workers through a pipe with another.
    """
    if hashing_module := sys.modules.get("datasets.utils._dill"):
        hashing_module.pklregister(_SecretState)(lambda pickler, x: pickler.save(compute_state_digest(x.state)))
    return _SecretState(state)


def is_map_worker() -> bool:
    """Return whether this is a worker of `datasets.Dataset.map`, which the `multiprocess` package forks."""
    return "multiprocess" in sys.modules and sys.modules["multiprocess"].parent_process() is not None
