"""The registry, which marks and attributes files with a codebook, its keys and a codec."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, Self, overload

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..core.attribution import Attribution
from ..core.detector import DEFAULT_FPR, MAX_CONCEPTS_PER_FILE, Detector, check_fpr
from ..core.errors import ProvenanceError
from ..core.storage import PathLike
from ..credentials import Signer
from ..media.audio.reading import AudioStream
from ..media.image.reading import DecodedImage
from ..runtime import CPU, get_codec_device
from .audit import Audit, run_audit
from .base import RegistryBase
from .chunks import call_or_return_error, collect_results, map_chunks, map_items, map_partitions
from .file_marking import mark_files
from .handlers import HANDLER_CLASSES, AudioStreams, ModalityHandler, batches
from .key_handlers import KeyHandler, attribute_items, attribute_with_keys
from .persistence import RegistryState
from .pickling import compute_state_digest, is_map_worker, wrap_state
from .sources import is_cell, is_collection, read_file_object
lazy from ..outputs.log import OutputLog
lazy from .cells import mark_cells

type Names = str | Sequence[str]
type Array = np.ndarray | Tensor
type FileSource = PathLike | bytes | BinaryIO | DecodedImage | AudioStream | AudioStreams
type Items = list[Any] | tuple[Any, ...]


class Registry(RegistryBase):
    """A model's concepts and secret keys, with the codec that embeds and detects their watermarks.

    **Keep it secret**: anyone who has a registry can detect, forge and remove its watermarks. Get one from `create` or
    `from_pretrained`.

    Attributes:
        codebook: The public part: the model's id, the modality and the concepts.
        codec: The codec that `mark` embeds with.
        latent_decoders: The decoders of the latent watermarks that models were trained on.
        detector: The hypothesis test for this codebook and the key of new watermarks.

    Example:
        ```python
        from diffusers_provenance import Registry

        registry = Registry.create(model_id="acme/studio-v1", concepts=["ana", "bo"])
        registry.save_pretrained("registry")
        marked = registry.mark("photo.png", "ana")
        assert registry.attribute(marked).concepts[0].name == "ana"
        ```
    """

    _device: torch.device | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_registry, (type(self), wrap_state(self._get_state()), self._device)

    def __copy__(self) -> Self:
        vars(duplicate := object.__new__(type(self))).update(vars(self))
        return duplicate

    def compute_digest(self) -> str:
        """Identify everything that decides a result, as `datasets` does to fingerprint a function with a registry.

        Returns:
            A hash of the keys' fingerprints, the codebook, the codec and the package's version. It is not secret.
        """
        return compute_state_digest(self._get_state())

    @property
    def device(self) -> torch.device:
        """The device that marks and attributes: the one set by `to`, or else a CUDA GPU if there is one."""
        return self._device or (CPU if is_map_worker() else get_codec_device())

    def to(self, device: str | torch.device) -> Self:
        """Set the device that marks and attributes.

        Args:
            device: A torch device, such as `"cpu"` or `"cuda:1"`.

        Returns:
            This registry.

        Raises:
            ProvenanceError: If the device is not available.

        Example:
            ```python
            registry = Registry.from_pretrained("registry").to("cpu")
            ```
        """
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
            raise ProvenanceError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
        return self

    @property
    def handler(self) -> ModalityHandler:
        """The handler that marks, on the calling thread's device. For use within this package."""
        detector = self._verification_detector
        others = [other for key, other in self._detectors.items() if key != self._key]
        return self._create_handler(detector, others)

    @property
    def key_handlers(self) -> list[KeyHandler]:
        """Each key with the handler that detects its watermarks, oldest first. For use within this package."""
        return [KeyHandler(self._create_handler(detector), key) for key, detector in self._detectors.items()]

    def run_attribution(self, attribute: Callable[[Any, float], Attribution], fpr: float) -> Attribution:
        """Call `attribute(handler, rate)` for each key, and combine the results. For use within this package."""
        return attribute_with_keys(self.key_handlers, attribute, fpr)

    def resolve_names(self, concept: Names) -> list[str]:
        """Validate the names for a new watermark, and return the distinct ones in the codebook's spelling and order."""
        codebook = self.codebook
        indices = sorted({codebook.index(name) for name in batches.list_names(concept)})
        if not 0 < len(indices) <= MAX_CONCEPTS_PER_FILE:
            raise ProvenanceError(f"a file takes 1 to {MAX_CONCEPTS_PER_FILE} concepts, got {len(indices)}")
        codebook.check_not_revoked(names := [codebook.concepts[index].name for index in indices])
        return names

    def get_payloads(self, concepts: Sequence[Names]) -> Tensor:
        """Derive the secret values `[model || concept]` that the codec embeds.

        Args:
            concepts: One entry for each item: a name, or a list of up to 8 names. An empty list gives the model's
                part alone.

        Returns:
            A float32 tensor of shape `(batch, codec.bit_count)` on the CPU.

        Raises:
            ProvenanceError: If a name is unknown or revoked, or an entry has too many names.

        Example:
            ```python
            marked = registry.codec.embed_payload(torch.rand(2, 3, 64, 64), registry.get_payloads(["ana", "bo"]))
            ```
        """
        batches.check_concept_count(concepts)
        names = [entry and self.resolve_names(entry) for entry in map(batches.list_names, concepts)]
        return torch.from_numpy(self.detector.get_payloads(names))

    @overload
    def mark[T: (Image, np.ndarray, Tensor)](
        self, source: T, concept: Names, *, sampling_rate: int | None = ...
    ) -> T: ...
    @overload
    def mark(self, source: FileSource, concept: Names, *, sampling_rate: int | None = ...) -> Image | np.ndarray: ...
    @overload
    def mark(self, source: Mapping[str, Any], concept: Names) -> dict[str, Any]: ...
    @overload
    def mark(self, source: Items, concept: Names, *, sampling_rate: int | None = ...) -> list[Any]: ...
    def mark(self, source: Any, concept: Names, *, sampling_rate: int | None = None) -> Any:
        """Embed a watermark, and verify that it is detected in the result.

        Args:
            source: A path, a file's bytes, a binary file object, a PIL image, an array or a tensor; or a batch, as a
                list or with a batch axis. Floating-point pixels are in [0, 1].
            concept: A name, or a list of up to 8 names. Every item of a batch gets all of them; see `mark_batch`.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.

        Returns:
            A watermarked copy. A PIL image, an array or a tensor keeps its type and shape, and a list gives a list.
            An image file gives a PIL image, and an audio file an array of shape `(channels, samples)`.
            A `datasets` cell, a dict with `bytes` or a `path`, gives a cell with the `bytes` of the marked file.

        Raises:
            CannotCarryMark: If `source` is too small, has too little detail, or carries another concept's watermark.
            ProvenanceError: If `source` is invalid, or a name is unknown or revoked. Also if a batch has as many
                items as `concept` has names, which is ambiguous.

        Example:
            ```python
            registry.mark("photo.png", "ana").save("marked.png")
            ```
        """
        entries = batches.list_names(concept)
        handler, names = self.handler, self.resolve_names(entries)
        if is_cell(source):
            return mark_cells(self, [source], [names])[0]

        def mark_source(source: Any) -> Any:
            is_batch = handler.is_batch(source)
            if len(entries) > 1:
                item_count = len(source) if is_batch else handler.count_possible_items(source, sampling_rate)
                if item_count == len(entries):
                    raise ProvenanceError(batches.describe_ambiguous_names(source))
            if not is_batch:
                return handler.run(lambda active: active.mark_ambiguous(source, names, sampling_rate))
            if batches.is_array(source) or not any(map(handler.may_be_batch, source)):
                return self.mark_batch(source, [names] * len(source), sampling_rate=sampling_rate)
            return map_items(mark_source, source)

        return mark_source(read_file_object(source))

    @overload
    def mark_batch[T: Array](self, sources: T, concepts: Sequence[Names], *, sampling_rate: int | None = ...) -> T: ...
    @overload
    def mark_batch(
        self, sources: Items, concepts: Sequence[Names], *, sampling_rate: int | None = ...
    ) -> list[Any]: ...
    def mark_batch(self, sources: Any, concepts: Sequence[Names], *, sampling_rate: int | None = None) -> Any:
        """Mark each item of a batch with different concepts.

        Args:
            sources: A list of what `mark` accepts, an array or tensor of images with a batch axis, or audio of shape
                `(batch, samples)` or `(batch, channels, samples)`.
            concepts: One entry for each item: a name, or a list of up to 8 names.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.

        Returns:
            The watermarked copies, as an array or a tensor if `sources` is one, and otherwise as a list.

        Raises:
            CannotCarryMark: If an item cannot carry its watermark. The message has the item's index.
            ProvenanceError: If `sources` is not a batch, or if `concepts` does not have a valid entry for each item.

        Example:
            ```python
            first, second = registry.mark_batch(["first.png", "second.png"], ["ana", ["ana", "bo"]])
            ```
        """
        (handler := self.handler).check_batch(sources)
        batches.check_concept_count(concepts, len(sources))
        names = [self.resolve_names(entry) for entry in concepts]
        if isinstance(sources, list | tuple) and any(map(is_cell, sources)):
            return mark_cells(self, sources, names)
        items = sources if batches.is_array(sources) else map_items(lambda item: item, sources)
        return batches.stack_like(handler.mark_batch(items, names, sampling_rate), sources)

    def mark_file(
        self, source: PathLike, target: PathLike, concept: Names, *, signer: Signer | None = None
    ) -> list[str]:
        """Write a watermarked copy of a file, with its metadata. The copy is verified before it replaces `target`.

        Args:
            source: The file to mark.
            target: The output path, whose extension selects the format.
            concept: A name, or a list of up to 8 names.
            signer: If set, the copy also gets signed Content Credentials.

        Returns:
            A warning for each property of `source` that the copy does not retain.

        Raises:
            CannotCarryMark: If the watermark is not detected in the encoded copy, or `source` has another concept's.
            ProvenanceError: If `source` is unreadable or is `target`, if the extension is unknown, or if a name is
                unknown or revoked.

        Example:
            ```python
            for message in registry.mark_file("photo.png", "marked.jpg", "ana"):
                print(message)
            ```
        """
        (result,) = mark_files(self, [(source, target, concept)], signer)
        if isinstance(result, Exception):
            raise result
        return result

    @overload
    def attribute(
        self,
        source: FileSource | Image,
        fpr: float = ...,
        *,
        sampling_rate: int | None = ...,
        output_log: OutputLog | None = ...,
    ) -> Attribution: ...
    @overload
    def attribute(
        self,
        source: Items | Iterator[Any],
        fpr: float = ...,
        *,
        sampling_rate: int | None = ...,
        output_log: OutputLog | None = ...,
    ) -> list[Attribution]: ...
    @overload
    def attribute(
        self, source: Array, fpr: float = ..., *, sampling_rate: int | None = ..., output_log: OutputLog | None = ...
    ) -> Attribution | list[Attribution]: ...
    def attribute(
        self,
        source: Any,
        fpr: float = DEFAULT_FPR,
        *,
        sampling_rate: int | None = None,
        output_log: OutputLog | None = None,
    ) -> Any:
        """Detect the watermarks of this registry's model and concepts, under all of its keys.

        Args:
            source: An item or a batch, in the forms that `mark` accepts; a video file; or an iterator of items.
            fpr: The false-positive rate for each item: a bound on the probability, over the choice of key, that the
                result names a model or a concept whose watermark the item does not carry.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.
            output_log: If set, each match is looked up in it, to fill `Match.outputs`.

        Returns:
            An `Attribution`, or a list of them for a list, an iterator, and an array or tensor with a batch axis.

        Raises:
            ProvenanceError: If `source` is unreadable or invalid, or `fpr` is not between 0 and 1. Also if the rows of
                `(rows, samples)` audio have different verdicts; use `attribute_batch` for those. The error of a
                batch starts with the item's index.

        Example:
            ```python
            result = registry.attribute("upload.jpg")
            print(result.verdict, [match.name for match in result.concepts])
            ```
        """
        check_fpr(fpr)
        handlers = self.key_handlers  # selected on this thread, since the current CUDA device is thread-local
        handler = handlers[0].handler
        attribute_chunk = partial(self._attribute_chunk, handlers, fpr, sampling_rate, output_log)

        def attribute_separately(items: list[Any]) -> list[Any]:
            return [call_or_return_error(attribute_source, item) for item in items]

        def get_function(item: Any) -> Any:
            return attribute_separately if is_collection(item) or handler.may_be_batch(item) else attribute_chunk

        def attribute_source(source: Any) -> Any:
            if is_collection(source):
                return collect_results(self._map_chunks(lambda chunk: map_partitions(chunk, get_function), source))
            if handler.is_batch(source):
                return self.attribute_batch(source, fpr, sampling_rate=sampling_rate, output_log=output_log)
            if handler.may_be_batch(source):
                result = attribute_with_keys(
                    handlers, lambda x, rate: x.attribute_ambiguous(source, rate, sampling_rate), fpr
                )
                return self._identify_outputs(source, result, sampling_rate, output_log)
            if isinstance(outcome := attribute_chunk([source])[0], ProvenanceError):
                raise outcome
            return outcome

        return attribute_source(read_file_object(source))

    def attribute_batch(
        self,
        sources: Items | Iterator[Any] | Array,
        fpr: float = DEFAULT_FPR,
        *,
        sampling_rate: int | None = None,
        output_log: OutputLog | None = None,
    ) -> list[Attribution]:
        """Attribute each item of a batch.

        Args:
            sources: A batch, in the forms that `mark_batch` accepts, or an iterator of items.
            fpr: The false-positive rate for each item.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.
            output_log: If set, each match is looked up in it, to fill `Match.outputs`.

        Returns:
            A result for each item, in order.

        Raises:
            ProvenanceError: If `sources` is not a batch, an item is invalid, or `fpr` is not between 0 and 1.

        Example:
            ```python
            verdicts = [result.verdict for result in registry.attribute_batch(["first.png", "second.png"])]
            ```
        """
        return collect_results(self.iter_attributions(sources, fpr, sampling_rate=sampling_rate, output_log=output_log))

    def iter_attributions(
        self,
        sources: Iterable[Any] | Array,
        fpr: float = DEFAULT_FPR,
        *,
        sampling_rate: int | None = None,
        output_log: OutputLog | None = None,
    ) -> Iterator[Attribution | ProvenanceError]:
        """Attribute any number of items in batches, with bounded memory. An invalid item does not stop the others.

        Args:
            sources: As for `attribute_batch`.
            fpr: The false-positive rate for each item.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.
            output_log: If set, each match is looked up in it, to fill `Match.outputs`.

        Returns:
            Each item's result or error, in order.

        Raises:
            ProvenanceError: If `sources` is not a batch, or `fpr` is not between 0 and 1.

        Example:
            ```python
            for result in registry.iter_attributions(["first.png", "missing.png"]):
                print(result if isinstance(result, ProvenanceError) else result.verdict)
            ```
        """
        check_fpr(fpr)
        handlers = self.key_handlers
        if not is_collection(sources):
            handlers[0].handler.check_batch(sources)
        return self._map_chunks(partial(self._attribute_chunk, handlers, fpr, sampling_rate, output_log), sources)

    def audit(
        self, sources: FileSource | Image | Iterable[Any], fpr: float = DEFAULT_FPR, *, sampling_rate: int | None = None
    ) -> Audit:
        """Pool the evidence in a model's outputs, to detect watermarks that are too weak in any single output.

        Args:
            sources: A directory, a batch, or any iterable of items. An unreadable path is recorded and skipped.
            fpr: The false-positive rate of the entire audit, under all keys.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.

        Returns:
            The pooled test, with negative controls.

        Raises:
            ProvenanceError: If there is no readable item, or `fpr` is not between 0 and 1.

        Example:
            ```python
            audit = registry.audit("outputs")
            print(audit.verdict, audit.p_values)
            ```
        """
        sources = read_file_object(sources)
        items = self.handler.iter_audit_sources([sources] if isinstance(sources, bytes) else sources, sampling_rate)
        return run_audit(self.key_handlers, map(read_file_object, items), fpr, sampling_rate)

    def _create_handler(self, detector: Detector, other_detectors: Sequence[Detector] = ()) -> ModalityHandler:
        if is_map_worker():  # OpenMP deadlocks in a forked child if its parent has used several threads
            torch.set_num_threads(1)
        handler_class = HANDLER_CLASSES[self.codec.modality]
        return handler_class(detector, self.codec, self.latent_decoders, self.device, other_detectors)

    def _map_chunks[T](self, function: Callable[[Any], list[T]], sources: Any) -> Iterator[T | ProvenanceError]:
        is_threaded = self.device.type == "cpu" or not HANDLER_CLASSES[self.codec.modality].has_gpu_batches
        return map_chunks(function, sources, is_threaded=is_threaded)

    def _attribute_chunk(
        self,
        handlers: Sequence[KeyHandler],
        fpr: float,
        sampling_rate: int | None,
        output_log: OutputLog | None,
        sources: Sequence[Any],
    ) -> list[Attribution | ProvenanceError]:
        results = attribute_items(handlers, sources, fpr, sampling_rate)
        for index, result in enumerate(results) if output_log is not None else ():
            if isinstance(result, Attribution):
                arguments = sources[index], result, sampling_rate, output_log
                results[index] = call_or_return_error(self._identify_outputs, *arguments)
        return results

    def _identify_outputs(
        self, source: Any, result: Attribution, sampling_rate: int | None, output_log: OutputLog | None
    ) -> Attribution:
        if output_log is None:
            return result
        return output_log.identify_outputs(source, result, self.codebook, sampling_rate=sampling_rate)


def _restore_registry(cls: type[Registry], state: RegistryState, device: torch.device | None) -> Registry:
    registry = cls(*state)
    registry._device = device
    return registry
