"""The decoder and codec interfaces, and the mapping from a stored name to a codec class."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import torch
from pydantic import JsonValue, computed_field
from torch import Tensor

from ..core import PathLike, ProvenanceError, Record, format_items, parse_record
from ..core.statistics import Alignments, Floats, Search
from .weight_files import WeightFile

# The payload layout of the built-in codecs. Other packages read the bit counts from a codec or a decoder.
MODEL_BIT_COUNT, CONCEPT_BIT_COUNT = 96, 288
BIT_COUNT = MODEL_BIT_COUNT + CONCEPT_BIT_COUNT

CODEC_CLASSES: dict[str, type[Codec]] = {}


def list_bit_indices(model_bit_count: int, concept_bit_count: int) -> Tensor:
    """Return the indices of the first bits of each part of the built-in layout, for a carrier of lower capacity."""
    return torch.cat([torch.arange(model_bit_count), MODEL_BIT_COUNT + torch.arange(concept_bit_count)])


def scatter_logits(logits: Tensor, bit_indices: Tensor) -> Tensor:
    """Expand the last axis of `logits` to the built-in layout, with zeros outside `bit_indices`."""
    return logits.new_zeros(*logits.shape[:-1], BIT_COUNT).index_copy(-1, bit_indices.to(logits.device), logits)


def select_items(batch: Tensor, indices: tuple[int, ...]) -> Tensor:
    """Return the items at `indices`, without a copy if they are consecutive."""
    is_range = len(indices) > 0 and tuple(indices) == tuple(range(indices[0], indices[0] + len(indices)))
    return batch[indices[0] : indices[0] + len(indices)] if is_range else batch[list(indices)]


class Evidence(ABC):
    """A decoder's analysis of one image, which uses no key. That of many images can be added, and searched once."""

    @abstractmethod
    def add(self, other: Any) -> Evidence:
        """Return the evidence of both images or pools, whatever their sizes. `other` has the same class."""

    @abstractmethod
    def flip(self) -> Evidence:
        """Return the evidence of the mirror images."""

    @abstractmethod
    def search(self, pilot: Floats) -> Alignments:
        """Return the alignments at which the model's signs `pilot` are most likely present."""


@dataclass(frozen=True)
class Scan:
    """A decoder's lazy analysis of a batch. Its functions reuse each other's intermediate results.

    Attributes:
        logits: The logits of the untransformed items, as `(batch, bits)`.
        search: Returns the alignments of the items at the given indices.
        get_evidence: For images. Takes an item's index, and returns what an audit or a video pools and searches.
    """

    logits: Floats
    search: Search
    get_evidence: Callable[[int], Evidence] | None = None

    @classmethod
    def from_tensors(cls, logits: Tensor, search: Callable[[tuple[int, ...]], Tensor]) -> Self:
        """Wrap `logits` and a function from item indices to logits of shape `(items, alignments, bits)`."""
        return cls(logits.cpu().numpy(), lambda items: list(map(Alignments.from_logits, search(items).cpu().numpy())))


class Decoder(ABC):
    """Decodes one logit for each payload bit.

    A decoder's logits never depend on the key or the payload, which the false-positive bound relies on. An item's
    logits must not depend on the other items of its batch. A blank item, and a bit that does not fit in an item, decode
    to zero.

    Attributes:
        model_bit_count: The length of the payload's first part, which identifies the model.
        concept_bit_count: The length of its second part, which identifies the concepts. The lowest possible p-value
            is about `2 ** -concept_bit_count` times the number of concepts.
        is_slow: Whether a decoding runs a large network. Such a decoder does not search an image's regions.
    """

    model_bit_count: ClassVar[int] = MODEL_BIT_COUNT
    concept_bit_count: ClassVar[int] = CONCEPT_BIT_COUNT
    is_slow: ClassVar[bool] = False

    @property
    def bit_count(self) -> int:
        """The length of a payload."""
        return self.model_bit_count + self.concept_bit_count

    @abstractmethod
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        """Decode the items without any transformation, differentiably.

        Args:
            batch: Images or log-mel spectrograms, with the batch axis first.
            reference: The watermarked targets of a training loss. The decoder computes its normalization from these,
                so that a model cannot lower the loss by changing the content.

        Returns:
            Logits of shape `(batch, bits)`. A positive logit is evidence for a positive payload value.
        """

    def search_alignments(self, batch: Tensor) -> Tensor:
        """Decode the items under each transformation that the decoder can invert, such as a flip or a time shift.

        The default tries only the identity. The detector corrects its p-values for the number of alignments.

        Args:
            batch: As for `decode_logits`.

        Returns:
            Logits of shape `(batch, alignments, bits)`.
        """
        return self.decode_logits(batch)[:, None]

    def scan(self, batch: Tensor) -> Scan:
        """Decode `batch`, and defer the alignment search. Override it to reuse intermediate results in the search.

        Args:
            batch: As for `decode_logits`.

        Returns:
            The input of `Detector.detect_batch`.
        """
        logits = self.decode_logits(batch)
        return Scan.from_tensors(logits, lambda indices: self.search_alignments(select_items(batch, indices)))


