"""Watermarks, verifies and logs the media of one pipeline call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self, SupportsIndex

import numpy as np
from PIL import Image
from torch import Tensor

from ...core import ProvenanceError
from ...media.image.generated import declare_generated
from ...outputs import OutputLog
from ...registry import Registry
from ...registry.handlers.batches import check_concept_count, list_names
from ...registry.handlers.generated import mark_generated_images, mark_generated_videos
from ..safety import get_flagged_indices
from .media_fields import MEDIA_FIELDS, UNMARKED_COPY_FIELDS, MediaField, find_sampling_rate

type Names = str | Sequence[str]


@dataclass(frozen=True)
class CallConcepts:
    """The names of one call: `entries` has a list for each output, or one list for all of them if `is_shared`."""

    entries: list[list[str]]
    is_shared: bool

    def expand(self, output_count: int) -> list[list[str]]:
        """Return one entry for each output, or raise `ProvenanceError`."""
        if not self.is_shared and len(self.entries) != output_count:
            rule = f"concepts must have one entry for each of the {output_count} outputs"
            raise ProvenanceError(f"{rule}, got {len(self.entries)}")
        return self.entries * output_count if self.is_shared else self.entries


@dataclass(frozen=True)
class OutputWatermarker:
    """The settings of `watermark_pipeline`. Copies of a pipeline share them, and so see a later revocation.

    Attributes:
        registries: The registry of each modality.
        default_concept: The concept or concepts of a call without `concepts`.
        output_log: Records each output, if set.
        sampling_rate: Overrides the sampling rate that the pipeline states.
        allows_pickling: Whether `pickle` may serialize the secret registries.
    """

    registries: Mapping[str, Registry]
    default_concept: Names | None = None
    output_log: OutputLog | None = None
    sampling_rate: int | None = None
    allows_pickling: bool = False

    def __post_init__(self) -> None:
        if self.default_concept is not None:
            self.resolve_concepts(None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if not self.allows_pickling:
            raise ProvenanceError(
                "a pickle of a watermarked pipeline would contain the secret key: "
                "pickle the original pipeline, and call watermark_pipeline in each process"
            )
        return object.__reduce_ex__(self, protocol)

    def resolve_concepts(self, concepts: str | Sequence[Names] | None) -> CallConcepts:
        """Validate the `concepts` argument of a call, before any sampling.

        Raises:
            ProvenanceError: If it is missing or malformed, or if a name is unknown or revoked.
        """
        entries: Any = concepts
        if is_shared := concepts is None or isinstance(concepts, str):
            entries = [self.default_concept if concepts is None else concepts]
            if entries[0] is None:
                raise ProvenanceError("pass concepts=, with one entry (a name or a list of names) for each output")
        check_concept_count(entries)
        entries = [list_names(entry) for entry in entries]
        if not entries:
            raise ProvenanceError("concepts must have one entry for each output, got an empty list")
        for registry in self.registries.values():
            for entry in entries:
                registry.resolve_names(entry)
        return CallConcepts(entries, is_shared)

    def mark_fields(self, pipeline: object, fields: Mapping[str, Any], concepts: CallConcepts) -> dict[str, Any]:
        """Watermark all media in the `fields` of an output, and log them once all are verified.

        Returns:
            The fields to replace. With a log, also `output_ids`, and `soundtrack_ids` for the audio of videos.

        Raises:
            CannotCarryMark: If the watermark cannot be decoded from an output.
            ProvenanceError: If there are no media, they have no registry, or `concepts` has the wrong length.
        """
        media = [MediaField.from_value(x, fields[x], pipeline) for x in MEDIA_FIELDS if fields.get(x) is not None]
        if not media:
            raise ProvenanceError(f"{type(pipeline).__name__} returned no images, video frames or audio to watermark")
        rate, flagged_indices = None, get_flagged_indices(tuple(fields.values()))
        if any(field.kind == "audio" for field in media):
            rate = self.sampling_rate or find_sampling_rate(pipeline, fields)
        batches = []
        for field in media:
            registry = self._get_registry(field)
            batches.append((field, registry, list(map(registry.resolve_names, concepts.expand(len(field.batch))))))
        marked = [_mark_items(*batch, rate, flagged_indices) for batch in batches]

        updates: dict[str, Any] = dict.fromkeys(fields.keys() & UNMARKED_COPY_FIELDS)
        for (field, registry, entries), items in zip(batches, marked, strict=True):
            ids = self._record_items(items, registry, entries, rate if field.kind == "audio" else None)
            outputs = [_declare_item(items[i], ids.get(i)) if i in items else x for i, x in enumerate(field.batch)]
            updates[field.name] = field.build_value(outputs)
            if self.output_log is not None:
                name = "output_ids" if field is media[0] else "soundtrack_ids"
                updates[name] = [ids.get(index) for index in range(len(entries))]
        return updates

    def _get_registry(self, field: MediaField) -> Registry:
        if (modality := "audio" if field.kind == "audio" else "image") not in self.registries:
            raise ProvenanceError(
                f"the pipeline's {field.name!r} would be unmarked, because there is no {modality} registry: pass one "
                "to watermark_pipeline, or [image_registry, audio_registry] for video with sound"
            )
        return self.registries[modality]

    def _record_items(
        self, items: Mapping[int, Any], registry: Registry, entries: list[list[str]], sampling_rate: int | None
    ) -> dict[int, str]:
        if self.output_log is None or not items:
            return {}
        outputs, concepts = list(items.values()), [entries[index] for index in items]
        records = self.output_log.record_outputs(outputs, registry.codebook, concepts, sampling_rate=sampling_rate)
        return {index: record.id for index, record in zip(items, records, strict=True)}


def _mark_items(
    field: MediaField, registry: Registry, entries: list[list[str]], rate: int | None, flagged_indices: set[int]
) -> dict[int, Any]:
    """Return the marked items by index, without the black images that a safety checker has substituted."""
    # An image-to-image input or the model's weights may have contributed another watermark, which is no error.
    handler: Any = replace(registry.handler, allows_other_concepts=True)
    indices = [i for i, item in enumerate(field.batch) if not (i in flagged_indices and _is_black(item))]
    items = field.batch if len(indices) == len(field.batch) else [field.batch[index] for index in indices]
    concepts = [entries[index] for index in indices]

    def raise_output_error(position: int, error: ProvenanceError) -> NoReturn:
        raise type(error)(f"output {indices[position]} of {field.name!r}: {error}") from None

    if field.kind == "audio":
        outputs = handler.mark_batch(items, concepts, rate, raise_output_error)
    else:
        mark = mark_generated_videos if field.kind == "video" else mark_generated_images
        outputs = mark(handler, items, concepts, raise_output_error)
    return dict(zip(indices, outputs, strict=True))


def _is_black(item: Any) -> bool:
    return not (item if isinstance(item, Tensor) else np.asarray(item)).any()


def _declare_item(item: Any, output_id: str | None) -> Any:
    """Make `save` write IPTC's DigitalSourceType for a PIL image, or for each PIL frame."""
    if isinstance(item, list):
        return [_declare_item(frame, output_id) for frame in item]
    return declare_generated(item, output_id) if isinstance(item, Image.Image) else item
