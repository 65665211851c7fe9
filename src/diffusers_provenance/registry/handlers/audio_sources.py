"""Audio sources with several parts: the streams of a file, and the rows of an array.

An array of shape `(rows, samples)` is either one multichannel clip or a batch of mono clips, as pipelines return.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core import Attribution, ProvenanceError
from ...media.audio.reading import MAX_CHANNELS, AudioStream, Samples, load_audio, load_streams
from .batches import is_array

_MIN_CHANNEL_CORRELATION = 0.3
# An attack may leave a watermark in only some channels of a clip, but not with this p-value in one and none in another.
_UNEDITED_P_VALUE = 1e-30


@dataclass(frozen=True)
class AudioStreams:
    """A source that `attribute` and `audit` treat as one file, for callers that load or truncate the streams."""

    streams: tuple[AudioStream, ...]

    def __post_init__(self) -> None:
        if not self.streams:
            raise ProvenanceError("streams must contain at least one AudioStream, got none")


def list_streams(source: Any, sampling_rate: int | None, *, allow_truncated: bool = False) -> list[AudioStream]:
    """Return the streams of an `AudioStreams`, or of any source that `load_streams` accepts."""
    if isinstance(source, AudioStreams):
        return list(source.streams)
    return load_streams(source, sampling_rate, allow_truncated=allow_truncated)


def describe_ambiguity(shape: Sequence[int]) -> str:
    """Return the error message for an array that may be a batch or one clip."""
    return (
        f"audio of shape {tuple(shape)} may be one clip with {shape[0]} channels or a batch of {shape[0]} clips: "
        "pass a batch to mark_batch or attribute_batch, and one multichannel clip as (samples, channels)"
    )


def has_rows(source: Any) -> bool:
    """Return whether `source` is an array or tensor of shape `(rows, samples)`."""
    return is_array(source) and source.ndim == 2 and source.shape[0] <= source.shape[1]


def load_ambiguous_rows(source: Any, sampling_rate: int | None) -> Samples | None:
    """Return the samples of a `(rows, samples)` source with several rows, and `None` for any other source."""
    if not has_rows(source) or len(source) < 2:
        return None
    if len(source) > MAX_CHANNELS:
        raise ProvenanceError(f"a clip has at most {MAX_CHANNELS} channels; {describe_ambiguity(source.shape)}")
    return load_audio(source, sampling_rate).read_all()


def are_rows_correlated(rows: Samples) -> bool:
    """Return whether every row that is not silent correlates with the loudest one, in either polarity."""
    rows = rows - rows.mean(axis=1, keepdims=True)
    products = (rows @ rows.T).astype(np.float64)
    norms = np.sqrt(products.diagonal())
    return bool((np.abs(products[norms.argmax()]) >= _MIN_CHANNEL_CORRELATION * norms * norms.max()).all())


def check_rows_agree(mixdown: Attribution, rows: list[Attribution], is_correlated: bool, shape: Sequence[int]) -> None:
    """Raise a `ProvenanceError` if a concept of one row is missing from another row or from the `mixdown`."""
    max_p_value = _UNEDITED_P_VALUE if is_correlated else 1
    expected = {match.name for row in rows for match in row.concepts if match.p_value <= max_p_value}
    if any(expected - {match.name for match in result.concepts} for result in [mixdown, *rows]):
        raise ProvenanceError(f"the rows have different verdicts; {describe_ambiguity(shape)}")
