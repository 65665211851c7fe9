"""Attributes a file with several registries under one false-positive rate."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from ..core import (
    DEFAULT_FPR,
    Attribution,
    PathLike,
    ProvenanceError,
    UnreadableFile,
    check_fpr,
    sort_by_p_value,
    track_progress,
)
from ..credentials import Credentials, read_credentials
from ..media.audio.reading import AudioStream
from ..media.files import iter_media_files
from ..media.inputs import describe_error, open_input
from ..media.media_types import detect_modality
from ..media.video.reading import Video, load_soundtrack
from ..runtime import map_ordered
from .audit import Audit, combine_audits, run_audit
from .chunks import call_or_return_error, map_chunks, map_partitions
from .handlers import AudioStreams
from .registry import Array, FileSource, Registry
from .sources import read_file_object

if TYPE_CHECKING:
    from ..outputs import OutputLog

logger = logging.getLogger(__name__)

type Source = FileSource | Image | Array | Video


class Registries:
    """The registries of several models, of either modality, queried together.

    Args:
        registries: The registries. Those with the same key and model id count once.

    Attributes:
        members: The distinct registries.
        modalities: Their modalities, sorted.
        input_modalities: `modalities`, and `"video"` if there is an image registry.

    Raises:
        ProvenanceError: If `registries` is empty.

    Example:
        ```python
        from diffusers_provenance import Registries, Registry

        registries = Registries(Registry.from_pretrained(name) for name in ("images-registry", "music-registry"))
        result = registries.attribute("song.mp3")
        print(result.model, [other.model for other in result.others])
        ```
    """

    def __init__(self, registries: Iterable[Registry]) -> None:
        self.members = list({(r.codebook.key_fingerprints[0], r.codebook.model_id): r for r in registries}.values())
        self.modalities = sorted({registry.codebook.modality for registry in self.members})
        self.input_modalities = [*self.modalities, "video"] if "image" in self.modalities else self.modalities
        if not self.members:
            raise ProvenanceError("registries must contain at least one registry")

    def attribute(
        self,
        source: Source,
        fpr: float = DEFAULT_FPR,
        *,
        sampling_rate: int | None = None,
        output_log: OutputLog | None = None,
    ) -> Attribution:
        """Test one file against every registry of its modality, with a Bonferroni correction.

        The image registries test a video's frames, and the audio registries its soundtrack. If only one of the two is
        readable, a watermark in it is still reported.

        Args:
            source: One image, audio or video input, in any form that `Registry.attribute` accepts.
            fpr: The false-positive rate of all the registries together.
            sampling_rate: The sampling rate of an audio array or tensor, in Hz.
            output_log: If set, each match is looked up in it, to fill `Match.outputs`.

        Returns:
            The strongest result. Its `others` lists any further models that were detected.

        Raises:
            ProvenanceError: If `source` cannot be read or is a batch, or `fpr` is out of range.
        """
        check_fpr(fpr)
        source = read_file_object(source)
        inputs, errors = self._load_inputs(source, sampling_rate)
        selected = [registry for registry in self.members if registry.codebook.modality in inputs]
        results = []
        for registry in selected:
            item, rate = inputs[registry.codebook.modality], fpr / len(selected)
            try:
                result = registry.attribute(item, rate, sampling_rate=sampling_rate, output_log=output_log)
            except UnreadableFile as error:
                errors.append(error)
                continue
            if isinstance(result, list):
                raise ProvenanceError(f"source must be a single image or audio input, got a batch of {len(result)}")
            results.append(result)
        return _combine_results(results, errors, len(selected))

    def iter_attributions(
        self,
        sources: Iterable[Source],
        fpr: float = DEFAULT_FPR,
        *,
        sampling_rate: int | None = None,
        output_log: OutputLog | None = None,
    ) -> Iterator[Attribution | ProvenanceError]:
        """Attribute any number of inputs in batches, with bounded memory.

        Args:
            sources: The inputs of `attribute`.
            fpr: The false-positive rate for each input, of all the registries together.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.
            output_log: If set, each match is looked up in it, to fill `Match.outputs`.

        Returns:
            Each input's result in order, or the error that `attribute` would raise for it.

        Raises:
            ProvenanceError: If `fpr` is out of range.
        """
        check_fpr(fpr)
        options: dict[str, Any] = {"sampling_rate": sampling_rate, "output_log": output_log}

        def attribute_separately(items: list[Any]) -> Iterator[Attribution | ProvenanceError]:
            return map_ordered(partial(call_or_return_error, partial(self.attribute, fpr=fpr, **options)), items)

        def attribute_together(modality: str, items: list[Any]) -> Iterator[Attribution | ProvenanceError]:
            selected = [registry for registry in self.members if registry.codebook.modality == modality]
            columns = [list(x.iter_attributions(items, fpr / len(selected), **options)) for x in selected]
            for row in zip(*columns, strict=True):
                results = [x for x in row if isinstance(x, Attribution)]
                errors = [x for x in row if isinstance(x, ProvenanceError)]
                yield call_or_return_error(_combine_results, results, errors, len(selected))

        functions: dict[object, Any] = {name: partial(attribute_together, name) for name in self.modalities}

        def get_function(source: Any) -> Any:
            if isinstance(source, Video):
                return attribute_separately
            return functions.get(call_or_return_error(self.get_modality, source, sampling_rate), attribute_separately)

        return map_chunks(lambda chunk: map_partitions(chunk, get_function), sources, is_threaded=False)

    def audit(
        self, sources: PathLike | Iterable[Any], fpr: float = DEFAULT_FPR, *, sampling_rate: int | None = None
    ) -> Audit:
        """Audit a model's outputs with every registry of their modality, with a Bonferroni correction.

        Args:
            sources: A directory, or an iterable of items, as for `Registry.audit`.
            fpr: The false-positive rate of all the registries together.
            sampling_rate: The sampling rate of audio arrays and tensors, in Hz.

        Returns:
            The strongest audit. Its `others` lists those of any further models that were detected.

        Raises:
            ProvenanceError: If there is no readable item, or `fpr` is out of range.
        """
        if isinstance(sources, str | os.PathLike):
            sources = iter_media_files([Path(sources)], self.modalities)
        elif len(self.modalities) == 1:
            sources = self.members[0].handler.iter_audit_sources(sources, sampling_rate)
        groups: dict[str, list[Any]] = {}
        for source in map(read_file_object, sources):
            modality = self.get_modality(source, sampling_rate)
            groups.setdefault(self.modalities[0] if modality == "video" else modality, []).append(source)
        selected = [registry for registry in self.members if registry.codebook.modality in groups]
        audits = []
        for registry in selected:
            items = track_progress(groups[registry.codebook.modality], "Pooling")
            audits.append(run_audit(registry.key_handlers, items, fpr, sampling_rate, len(selected)))
        return combine_audits(audits)

    def get_modality(self, source: Source, sampling_rate: int | None = None) -> str:
        """Select how `attribute` reads an input.

        Args:
            source: An input. A file is classified by its extension, or else by its content.
            sampling_rate: If set, an array or a tensor is audio.

        Returns:
            One of `input_modalities`. Without an image registry, a video is `"audio"`.

        Raises:
            ProvenanceError: If the members differ in modality, and a path is not that of a media file.
        """
        if self.modalities == ["audio"]:
            return "audio"
        if (modality := detect_modality(source)) in self.input_modalities:
            return str(modality)
        if self.modalities == ["image"]:
            return "image"
        if isinstance(source, str | os.PathLike):
            raise UnreadableFile(f"cannot read {source}: {_describe_unknown_file(Path(source))}")
        return "audio" if sampling_rate or isinstance(source, AudioStream | AudioStreams) else "image"

    def _load_inputs(self, source: Any, sampling_rate: int | None) -> tuple[dict[str, Any], list[UnreadableFile]]:
        """Return the input for the registries of each modality, and the error of each unreadable part of a video."""
        if (modality := self.get_modality(source, sampling_rate)) != "video" and not isinstance(source, Video):
            return {modality: source}, []
        inputs: dict[str, Any] = {"image": source} if "image" in self.modalities else {}
        try:
            if "audio" in self.modalities and (streams := load_soundtrack(source)):
                inputs["audio"] = AudioStreams(tuple(streams))
        except UnreadableFile as error:
            return inputs, [error]
        return inputs, [] if inputs else [UnreadableFile("the video has no audio stream")]

    def read_credentials(self, file: PathLike, result: Attribution, anchors: str | None = None) -> Credentials | None:
        """Read a file's C2PA manifest, and compare its claims with the watermark.

        Args:
            file: The file that was attributed.
            result: Its attribution.
            anchors: Trusted root certificates, as PEM text.

        Returns:
            The claims, or `None` if the file has no manifest or the `c2pa` extra is not installed.
        """
        credentials = read_credentials(file, anchors)
        return credentials and credentials.compare_with(result, [r.codebook.model_id for r in self.members])


def _combine_results(results: Sequence[Attribution], errors: Sequence[ProvenanceError], count: int) -> Attribution:
    """Return the strongest result of `count` registries. Without any watermark, the first of `errors` is raised."""
    if errors:
        if all(result.verdict == "not-found" for result in results):
            raise errors[0]
        logger.warning(f"Only partly checked: {errors[0]}")
    best, *others = sort_by_p_value(result.apply_bonferroni(count) for result in results)
    return replace(best, others=tuple(result for result in others if result.verdict != "not-found"))


def _describe_unknown_file(path: Path) -> str:
    try:
        open_input(path).close()
    except OSError as error:
        return describe_error(error)
    return "neither its extension nor its content is that of an image, audio or video file"
