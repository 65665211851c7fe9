"""Marks and attributes audio."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from ...codecs import AudioCodec
from ...core.attribution import Attribution
from ...core.detector import DEFAULT_FPR, merge_attributions
from ...core.errors import CannotCarryMark, ErrorHandler, ProvenanceError
from ...core.statistics import normalize_logits
from ...core.storage import create_temporary_path, replace_atomically
from ...media.audio.blocks import apply_mel_gain, compute_stream_log_mel
from ...media.audio.metadata import get_audio_conversion_warnings
from ...media.audio.reading import AudioStream, convert_to_source_type, load_audio, load_streams
from ...media.audio.writing import get_audio_format, write_audio, write_streams
from . import audio_sources
from .audio_regions import REGION_STRIDE, Region, RegionResults, iter_detections, split_regions
from .base import AlreadyMarked, ModalityHandler, OutputAnalysis, select_verified_embedding, warn_caller
from .batches import is_array, stack_like

# Converts watermarked audio to the caller's output, and also returns that output reloaded.
type _Serializer[T] = Callable[[AudioStream], tuple[T, AudioStream]]

_MIN_SECONDS = 0.5
_SNR_BACKOFF_DB = (0, 3, 6)


@dataclass(frozen=True)
class AudioHandler(ModalityHandler):
    """The handler for audio. It tests each region of each stream separately."""

    batch_ndim = 3
    batch_description = "a batch of audio is a list, or an array or tensor of shape (batch, [channels,] samples)"

    codec: AudioCodec

    @override
    def may_be_batch(self, source: Any) -> bool:
        return self.is_batch(source) or audio_sources.has_rows(source)

    @override
    def count_possible_items(self, source: object, sampling_rate: int | None) -> int:
        rows = audio_sources.load_ambiguous_rows(source, sampling_rate)
        return 1 if rows is None or audio_sources.are_rows_correlated(rows) else len(rows)

    @override
    def iter_audit_sources(self, sources: Any, sampling_rate: int | None) -> Iterable[Any]:
        if is_array(sources) and self.is_batch(sources):  # the rows of each item are channels
            return (load_audio(clip, sampling_rate) for clip in sources)
        return super().iter_audit_sources(sources, sampling_rate)

    @override
    def attribute_ambiguous(self, source: Any, fpr: float, sampling_rate: int | None) -> Attribution:
        rows = audio_sources.load_ambiguous_rows(source, sampling_rate)
        result = self.attribute(source, fpr, sampling_rate)
        if rows is not None and (not (is_correlated := audio_sources.are_rows_correlated(rows)) or result.concepts):
            row_results = [self.attribute(row, fpr, sampling_rate) for row in rows if row.any()]
            audio_sources.check_rows_agree(result, row_results, is_correlated, rows.shape)
        return result

    @override
    def iter_batches(
        self, sources: Sequence[Any], sampling_rate: int | None, on_error: ErrorHandler
    ) -> Iterator[tuple[Sequence[int], Any]]:
        # Files are decoded as streams, so a batch holds no samples of its own.
        streams_by_index = {}
        for index, source in enumerate(sources):
            try:
                streams = audio_sources.list_streams(source, sampling_rate, allow_truncated=True)
                streams_by_index[index] = audio_sources.AudioStreams(tuple(streams))
            except ProvenanceError as error:
                on_error(index, error)
        if streams_by_index:
            yield list(streams_by_index), list(streams_by_index.values())

    @override
    def attribute_batch(self, batch: Any, fpr: float, sampling_rate: int | None) -> list[Attribution]:
        def iter_regions() -> Iterator[Region]:
            for index, source in enumerate(batch):
                streams = audio_sources.list_streams(source, sampling_rate, allow_truncated=True)
                for stream in streams:
                    yield from split_regions(self._compute_mel(stream), index, len(streams))

        return self._attribute_regions(iter_regions(), len(batch), fpr)

    @override
    def attribute(self, source: Any, fpr: float, sampling_rate: int | None) -> Attribution:
        return self.attribute_batch([source], fpr, sampling_rate)[0]

    def attribute_mel(self, mel: Tensor, fpr: float) -> Attribution:
        """Attribute a log-mel spectrogram of shape `(frames, mels)`."""
        return self._attribute_regions(split_regions(mel.to(self.device)), 1, fpr)[0]

    @override
    def analyze_output(self, source: Any, fpr: float, sampling_rate: int | None) -> OutputAnalysis:
        if self.count_possible_items(source, sampling_rate) > 1:
            ambiguity = audio_sources.describe_ambiguity(source.shape)
            raise ProvenanceError(f"{ambiguity}; to pool a batch, pass list(batch) to audit")
        model_signs = torch.from_numpy(self.detector.model_signs).to(self.device)
        methods: list[Callable[[Tensor], Tensor]] = [partial(self.codec.decode_audit_logits, model_signs=model_signs)]
        methods += [self.codec.decode_band_gain, *(decoder.decode_logits for decoder in self.latent_decoders)]
        streams = audio_sources.list_streams(source, sampling_rate, allow_truncated=True)
        logits, aligned_logits, results = [], [], RegionResults(self.detector, (), fpr)
        for mel in map(self._compute_mel, streams):
            parts = mel.split(2 * REGION_STRIDE)
            logits += [torch.cat([decode(part[None, None]) for decode in methods]) for part in parts]
            regions = split_regions(mel, stream_count=len(streams))
            for region, detection in iter_detections(self.detector, self.codec, regions, fpr):
                results.add_region(region, detection)
                aligned_logits.append(detection.get_aligned_logits())
        result = results.build_attribution()
        return OutputAnalysis(
            torch.stack(logits).sum(dim=0).cpu().numpy(),
            normalize_logits(np.sum(aligned_logits, axis=0, keepdims=True)),
            matches=[replace(match, spans=()) for match in (*result.concepts, *result.candidates[:1])],
        )

    @override
    def mark_ambiguous(self, source: Any, concepts: Sequence[str], sampling_rate: int | None) -> Any:
        if self.count_possible_items(source, sampling_rate) == 1:
            return self.mark(source, concepts, sampling_rate)
        try:  # marking uncorrelated rows separately is valid both for a batch and for the channels of one clip
            return stack_like((self.mark(row, concepts, sampling_rate) if row.any() else row for row in source), source)
        except CannotCarryMark as error:
            raise type(error)(f"one row: {error}; {audio_sources.describe_ambiguity(source.shape)}") from None

    @override
    def mark(self, source: Any, concepts: Sequence[str], sampling_rate: int | None) -> Any:
        def serialize_and_reload(marked: AudioStream) -> tuple[Any, AudioStream]:
            output = convert_to_source_type(marked.read_all(), source) if is_array(source) else marked.read_all()
            return output, load_audio(output, marked.rate)

        streams = audio_sources.list_streams(source, sampling_rate)
        output = self._mark_stream(streams[0], concepts, serialize_and_reload)
        if len(streams) > 1:
            warn_caller(f"mark returns the first of {len(streams)} audio streams; mark_file keeps all of them")
        return output

    @override
    def mark_file(self, source: Path, target: Path, concepts: Sequence[str]) -> list[str]:
        format, streams = get_audio_format(target.suffix), load_streams(source)
        with ExitStack() as stack:

            def serialize_and_reload(marked: AudioStream) -> tuple[tuple[AudioStream, Path], AudioStream]:
                write_audio(marked, path := stack.enter_context(create_temporary_path(target)), format)
                return (marked, path), load_audio(path)

            mark_stream = partial(self._mark_stream, concepts=concepts, serialize=serialize_and_reload)
            if len(streams) == 1 or not format.has_streams:
                path, messages = mark_stream(streams[0])[1], list[str]()
            else:
                marked, messages = _mark_streams(streams, lambda stream: mark_stream(stream)[0])
                write_streams(marked, path := stack.enter_context(create_temporary_path(target)), format)
            replace_atomically(path, target)
        return get_audio_conversion_warnings(streams, load_streams(target)) + messages

    def _compute_mel(self, stream: AudioStream) -> Tensor:
        return compute_stream_log_mel(stream, self.device)

    def _attribute_regions(self, regions: Iterable[Region], item_count: int, fpr: float) -> list[Attribution]:
        items = [RegionResults(self.detector, self.latent_decoders, fpr) for _ in range(item_count)]
        for region, detection in iter_detections(self.detector, self.codec, regions, fpr):
            items[region.item_index].add_region(region, detection)
        return [item.build_attribution() for item in items]

    def _mark_stream[T](self, stream: AudioStream, concepts: Sequence[str], serialize: _Serializer[T]) -> T:
        sample_counts = accumulate(chunk.shape[1] for chunk in stream.iter_chunks())
        if not any(sample_count >= _MIN_SECONDS * stream.rate for sample_count in sample_counts):
            raise CannotCarryMark(f"it is shorter than {_MIN_SECONDS} s")
        self._check_unmarked(stream, concepts)
        payload = self._get_payload(concepts)

        def embed_at_snr(snr: float) -> tuple[T, Attribution]:
            def compute_gain(mel: Tensor, start_frame: int) -> Tensor:
                return self.codec.compute_residual(mel[None, None], payload, snr, start_frame)[0, 0]

            output, reloaded = serialize(apply_mel_gain(stream, compute_gain, snr, self.device))
            return output, self._verify_output(self._compute_mel(reloaded))

        attempts = (embed_at_snr(self.codec.snr - backoff) for backoff in _SNR_BACKOFF_DB)
        cause = "the audio is too short or has too little detail"
        return select_verified_embedding(attempts, concepts, cause, self.allows_other_concepts)

    def _verify_output(self, mel: Tensor) -> Attribution:
        results = []
        for region, detection in iter_detections(self.detector, self.codec, split_regions(mel), DEFAULT_FPR):
            detection.search_best_alignments()
            results.append(detection.result.apply_bonferroni(region.test_count))
        return merge_attributions(results, DEFAULT_FPR)


def _mark_streams(
    streams: list[AudioStream], mark_stream: Callable[[AudioStream], AudioStream]
) -> tuple[list[AudioStream], list[str]]:
    """Mark each stream. One that cannot carry the watermark, such as silence, is kept and reported, unless none can."""
    outputs, messages = list(streams), list[str]()
    for index, stream in enumerate(streams):
        label = f"audio stream {index + 1} of {len(streams)}"
        try:
            outputs[index] = mark_stream(stream)
        except AlreadyMarked as error:
            raise AlreadyMarked(f"{label}: {error}") from None
        except CannotCarryMark as error:
            messages.append(f"{label} was kept unmarked: {error}")
            if len(messages) == len(streams):
                raise
    return outputs, messages
