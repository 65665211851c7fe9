"""The interface of a modality handler, and the verification that all handlers apply to their outputs."""

import os
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ...codecs import Codec, Decoder, Evidence
from ...core import (
    DEFAULT_FPR,
    Attribution,
    CannotCarryMark,
    Detector,
    Match,
    ProvenanceError,
    UnreadableFile,
    format_items,
)
from ...core.errors import ErrorHandler, raise_item_error
from ...core.statistics import Floats
from ...media.files import iter_media_files
from ...runtime import CPU, map_ordered, raise_mmap_threshold
from .batches import is_array

# A watermark with this p-value still passes at the default rate after the codebook has grown a millionfold.
EARLY_STOP_P_VALUE = 1e-12
_CPU_ALLOCATION_FAILURE = re.compile("DefaultCPUAllocator|std::bad_alloc|bad allocation")


class AlreadyMarked(CannotCarryMark):
    """The source carries the watermark of another concept, which a new watermark would mask."""


class FileJob(NamedTuple):
    """The arguments of `ModalityHandler.mark_file`."""

    source: Path
    target: Path
    concepts: Sequence[str]


type FileResult = list[str] | ProvenanceError | OSError  # the conversion warnings, or why nothing was written


class OutputAnalysis(NamedTuple):
    """What an audit pools of one output.

    Attributes:
        logits: Those of the untransformed output, as `(decoding methods, bits)`.
        aligned_logits: For an image, each decoder's concept bits at the alignments that the model's bits select.
        evidence: The codec's evidence, if it provides any.
        matches: The best-scoring concepts of the output alone.
    """

    logits: Floats
    aligned_logits: Floats | None = None
    evidence: Evidence | None = None
    matches: Sequence[Match] = ()


@dataclass(frozen=True)
class ModalityHandler(ABC):
    """Connects a codec and a detector to the sources of one modality. Call the methods that compute through `run`.

    Attributes:
        batch_ndim: The number of axes of an array or tensor that is always a batch.
        batch_description: The accepted forms of a batch, for error messages.
        has_gpu_batches: Whether `iter_batches` groups items so that a GPU needs one thread and many items.
        other_detectors: Those of the registry's other keys, with which a source is checked before it is marked.
        allows_other_concepts: Whether a source may carry another concept's watermark, as a generated output may.
    """

    batch_ndim: ClassVar[int]
    batch_description: ClassVar[str]
    has_gpu_batches: ClassVar[bool] = False

    detector: Detector
    codec: Codec
    latent_decoders: Sequence[Decoder]
    device: torch.device
    other_detectors: Sequence[Detector] = ()
    allows_other_concepts: bool = False

    def run[T](self, task: Callable[[Self], T]) -> T:
        """Call `task(self)` for one file, without the caller's autograd and autocast modes.

        After a GPU error, `task` is called again with a CPU handler. Running out of CPU memory raises `UnreadableFile`.
        """
        raise_mmap_threshold()
        try:
            with (
                torch.inference_mode(False),  # informed embedding needs gradients
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
                torch.autocast(self.device.type, enabled=False),
            ):
                return task(self)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or _CPU_ALLOCATION_FAILURE.search(str(error)):
                raise UnreadableFile("there is not enough memory to process it") from None
            if self.device.type == "cpu":
                raise
            cause = str(error).partition("\n")[0].partition(". ")[0]
            warnings.warn(f"the CPU took over a file from {self.device}: {cause}", RuntimeWarning, stacklevel=1)
        return replace(self, device=CPU).run(task)

    def is_batch(self, source: Any) -> bool:
        """Return whether the type and the shape of `source` can only be those of a batch."""
        return isinstance(source, list | tuple) or (is_array(source) and source.ndim == self.batch_ndim)

    def may_be_batch(self, source: Any) -> bool:
        """Return whether the first axis of `source` can be a batch axis."""
        return self.is_batch(source)

    def check_batch(self, sources: object) -> None:
        """Raise a `ProvenanceError` unless `may_be_batch(sources)`."""
        if not self.may_be_batch(sources):
            actual = tuple(getattr(sources, "shape", ())) or type(sources).__name__
            raise ProvenanceError(f"{self.batch_description}; got {actual}")

    def count_possible_items(self, source: object, sampling_rate: int | None) -> int:
        """Return the item count of a `source` whose shape is ambiguous and whose content is that of a batch, or 1."""
        return 1

    def iter_audit_sources(self, sources: Any, sampling_rate: int | None) -> Iterable[Any]:
        """Split a directory, a batch, an iterable or a single item into the items of an audit."""
        if isinstance(sources, str | os.PathLike):
            return iter_media_files([Path(sources)], [self.codec.modality])
        is_item = not isinstance(sources, Iterable) or (hasattr(sources, "ndim") and not self.is_batch(sources))
        return [sources] if is_item else sources

    def load_source(self, source: Any, sampling_rate: int | None) -> Any:
        """Return a form of one item that `attribute` and `analyze_output` accept without decoding it again."""
        return source

    def iter_batches(
        self, sources: Sequence[Any], sampling_rate: int | None, on_error: ErrorHandler
    ) -> Iterator[tuple[Sequence[int], Any]]:
        """Load `sources` for all keys, and yield inputs of `attribute_batch`, each with the indices of its items."""
        for index, source in enumerate(sources):
            try:
                yield [index], [self.load_source(source, sampling_rate)]
            except ProvenanceError as error:
                on_error(index, error)

    def attribute_batch(self, batch: Any, fpr: float, sampling_rate: int | None) -> list[Attribution]:
        """Attribute each item of a batch from `iter_batches`."""
        return [self.attribute(source, fpr, sampling_rate) for source in batch]

    def attribute_ambiguous(self, source: Any, fpr: float, sampling_rate: int | None) -> Attribution:
        """Attribute a `source` that the caller may have intended as a batch."""
        return self.attribute(source, fpr, sampling_rate)

    def mark_ambiguous(self, source: Any, concepts: Sequence[str], sampling_rate: int | None) -> Any:
        """Mark a `source` that the caller may have intended as a batch."""
        return self.mark(source, concepts, sampling_rate)

    @abstractmethod
    def attribute(self, source: Any, fpr: float, sampling_rate: int | None) -> Attribution:
        """Attribute one item, with the codec and every latent decoder."""

    @abstractmethod
    def analyze_output(self, source: Any, fpr: float, sampling_rate: int | None) -> OutputAnalysis:
        """Return what an audit pools of one item. A concept that passes `fpr` in it needs no search."""

    @abstractmethod
    def mark(self, source: Any, concepts: Sequence[str], sampling_rate: int | None) -> Any:
        """Return a verified, watermarked copy of one item, in the form that `Registry.mark` documents."""

    @abstractmethod
    def mark_file(self, source: Path, target: Path, concepts: Sequence[str]) -> list[str]:
        """Write a verified, watermarked copy of `source` to `target`, and return the conversion warnings."""

    def mark_batch(
        self,
        sources: Any,
        concepts: Sequence[Sequence[str]],
        sampling_rate: int | None,
        on_error: ErrorHandler = raise_item_error,
    ) -> list[Any]:
        """Return the result of `mark` for each item, or `None` for one that is passed to `on_error`. It calls `run`."""

        def mark_item(index: int) -> Any:
            try:
                return self.run(lambda active: active.mark(sources[index], concepts[index], sampling_rate))
            except ProvenanceError as error:
                on_error(index, error)
                return None

        return list(map_ordered(mark_item, range(len(sources))))

    def mark_files(self, jobs: Sequence[FileJob]) -> list[FileResult]:
        """Return the result or the error of `mark_file` for each job. It calls `run`."""
        return list(map_ordered(lambda job: capture_error(lambda: self.run(lambda x: x.mark_file(*job))), jobs))

    def list_source_checks(self) -> list[tuple[Self, float]]:
        """Return, for each key that a source must be free of, a handler and its false-positive rate."""
        if self.allows_other_concepts:
            return []
        fpr = DEFAULT_FPR / (1 + len(self.other_detectors))
        return [(self, DEFAULT_FPR), *((replace(self, detector=x), fpr) for x in self.other_detectors)]

    def _get_payload(self, concepts: Sequence[str]) -> Tensor:
        return torch.from_numpy(self.detector.get_payloads([concepts])).to(self.device)

    def _check_unmarked(self, source: Any, concepts: Sequence[str]) -> None:
        """Raise `AlreadyMarked` if a full attribution of `source` under any key finds a concept outside `concepts`."""
        source = self.load_source(source, None) if self.other_detectors else source
        for handler, fpr in self.list_source_checks():
            if error := find_other_concepts(handler.attribute(source, fpr, None), concepts):
                raise error


