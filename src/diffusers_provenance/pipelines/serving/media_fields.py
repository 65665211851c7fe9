"""Finds the images, videos and audio in a pipeline's output, and converts them to and from a list of items."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, Literal

import numpy as np
from diffusers.utils import BaseOutput
from PIL import Image
from torch import Tensor

from ...core import ProvenanceError, format_items
from ...registry.handlers.batches import is_array, stack_like

type MediaKind = Literal["image", "video", "audio"]

# The names under which Diffusers' output classes and modular pipelines return media, with pictures first.
MEDIA_FIELDS: dict[str, MediaKind] = {
    **dict.fromkeys(("images", "image", "rgb"), "image"),
    **dict.fromkeys(("frames", "videos", "video"), "video"),
    **dict.fromkeys(("audios", "audio", "sound"), "audio"),
}
# Decoded media beside the outputs: a safety checker's rejects, and the chunks of a long video.
UNMARKED_COPY_FIELDS = ("unsafe_images", "output_chunks", "previous_output")
# With `output_type="pt"`, these return the decoder's range of [-1, 1].
_SIGNED_PACKAGES = {"deepfloyd_if", "kandinsky", "kandinsky2_2", "kandinsky3"}
# By precedence. A vocoder may output a higher rate than that of its spectrograms.
_SAMPLING_RATE_ATTRIBUTES = (
    "vocoder.config.output_sampling_rate",
    "sampling_rate",
    "sample_rate",
    "audio_sample_rate",
    "vocoder.config.sampling_rate",
    "sound_tokenizer.config.sampling_rate",
    "vae.config.sampling_rate",
    "unet.config.sample_rate",
    "mel.config.sample_rate",
)


@dataclasses.dataclass(frozen=True)
class MediaField:
    """One field of a pipeline's output.

    Attributes:
        name: The field's name.
        kind: The kind of each item. An output that consists of several images, such as layers, counts as a video.
        batch: The field's value, with a batch axis, and with pixels in [0, 1].
        is_batched: Whether the original value has a batch axis.
        is_signed: Whether the original pixels are in [-1, 1].
    """

    name: str
    kind: MediaKind
    batch: Any
    is_batched: bool
    is_signed: bool = False

    @classmethod
    def from_value(cls, name: str, value: Any, pipeline: object) -> MediaField:
        """Interpret the value of a field in `MEDIA_FIELDS`.

        Raises:
            ProvenanceError: If its type or shape is not that of decoded media.
        """
        kind, axis_count = MEDIA_FIELDS[name], _count_axes(value)
        if kind == "audio" and axis_count in (1, 2, 3):
            is_batched = axis_count > (2 if name == "sound" else 1)  # Cosmos returns one `(channels, samples)` clip
            return cls(name, kind, value if is_batched else [value], is_batched)
        if kind != "audio" and isinstance(value, Image.Image):
            return cls(name, "image", [value], False)
        if kind != "audio" and axis_count in (4, 5):
            is_signed = isinstance(value, Tensor) and value.is_floating_point() and _is_signed(value, pipeline)
            pixels = (value / 2 + 0.5).clamp(0, 1) if is_signed else value
            is_batched = axis_count == 5 or kind == "image"
            kind = "video" if axis_count == 5 else kind
            return cls(name, kind, pixels if is_batched else [pixels], is_batched, is_signed)
        actual = tuple(value.shape) if is_array(value) else type(value).__name__
        raise ProvenanceError(f"cannot watermark {name!r} of {type(pipeline).__name__}: {actual} is not decoded {kind}")

    def build_value(self, items: Sequence[Any]) -> Any:
        """Convert one item for each of `batch` to the type and range of the original. A video is a list of frames."""
        if self.kind == "video":
            items = [stack_like(frames, original) for frames, original in zip(items, self.batch, strict=True)]
        value = stack_like(items, self.batch) if self.is_batched else items[0]
        return 2 * value - 1 if self.is_signed else value


def _count_axes(value: Any) -> int:
    """Return the number of axes of nested lists of arrays or PIL images, or 0 for anything else."""
    if isinstance(value, list):
        return (axis_count := _count_axes(value[0]) if value else 0) and axis_count + 1
    return 3 if isinstance(value, Image.Image) else value.ndim if is_array(value) else 0


def check_field_names(pipeline: object, fields: Mapping[str, Any]) -> None:
    """Raise `ProvenanceError` if a field outside `MEDIA_FIELDS` contains PIL images, other than depth maps."""
    for name in fields.keys() - {*MEDIA_FIELDS, *UNMARKED_COPY_FIELDS, "depth"}:
        if _contains_instance(fields[name], Image.Image):
            rule = f"only {format_items(list(MEDIA_FIELDS))} are watermarked"
            raise ProvenanceError(f"{type(pipeline).__name__} would return unmarked images in {name!r}: {rule}")


def list_tuple_names(pipeline_class: type, values: Sequence[Any]) -> list[str]:
    """Name the `values` that a call returned in place of an output object, as with `return_dict=False`.

    The names are those of the output class in the pipeline's module. Without one, the first value's shape decides.

    Raises:
        ProvenanceError: If there is an array that has no name, and so may be unmarked media.
    """
    namespace = getattr(inspect.unwrap(pipeline_class.__call__), "__globals__", {})
    classes = [x for x in namespace.values() if isinstance(x, type) and issubclass(x, BaseOutput)]
    layouts = {tuple(field.name for field in dataclasses.fields(x)) for x in classes if dataclasses.is_dataclass(x)}
    layouts = {names for names in layouts if names[0] in MEDIA_FIELDS}
    is_audio = _count_axes(values[0]) < 4 and not _contains_instance(values[0], Image.Image)
    names = list(layouts.pop()) if len(layouts) == 1 else ["audios" if is_audio else "images"]
    if _contains_instance(values[len(names) :], (np.ndarray, Tensor)):
        raise ProvenanceError(f"cannot identify the media in {pipeline_class.__name__}'s tuple: use return_dict=True")
    return [*names, *map(str, range(len(names), len(values)))][: len(values)]


def find_sampling_rate(pipeline: object, fields: Mapping[str, Any]) -> int:
    """Return the sampling rate of the audio in `fields`, in Hz.

    Raises:
        ProvenanceError: If neither the output nor the pipeline states it.
    """
    if rate := fields.get("sampling_rate"):
        return int(rate)
    for attribute in _SAMPLING_RATE_ATTRIBUTES:
        with suppress(AttributeError):
            if rate := attrgetter(attribute)(pipeline):
                return int(rate)
    name = type(pipeline).__name__
    raise ProvenanceError(f"{name} does not state its sampling rate: pass sampling_rate= to watermark_pipeline")


def _contains_instance(value: object, classes: type | tuple[type, ...]) -> bool:
    if isinstance(value, list | tuple):
        return any(_contains_instance(item, classes) for item in value)
    return isinstance(value, classes)


def _is_signed(pixels: Tensor, pipeline: object) -> bool:
    packages = {part for cls in type(pipeline).__mro__ for part in cls.__module__.split(".")}
    return bool(packages & _SIGNED_PACKAGES or pixels.min() < -0.01)
