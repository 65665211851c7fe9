"""Attributes an upload within the app's limits."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..core import DEFAULT_FPR, Attribution, UnreadableFile
from ..credentials import Signer
from ..media.audio.reading import AudioStream, Samples, load_streams
from ..media.image.reading import DecodedImage, load_image
from ..media.video.reading import limit_duration, load_video
from ..outputs.log import OutputLog
from ..registry.handlers import AudioStreams
from ..signed_results import sign_result
from .catalog import Catalog
from .previews import Preview, create_preview
from .public_results import PublicResult, remove_candidates, serialize_attribution

logger = logging.getLogger(__name__)

MAX_SECONDS, MAX_MEGABYTES = 600, 50
MAX_FILE_BYTES = MAX_MEGABYTES << 20

type _AttributeFunction = Callable[..., Attribution]


@dataclass(frozen=True)
class CheckOptions:
    """The optional parts of a check. See `serve`."""

    anchors: str | None = None
    output_log: OutputLog | None = None
    signer: Signer | None = None


DEFAULT_OPTIONS = CheckOptions()


class CheckedFile(NamedTuple):
    """A file's object in the response of `/check`, and its preview if it is an image or a video."""

    result: PublicResult
    preview: Preview | None = None


class _Inspection(NamedTuple):
    attribution: Attribution
    seconds: float | None = None
    image: DecodedImage | None = None


def _inspect_image(attribute: _AttributeFunction, file: Path) -> _Inspection:
    return _Inspection(attribute(image := load_image(file)), image=image)


def _inspect_video(attribute: _AttributeFunction, file: Path) -> _Inspection:
    video = load_video(file, max_seconds=MAX_SECONDS)
    return _Inspection(attribute(video), video.seconds, video.load_preview())


def _inspect_audio(attribute: _AttributeFunction, file: Path) -> _Inspection:
    durations = [0.0]

    def iter_measured_chunks(stream: AudioStream) -> Iterator[Samples]:
        """Count decoded samples, since a header's duration cannot be trusted."""
        sample_count = 0
        for chunk in limit_duration(stream, MAX_SECONDS).iter_chunks():
            sample_count += chunk.shape[1]
            yield chunk
        durations.append(sample_count / stream.rate)

    sources = load_streams(file, allow_truncated=True)
    streams = tuple(replace(stream, iter_chunks=partial(iter_measured_chunks, stream)) for stream in sources)
    attribution = attribute(AudioStreams(streams), sampling_rate=streams[0].rate)
    return _Inspection(attribution, max(durations))


_INSPECTORS = {"image": _inspect_image, "audio": _inspect_audio, "video": _inspect_video}


def _build_result(catalog: Catalog, file: Path, attribution: Attribution, seconds: float | None = None) -> PublicResult:
    return {
        "file": file.name,
        **serialize_attribution(attribution, catalog.confidential_models),
        "seconds": seconds and round(seconds, 1),
        "credentials": None,
        "error": None,
        "unchecked_models": list(catalog.unchecked_models),
    }


def _attribute_file(catalog: Catalog, file: Path, options: CheckOptions) -> CheckedFile:
    if not file.exists():
        raise UnreadableFile("the upload has expired; upload it again")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UnreadableFile(f"it is larger than the limit of {MAX_MEGABYTES} MB")
    registries = catalog.registries
    attribute = partial(registries.attribute, output_log=options.output_log)
    attribution, seconds, image = _INSPECTORS[registries.get_modality(file)](attribute, file)
    result = _build_result(catalog, file, attribution, seconds)
    if credentials := registries.read_credentials(file, attribution, options.anchors):
        result["credentials"] = credentials.to_dict() | {"summary": str(credentials)}
    token = options.signer and sign_result(file, remove_candidates(result), registries, options.signer, fpr=DEFAULT_FPR)
    return CheckedFile(result | {"signed_result": token}, create_preview(image, result) if image else None)


def check_file(catalog: Catalog, file: Path, options: CheckOptions = DEFAULT_OPTIONS) -> CheckedFile:
    """Attribute one file. A failure becomes its `error`, so that the rest of its batch is still checked."""
    try:
        return _attribute_file(catalog, file, options)
    except UnreadableFile as error:
        reason = str(error).replace(str(file), file.name)
    except Exception:  # its message may name a registry, the output log or the signing key
        logger.exception("checking an upload failed")
        reason = "the server failed while checking it; upload it again"
    result = _build_result(catalog, file, Attribution("not-found", None, 1, []))
    return CheckedFile(result | {"verdict": "error", "error": reason, "signed_result": None})
