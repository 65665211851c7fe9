"""The stored form of a registry: the public `codebook.json`, the private `secret.json`, and the weight files."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from filelock import FileLock

from ..codecs import Codec, LatentDecoder, WeightFile, load_latent_decoder
from ..core.codebook import CODEBOOK_FILE, Codebook
from ..core.errors import ProvenanceError
from ..core.key_ring import KeyRing
from ..core.keys import Key
from ..core.model_files import is_model_directory
from ..core.storage import PathLike, parse_record, stage_files, sync_renames, write_file
from ..core.updates import merge_codebooks
from ..hub.download import pin_revision, resolve_directory
from .secret_file import SECRET_FILE as SECRET_FILE
from .secret_file import Secret, is_same_registry, parse_secret, serialize_secret

_IGNORE_PATTERNS = (SECRET_FILE.encode(), b".lock", b".*.partial")  # the last matches temporary copies of the secret


class RegistryState(NamedTuple):
    """The arguments of `Registry`. It contains the keys."""

    codebook: Codebook
    keys: KeyRing
    codec: Codec
    latent_decoders: Sequence[LatentDecoder] = ()

    @property
    def secret(self) -> Secret:
        """The content of `secret.json`."""
        return Secret(self.keys, self.codebook.model_id, self.codec)

    @property
    def weight_files(self) -> list[WeightFile]:
        """The weight files of the codec and of the latent decoders."""
        return [*self.codec.weight_files, *(decoder.weights for decoder in self.latent_decoders)]


def record_keys(codebook: Codebook, keys: KeyRing) -> Codebook:
    """Return `codebook` with the fingerprints of `keys`, of which the newest embeds."""
    fields: dict[str, object] = {"key_fingerprint": keys.fingerprints[-1]}
    fields["rotated_keys"] = keys.fingerprints if len(keys.entries) > 1 else ()
    fields["compromised_keys"] = keys.compromised_fingerprints
    is_current = all(getattr(codebook, name) == value for name, value in fields.items())
    return codebook if is_current else codebook.rebuild(**fields)


def merge_stored(
    state: RegistryState, codebook: Codebook | None, secret: Secret | None, location: PathLike
) -> RegistryState:
    """Merge `state` with the `codebook` and the `secret` that `location` already has, without losing a key."""
    has_other_secret = secret and not is_same_registry(secret, state.secret)
    if has_other_secret or (codebook and codebook.key_fingerprints[0] != state.keys.fingerprints[0]):
        raise ProvenanceError(f"{location} already contains another registry, whose key must not be replaced")
    keys = secret.keys.merge(state.keys) if secret else state.keys
    if codebook:
        _check_has_keys(keys, codebook, location)
    merged = merge_codebooks(codebook, state.codebook) if codebook else state.codebook
    return state._replace(codebook=record_keys(merged, keys), keys=keys)


def _check_has_keys(keys: KeyRing, codebook: Codebook, location: PathLike) -> None:
    """`secret.json` is written first, so it has every key and every compromise that its codebook lists."""
    lacks_key = not set(codebook.key_fingerprints) <= set(keys.fingerprints)
    if lacks_key or not set(codebook.compromised_keys) <= set(keys.compromised_fingerprints):
        cause = f"the {SECRET_FILE} of {location} is older than the last key rotation in its {CODEBOOK_FILE}"
        raise ProvenanceError(f"{cause}: restore the newer {SECRET_FILE}")


def _read_secret(directory: Path) -> Secret:
    return parse_secret((directory / SECRET_FILE).read_bytes(), directory / SECRET_FILE)


def _load_weights(codebook: Codebook, secret: Secret, get_file: Callable[[str], WeightFile]) -> RegistryState:
    secret.codec.load_weights(get_file)
    decoders = [load_latent_decoder(codebook.modality, get_file(digest)) for digest in codebook.readers]
    return RegistryState(codebook, secret.keys, secret.codec, decoders)


def is_registry_directory(directory: Path) -> bool:
    """Return whether `directory` contains a key or a codebook."""
    return (directory / SECRET_FILE).exists() or (directory / CODEBOOK_FILE).exists()


def is_incomplete(directory: Path) -> bool:
    """Return whether `directory` has a key and no codebook, as after an interrupted creation."""
    return (directory / SECRET_FILE).exists() and not (directory / CODEBOOK_FILE).exists()


def load_incomplete(directory: Path) -> RegistryState:
    """Load the keys with an empty codebook. A concept that is added under its former name has its former payload."""
    secret, get_file = _read_secret(directory), partial(WeightFile.from_directory, directory)
    secret.codec.load_weights(get_file)
    digests = {path.stem for path in directory.glob("[0-9a-f]" * 32 + ".safetensors")}
    digests -= {weight_file.digest for weight_file in secret.codec.weight_files}
    codebook = create_codebook(secret.model_id, secret.codec, secret.keys.entries[0].key).with_readers(sorted(digests))
    return _load_weights(record_keys(codebook, secret.keys), secret, get_file)


def create_codebook(model_id: str, codec: Codec, key: Key) -> Codebook:
    """Return a codebook without concepts."""
    fields = {"model_id": model_id, "modality": codec.modality, "key_fingerprint": key.fingerprint}
    return Codebook.model_validate({"format_version": 1, "concepts": (), **fields})


def load_registry(name_or_path: PathLike, **hub_options: Any) -> RegistryState:
    """Load and validate the registry in a directory or in a Hub repository."""
    directory = resolve_directory(name_or_path, [CODEBOOK_FILE, SECRET_FILE], **hub_options)
    if not (directory / SECRET_FILE).exists():
        hint = " Its codebook may be a model's, but a model holds no key." if is_registry_directory(directory) else ""
        raise ProvenanceError(f"{name_or_path} is not a registry: it has no {SECRET_FILE}.{hint}")
    if is_incomplete(directory):
        remedy = "restore that file, or recreate it by passing the concepts to `provenance add`"
        raise ProvenanceError(f"{name_or_path} has a key but no {CODEBOOK_FILE}: {remedy}")
    # The reverse of the order of writing, so that a concurrent rotation cannot make the codebook the newer file.
    codebook, secret = Codebook.load(directory), _read_secret(directory)
    identity = secret.keys.fingerprints[0], secret.model_id, secret.codec.modality
    if identity != (codebook.key_fingerprints[0], codebook.model_id, codebook.modality):
        raise ProvenanceError(f"{name_or_path} is corrupt: its {SECRET_FILE} does not belong to its {CODEBOOK_FILE}")
    _check_has_keys(secret.keys, codebook, name_or_path)
    resolve_directory(name_or_path, ["*.safetensors"], **pin_revision(name_or_path, directory, hub_options))
    return _load_weights(record_keys(codebook, secret.keys), secret, partial(WeightFile.from_directory, directory))


def _ignore_secret(directory: Path) -> None:
    """Append to `.gitignore` the patterns that it lacks after its last negation, since Git applies the last match."""
    path = directory / ".gitignore"
    content = path.read_bytes() if path.exists() else b""
    effective_patterns = set(takewhile(lambda line: not line.startswith(b"!"), reversed(content.splitlines())))
    missing = b"".join(pattern + b"\n" for pattern in _IGNORE_PATTERNS if pattern not in effective_patterns)
    if missing or path.is_symlink():  # Git does not read a .gitignore that is a symbolic link
        write_file(path, content + (b"\n" if content and not content.endswith(b"\n") else b"") + missing)


def save_registry(directory: Path, state: RegistryState) -> RegistryState:
    """Write the registry, merged with any earlier version of it in `directory`, and return the merged state."""
    serialize_secret(state.secret)  # refuses an unregistered codec before anything is written
    for ancestor in filter(is_model_directory, (directory.resolve(), *directory.resolve().parents)):
        raise ProvenanceError(f"{ancestor} is a model's directory, which gets published; keep the registry outside it")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        codebook = Codebook.load(directory) if (directory / CODEBOOK_FILE).exists() else None
        secret = _read_secret(directory) if (directory / SECRET_FILE).exists() else None
        state = merge_stored(state, codebook, secret, directory)
        _ignore_secret(directory)
        for weight_file in state.weight_files:
            weight_file.save(directory)
        if secret and secret.keys != state.keys:  # this one rename commits a rotation
            write_file(directory / SECRET_FILE, serialize_secret(state.secret), private=True)
            sync_renames(directory)
        with stage_files(directory, last=CODEBOOK_FILE) as staging_directory:
            if not secret:
                write_file(staging_directory / SECRET_FILE, serialize_secret(state.secret), private=True)
            state.codebook.save(staging_directory)
    loaded, modality = {item.weights.digest: item for item in state.latent_decoders}, state.codebook.modality
    get_file = partial(WeightFile.from_directory, directory)
    decoders = [loaded.get(x) or load_latent_decoder(modality, get_file(x)) for x in state.codebook.readers]
    return state._replace(latent_decoders=decoders)


def serialize_registry(state: RegistryState) -> bytes:
    """Pack the registry's files, including the key, into one safetensors buffer."""
    files = {weight_file.digest: weight_file.to_bytes() for weight_file in state.weight_files}
    files[SECRET_FILE] = serialize_secret(state.secret)
    files[CODEBOOK_FILE] = state.codebook.to_bytes()
    return safetensors.numpy.save({name: np.frombuffer(data, np.uint8) for name, data in files.items()})


def deserialize_registry(data: bytes) -> RegistryState:
    """Invert `serialize_registry`, without accessing the file system."""
    try:
        files = safetensors.numpy.load(data)
        secret = parse_secret(files[SECRET_FILE].tobytes(), SECRET_FILE)
        codebook = parse_record(Codebook, files[CODEBOOK_FILE].tobytes(), CODEBOOK_FILE)
        return _load_weights(codebook, secret, lambda digest: WeightFile(digest, files[digest].tobytes))
    except safetensors.SafetensorError, KeyError:
        raise ProvenanceError("data is not the output of Registry.to_bytes") from None
