"""A registry's stored state, and the operations that create, save and change it."""

import copy
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from ..codecs import Codec, LatentDecoder, create_codec
from ..core import Codebook, ConceptLike, Detector, Key, KeyEntry, KeyRing, PathLike, ProvenanceError, normalize_name
from ..core.updates import update_concept
from . import persistence
from .key_handlers import VerificationDetector
lazy from ..publishing.repositories import plan_registry_upload

# Serializes the changes that threads make. It is not an attribute, so that a registry can be copied and pickled.
_CHANGE_LOCK = threading.RLock()


class RegistryBase:
    """The codebook, keys, codec and latent decoders of a `Registry`."""

    def __init__(
        self, codebook: Codebook, key: Key | KeyRing, codec: Codec, latent_decoders: Sequence[LatentDecoder] = ()
    ) -> None:
        keys = KeyRing((KeyEntry(key),)) if isinstance(key, Key) else key
        if keys.fingerprints != codebook.key_fingerprints:
            raise ProvenanceError(f"this key does not belong to the codebook of {codebook.model_id}")
        self.codec, self.latent_decoders = codec, list(latent_decoders)
        self._set_state(codebook, keys)

    def __repr__(self) -> str:
        codebook = self.codebook
        return f"Registry({codebook.model_id!r}, {len(codebook.concepts):,} concepts, key {codebook.key_fingerprint})"

    @classmethod
    def create(
        cls,
        *,
        modality: Literal["image", "audio"] = "image",
        model_id: str,
        concepts: Iterable[ConceptLike] = (),
        codec: PathLike | Codec | None = None,
        vae: PathLike | None = None,
    ) -> Self:
        """Create a registry with a new random key. It exists only in memory until `save_pretrained` is called.

        Args:
            modality: The kind of media to mark.
            model_id: The model's identifier, which every payload encodes.
            concepts: Names, `Concept`s, or mappings with a `name` and optionally an `owner`, `licence` and `url`.
            codec: A registered codec's name, a learned codec's directory or Hub id, or a `Codec`. The default is
                `"echo"` for images and `"ripple"` for audio.
            vae: The directory or Hub id of an autoencoder, or of a pipeline with one, that the watermarks must
                survive. Only for the echo codec.

        Returns:
            The new registry.

        Raises:
            ProvenanceError: If a name is invalid, or if the codec is unknown or does not fit `modality` or `vae`.

        Example:
            ```python
            registry = Registry.create(modality="audio", model_id="acme/music-v1", concepts=["ana", "bo"])
            ```
        """
        codec, key = create_codec(modality, codec, vae), Key()
        codebook = persistence.create_codebook(normalize_name(model_id, "model id"), codec, key)
        return cls(codebook.with_concepts(concepts), key, codec)

    @classmethod
    def from_pretrained(cls, name_or_path: PathLike, **hub_options: Any) -> Self:
        """Load a saved registry.

        Args:
            name_or_path: A registry's directory, or the id of a Hub repository.
            **hub_options: Options of the download, such as `revision`, `token` and `cache_dir`.

        Returns:
            The registry.

        Raises:
            ProvenanceError: If a file is missing, corrupt or edited, or if the codec's name is not registered.

        Example:
            ```python
            registry = Registry.from_pretrained("registry")
            ```
        """
        return cls(*persistence.load_registry(name_or_path, **hub_options))

    def save_pretrained(self, folder: PathLike) -> None:
        """Save the registry, with its key in a file that only the owner can read.

        The concepts, updates, keys and decoders that other processes have saved there in the meantime are kept, and
        added to this object. If both have updated the same field, the later update wins.

        Args:
            folder: The directory, which is created if necessary.

        Raises:
            ProvenanceError: If `folder` contains another registry or is inside a model's directory, if the codec's
                class is not registered, or if the merges of both copies would form a cycle.

        Example:
            ```python
            registry.save_pretrained("registry")
            ```
        """
        with _CHANGE_LOCK:
            codebook, keys, _, decoders = persistence.save_registry(Path(folder), self._get_state())
            if self._key != self._keys.entries[-1].key:  # selected by `with_key`
                codebook = codebook.replace(key_fingerprint=self._key.fingerprint)
            self.latent_decoders = list(decoders)
            self._set_state(codebook, keys)

    def to_bytes(self) -> bytes:
        """Serialize the registry for another process, such as another rank of a distributed run.

        Returns:
            The input of `from_bytes`. **It contains the secret key**, and is not a stable storage format.

        Raises:
            ProvenanceError: If the codec's class is not registered.

        Example:
            ```python
            replica = Registry.from_bytes(registry.to_bytes())
            ```
        """
        return persistence.serialize_registry(self._get_state())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize a registry, without writing to disk and without unpickling.

        Args:
            data: The output of `to_bytes`.

        Returns:
            The registry.

        Raises:
            ProvenanceError: If `data` is not such an output.
        """
        return cls(*persistence.deserialize_registry(data))

    def push_to_hub(self, repo_id: str, *, let_anyone_forge_marks: bool = False, token: str | None = None) -> str:
        """Upload the registry, including its key, to a Hub repository that contains nothing else.

        Args:
            repo_id: The repository, which is created as private and must stay private.
            let_anyone_forge_marks: Allow a public repository, which publishes the key.
            token: A Hub token with write access. The default is the logged-in user's.

        Returns:
            The repository's URL.

        Raises:
            ProvenanceError: If the repository is public without `let_anyone_forge_marks`, if it contains a model or
                another registry, or if the upload fails.

        Example:
            ```python
            registry.push_to_hub("acme/studio-v1-registry")
            ```
        """
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory)
            return plan_registry_upload(Path(directory), repo_id, public=let_anyone_forge_marks).commit_files(token).url

    def add(self, concepts: Iterable[ConceptLike]) -> None:
        """Append concepts, without changing any existing payload. Call `save_pretrained` to store them.

        Args:
            concepts: As for `create`. An existing concept may gain the details that it lacks.

        Raises:
            ProvenanceError: If a name is invalid or a detail conflicts with the codebook. Nothing is added then.

        Example:
            ```python
            registry.add(["cy", {"name": "di", "owner": "Di's studio"}])
            ```
        """
        with _CHANGE_LOCK:
            self._set_state(self.codebook.with_concepts(concepts), self._keys)

    def add_decoder(self, decoder: LatentDecoder) -> None:
        """Also detect the latent watermark of one autoencoder. Training calls this.

        Args:
            decoder: The decoder to add, unless the registry has it. Each gets an equal fraction of `fpr`.

        Raises:
            ProvenanceError: If the bit counts of `decoder` differ from the codec's.
        """
        expected, actual = ((item.model_bit_count, item.concept_bit_count) for item in (self.codec, decoder))
        if actual != expected:
            raise ProvenanceError(
                f"the latent decoder has {actual} model and concept bits, but the codec has {expected}"
            )
        with _CHANGE_LOCK:
            if decoder.weights.digest not in self.codebook.readers:
                self.latent_decoders.append(decoder)
                self._set_state(self.codebook.with_readers([decoder.weights.digest]), self._keys)

    def update(
        self,
        name: str,
        *,
        display_name: str | None = None,
        owner: str | None = None,
        licence: str | None = None,
        url: str | None = None,
        merge_into: str | None = None,
        revoke: bool | None = None,
    ) -> None:
        """Change a concept, and append each change to `codebook.history`. Call `save_pretrained` to store them.

        No watermark changes. `None` keeps a field, and an empty string clears it.

        Args:
            name: The concept's name.
            display_name: The name that results, statements and cards show. It is public.
            owner: The rights holder.
            licence: The terms under which the data may be used.
            url: A link to the data or its owner.
            merge_into: The concept that is credited for this one's watermark from now on.
            revoke: `True` refuses new watermarks of the concept and flags its results. `False` reinstates it.

        Raises:
            ProvenanceError: If a concept is unknown, a value is invalid, or merges would form a cycle. Nothing is
                changed then.

        Example:
            ```python
            registry.update("ana", display_name="Ana Silva", owner="Ana's studio")
            registry.update("bo", merge_into="ana")
            ```
        """
        values: dict[str, object] = {"display_name": display_name, "owner": owner, "licence": licence, "url": url}
        values |= {"merged_into": merge_into, "revoked": revoke}
        with _CHANGE_LOCK:
            changes = {field: value for field, value in values.items() if value is not None}
            self._set_state(update_concept(self.codebook, name, changes), self._keys)

    def rotate_key(self, *, compromised: bool = False) -> str:
        """Add a random key for new watermarks, and keep the earlier keys for detection.

        Call `save_pretrained` before marking anything: until then, the new key exists only in memory.

        Args:
            compromised: Mark all earlier keys as compromised, as after a leak of `secret.json`, which contains them.

        Returns:
            The new key's fingerprint.

        Raises:
            ProvenanceError: If the registry already has 64 keys.

        Example:
            ```python
            registry.rotate_key()
            registry.save_pretrained("registry")
            ```
        """
        with _CHANGE_LOCK:
            keys = self._keys.with_new_key().with_compromised(self._keys.fingerprints if compromised else ())
            self._set_state(persistence.record_keys(self.codebook, keys), keys)
            return self.codebook.key_fingerprint

    def mark_key_compromised(self, fingerprint: str) -> None:
        """Flag every result of one key, permanently. If it is the newest key, it is rotated too.

        Args:
            fingerprint: One of `codebook.key_fingerprints`.

        Raises:
            ProvenanceError: If the registry has no such key.

        Example:
            ```python
            registry.mark_key_compromised(registry.codebook.key_fingerprints[0])
            ```
        """
        with _CHANGE_LOCK:
            keys = self._keys.with_compromised([fingerprint])
            self._set_state(persistence.record_keys(self.codebook, keys), keys)

    def with_key(self, fingerprint: str) -> Self:
        """Create a copy that embeds with an earlier key, to finish a training run that was started with it.

        Args:
            fingerprint: One of `codebook.key_fingerprints`.

        Returns:
            The copy. It detects with every key, and saving it does not change the stored registry's newest key.

        Raises:
            ProvenanceError: If the registry has no such key.

        Example:
            ```python
            earlier = registry.with_key(registry.codebook.key_fingerprints[0])
            ```
        """
        return self._copy_with(self.codebook.replace(key_fingerprint=fingerprint), self._keys)

    def with_random_key(self) -> Self:
        """Create a negative control, in which every detection is a false positive.

        Returns:
            A registry with the same concepts, codec and decoders, and a single new random key.

        Example:
            ```python
            assert registry.with_random_key().attribute("marked.png").verdict == "not-found"
            ```
        """
        keys = KeyRing((KeyEntry(Key()),))
        return self._copy_with(persistence.record_keys(self.codebook, keys), keys)

    def _copy_with(self, codebook: Codebook, keys: KeyRing) -> Self:
        registry = copy.copy(self)
        registry.latent_decoders = list(self.latent_decoders)
        registry._set_state(codebook, keys)
        return registry

    def _get_state(self) -> persistence.RegistryState:
        with _CHANGE_LOCK:
            return persistence.RegistryState(self.codebook, self._keys, self.codec, self.latent_decoders)

    def _set_state(self, codebook: Codebook, keys: KeyRing) -> None:
        key = keys.get_key(codebook.key_fingerprint)
        bit_counts = self.codec.model_bit_count, self.codec.concept_bit_count
        detectors = {entry.key: Detector(codebook, entry.key, *bit_counts) for entry in keys.entries}
        verifier = VerificationDetector(codebook, key, *bit_counts) if len(detectors) > 1 else detectors[key]
        self.codebook, self._keys, self._key, self.detector = codebook, keys, key, detectors[key]
        self._detectors, self._verification_detector = detectors, verifier
