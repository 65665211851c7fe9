"""Writes watermarked copies of image files and animations, and verifies them as they will be decoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, override

from torch import Tensor

from ...core import Attribution, CannotCarryMark, ProvenanceError, write_file
from ...media.image.batches import ImageBatch, iter_image_batches
from ...media.image.reading import DecodedImage, load_frames, load_image
from ...media.image.writing import (
    MULTI_FRAME_FORMATS,
    encode_image,
    get_image_conversion_warnings,
    get_image_format,
    preview_frame,
)
from ...runtime import map_ordered
from .base import AlreadyMarked, FileJob, FileResult, capture_error, select_verified_embedding
from .embedding import BatchEmbedder, Concepts, verify_channels
from .image_marking import ImageMarkingHandler, create_frames_error


def _split_images(channels: Tensor, batch: ImageBatch, positions: list[int]) -> list[DecodedImage]:
    """Return the marked `channels` of the items at `positions`, on the CPU and with their sources' metadata."""
    items = zip(positions, channels.cpu().split(1), strict=True)
    return [replace(batch.images[position], channels=item) for position, item in items]


def _write_output(target: Path, data: bytes, messages: list[str]) -> FileResult:
    return capture_error(lambda: write_file(target, data)) or messages


@dataclass(frozen=True)
class ImageFileHandler(ImageMarkingHandler):
    """Adds files to `ImageMarkingHandler`. Files of one shape, or the frames of one file, are a batch."""

    @override
    def mark_file(self, source: Path, target: Path, concepts: Sequence[str]) -> list[str]:
        (result,) = self.mark_files([FileJob(source, target, concepts)])
        if isinstance(result, Exception):
            raise result
        return result

    @override
    def mark_files(self, jobs: Sequence[FileJob]) -> list[FileResult]:
        results, formats = dict[int, FileResult](), list[str]()
        for index, job in enumerate(jobs):
            try:
                formats.append(get_image_format(job.target.suffix))
            except ProvenanceError as error:
                results[index] = error
                formats.append("")

        def write_items(handler: Self, batch: ImageBatch) -> Sequence[FileResult]:
            return handler._write_files(batch, [jobs[x] for x in batch.indices], [formats[x] for x in batch.indices])

        def iter_batches() -> Iterator[ImageBatch]:
            """Yield each animation as a batch of its own."""
            for batch in iter_image_batches([job.source for job in jobs], self.device, results.setdefault):
                valid = [position for position, index in enumerate(batch.indices) if index not in results]
                yield from (batch.select_items([x]) for x in valid if batch.images[x].frames > 1)
                if positions := [x for x in valid if batch.images[x].frames == 1]:
                    yield batch.select_items(positions)

        for batch, batch_results in self._map_batches(write_items, iter_batches()):
            results.update(zip(batch.indices, batch_results, strict=True))
        return [results[index] for index in range(len(jobs))]

    def _verify_images(self, images: Sequence[DecodedImage], concepts: Concepts) -> list[Attribution]:
        """Attribute decoded outputs, whose channel counts may differ."""
        results = dict[int, Attribution]()
        for batch in iter_image_batches(images, self.device):
            attributions = verify_channels(self, batch.channels, [concepts[index] for index in batch.indices])
            results.update(zip(batch.indices, attributions, strict=True))
        return [results[index] for index in range(len(results))]

    def _write_files(self, batch: ImageBatch, jobs: list[FileJob], formats: list[str]) -> list[FileResult]:
        def encode_items(channels: Tensor, positions: list[int]) -> dict[int, bytes]:
            images = _split_images(channels, batch, positions)
            files = map_ordered(lambda x: encode_image(x[1], formats[x[0]]), list(zip(positions, images, strict=True)))
            return dict(zip(positions, files, strict=True))

        def verify_files(
            files: dict[int, bytes], concepts: Concepts
        ) -> tuple[list[tuple[bytes, list[str]]], list[Attribution]]:
            reloaded = list(map_ordered(load_image, list(files.values())))
            outputs = [
                (data, get_image_conversion_warnings(batch.images[position], formats[position], saved))
                for (position, data), saved in zip(files.items(), reloaded, strict=True)
            ]
            return outputs, self._verify_images(reloaded, concepts)

        outputs: Sequence[tuple[bytes, list[str]] | CannotCarryMark]
        if batch.images[0].frames == 1:
            embedder = BatchEmbedder(self, batch.channels, [job.concepts for job in jobs])
            outputs = embedder.mark_outputs(encode_items, verify_files)
        elif formats[0] in MULTI_FRAME_FORMATS:
            outputs = [self._mark_animation(load_frames(jobs[0].source), jobs[0].concepts, formats[0])]
        else:
            outputs = [create_frames_error(batch.images[0])]
        return [
            output if isinstance(output, CannotCarryMark) else _write_output(job.target, *output)
            for job, output in zip(jobs, outputs, strict=True)
        ]

    def _mark_animation(
        self, frames: list[DecodedImage], concepts: Sequence[str], format: str
    ) -> tuple[bytes, list[str]]:
        """Mark every frame that can carry the watermark. The first, which attribution decodes, must carry it."""

        def mark_frames(handler: Self, batch: ImageBatch) -> list[DecodedImage | CannotCarryMark]:
            def verify_frames(
                marked: list[DecodedImage], entries: Concepts
            ) -> tuple[Sequence[DecodedImage], list[Attribution]]:
                outputs, previews = zip(*(preview_frame(frame, format) for frame in marked), strict=True)
                return outputs, handler._verify_images(previews, entries)

            embedder = BatchEmbedder(handler, batch.channels, [concepts] * len(batch.indices))
            return embedder.mark_outputs(lambda x, positions: _split_images(x, batch, positions), verify_frames)

        outputs, unmarked_count = list(frames), 0
        for batch, results in self._map_batches(mark_frames, iter_image_batches(frames, self.device)):
            for index, result in zip(batch.indices, results, strict=True):
                if isinstance(result, DecodedImage):
                    outputs[index] = result
                elif isinstance(result, AlreadyMarked):
                    raise AlreadyMarked(f"frame {index + 1} of {len(frames)}: {result}")
                elif index == 0 or not isinstance(result, CannotCarryMark):
                    raise result
                else:
                    unmarked_count += 1
        reloaded = load_image(data := encode_image(outputs[0], format, outputs[1:]))
        attempt = data, self._verify_images([reloaded], [concepts])[0]
        select_verified_embedding([attempt], concepts, f"an animated {format} loses it")
        messages = [f"{unmarked_count} of its {len(frames)} frames could not carry the mark"] if unmarked_count else []
        return data, get_image_conversion_warnings(frames[0], format, reloaded) + messages