class LatentDecoder(Decoder):
    """Decodes the watermark that a latent model was trained on. A registry stores it as the file `weights`."""

    def __init__(self, weights: WeightFile) -> None:
        self.weights = weights


class TrainableCodec(Protocol):
    """The part of `Codec` that a training loss uses. `LatentTile` and `LatentEcho` implement it for latents."""

    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        """See `Codec.embed_payload`."""

    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        """See `Decoder.decode_logits`."""


class Codec(Record, Decoder):
    """Embeds and decodes payloads. To add a codec, subclass `ImageCodec` or `AudioCodec` and call `register_codec`.

    A codec is a frozen pydantic model, and its fields are stored in the registry's `secret.json`. Its bit counts and
    its decoder are a stored format too: after a change to either, existing watermarks are no longer detected.

    Attributes:
        modality: `"image"` or `"audio"`.
    """

    modality: ClassVar[str]

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def name(self) -> str:
        """The name under which exactly this class is registered. A subclass does not inherit it."""
        for name, cls in CODEC_CLASSES.items():
            if cls is type(self):
                return name
        raise ProvenanceError(f"cannot save the unregistered codec {type(self).__name__}: call register_codec first")

    @classmethod
    def create(cls) -> Self:
        """Return the codec of a new registry that selects this class by name. The default uses the field defaults."""
        return cls()

    @property
    def weight_files(self) -> list[WeightFile]:
        """The files that are saved together with the fields."""
        return []

    def load_weights(self, get_file: Callable[[str], WeightFile]) -> None:
        """Load `weight_files` after the fields have been parsed.

        Args:
            get_file: Returns the saved file that has the given digest.
        """

    @abstractmethod
    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        """Embed a payload in each item. The rule must be the same for every item, so that a model can learn it.

        Args:
            batch: Images or log-mel spectrograms, with the batch axis first.
            payloads: Values of shape `(batch, bits)`, the model's part first, with a mean square of about 1.
            strength: A factor on the change: 0 returns `batch`, and 1 gives the codec's nominal distortion.

        Returns:
            The watermarked items, with the shape of `batch`.
        """


class ImageCodec(Codec):
    """A codec for float tensors of shape `(batch, 1 or 3, height, width)` in [0, 1].

    Attributes:
        is_scale_invariant: Whether the watermark scales with the image. An image of more than 13 megapixels is then
            marked and verified through a reduced copy, which saves memory.
    """

    modality: ClassVar[str] = "image"
    is_scale_invariant: ClassVar[bool] = False

    def iter_embeddings(self, batch: Tensor, payloads: Tensor) -> Iterator[Tensor]:
        """Yield increasingly strong embeddings, which may be optimized for each item.

        `Registry.mark` stops at the first one that it can verify. The default yields only that of `embed_payload`.

        Args:
            batch: The images.
            payloads: Values of shape `(batch, bits)`.

        Yields:
            Watermarked images with the shape of `batch`.
        """
        yield self.embed_payload(batch, payloads)


def register_codec(name: str, cls: type[Codec]) -> None:
    """Make a codec class available to `Registry.create`, `save_pretrained` and `from_pretrained`.

    A registry stores only the name and the fields. Every process that loads it must register the class first.

    Args:
        name: The name that `secret.json` stores, and that `Registry.create(codec=name)` accepts.
        cls: A subclass of `ImageCodec` or `AudioCodec`. A subclass of a registered codec needs a name of its own.

    Raises:
        ProvenanceError: If `cls` is not such a subclass, or if `name` or `cls` is already registered differently.

    Example:
        ```python
        from diffusers_provenance import Registry
        from diffusers_provenance.codecs import EchoCodec, register_codec


        class StrongEchoCodec(EchoCodec):
            psnr: float = 38.0


        register_codec("strong-echo", StrongEchoCodec)
        registry = Registry.create(model_id="acme/studio-v1", concepts=["ana"], codec="strong-echo")
        ```
    """
    if not (isinstance(cls, type) and issubclass(cls, Codec) and hasattr(cls, "modality")):
        raise ProvenanceError(f"cls must be a subclass of ImageCodec or AudioCodec, got {cls!r}")
    for known_name, known_class in CODEC_CLASSES.items():
        if (known_name == name) != (known_class is cls):
            raise ProvenanceError(f"{known_class.__name__} is already registered as the codec {known_name!r}")
    CODEC_CLASSES[name] = cls


def parse_codec(document: Mapping[str, JsonValue], source: PathLike) -> Codec:
    """Validate a stored codec against the class that its `name` selects. Errors name the file `source`."""
    fields = dict(document)
    if not isinstance(name := fields.pop("name", None), str):
        raise ProvenanceError(f"{source} is corrupt: the codec has no name")
    if name not in CODEC_CLASSES:
        raise ProvenanceError(
            f"{source} uses the unknown codec {name!r}; the registered codecs are {format_items(list(CODEC_CLASSES))}. "
            f"Call register_codec({name!r}, cls) before loading it, or upgrade diffusers-provenance"
        )
    return parse_record(CODEC_CLASSES[name], json.dumps(fields).encode(), source)