def capture_error[T](function: Callable[[], T]) -> T | ProvenanceError | OSError:
    """Return the result of `function`, or its error if an input or an output file caused it."""
    try:
        return function()
    except (ProvenanceError, OSError) as error:
        return error


def warn_caller(message: str) -> None:
    """Issue a warning at the line that called the registry."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]),))


def find_other_concepts(result: Attribution, concepts: Sequence[str]) -> AlreadyMarked | None:
    """Return the error for a `result` that has a concept outside `concepts`."""
    if others := sorted({match.name for match in result.concepts} - set(concepts)):
        return AlreadyMarked(f"it already carries the mark of {format_items(others)}; mark the original instead")
    return None


class EmbeddingSelector[T]:
    """Selects an output in which every concept passes. A stronger one must lower the p-value a hundredfold.

    Args:
        concepts: The embedded concepts.
        cause: The explanation in the `CannotCarryMark` for the case that no attempt passes.
        allows_other_concepts: Whether an output may also carry another concept's watermark.

    Attributes:
        selected: The best output so far, or the error to raise.
        is_done: Whether a stronger embedding is unnecessary.
    """

    def __init__(self, concepts: Sequence[str], cause: str, allows_other_concepts: bool) -> None:
        self._concepts, self._allows_other_concepts, self._max_p_value = concepts, allows_other_concepts, DEFAULT_FPR
        self.selected: T | CannotCarryMark = CannotCarryMark(f"the mark could not be read back: {cause}")
        self.is_done = False

    def add_attempt(self, output: T, result: Attribution) -> None:
        """Consider the next stronger `output`. `result` attributes the form in which the caller gets it."""
        if not self._allows_other_concepts and (error := find_other_concepts(result, self._concepts)):
            self.selected, self.is_done = error, True
            return
        p_values = {match.name: match.p_value for match in result.concepts}
        p_value = max(p_values.get(name, 1) for name in self._concepts)
        if p_value <= self._max_p_value:
            self.selected, self._max_p_value = output, p_value / 100
        self.is_done = p_value <= EARLY_STOP_P_VALUE


def select_verified_embedding[T](
    attempts: Iterable[tuple[T, Attribution]], concepts: Sequence[str], cause: str, allows_other_concepts: bool = False
) -> T:
    """Return the output that an `EmbeddingSelector` selects from increasingly strong `attempts`, or raise its error."""
    selector = EmbeddingSelector[T](concepts, cause, allows_other_concepts)
    for output, result in attempts:
        selector.add_attempt(output, result)
        if selector.is_done:
            break
    if isinstance(selector.selected, CannotCarryMark):
        raise selector.selected
    return selector.selected
