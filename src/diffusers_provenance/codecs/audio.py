"""The base class of audio codecs, which add a periodic pattern to the log-mel spectrogram within an SNR budget.

A file also gets a band gain, for audits: a constant gain for each mel band, derived from the concept's signs. A model
that is trained on marked audio may never generate a temporal pattern, but it learns the mean spectrum early. The
content of one clip masks the band gain, and that of many clips averages out. Its carriers and its decoder are a stored
format.
"""

import math
from abc import abstractmethod
from typing import ClassVar, override

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ..media.audio.spectrograms import MEL_BAND_COUNT
from ..runtime import cache_constant
from .base import Codec
from .dsp.mel import blur_bands, compute_loudness, fit_depth_to_snr

PERIOD = 128  # frames
_MAX_PATTERN_DEPTH = 2.4 * math.log(10) / 20  # in quiet bins; the STFT window attenuates it by nearly half
_PATTERN_RETAINED_POWER, _GAIN_RETAINED_POWER = 0.35, 0.6  # the fractions that reach the waveform

_GAIN_POWER_FRACTION = 0.3  # of a file's distortion budget
_GAIN_DEPTH, _MAX_GAIN_PEAK = 2.2 * math.log(10) / 20, 1.6
_FIRST_BAND, _END_BAND = 8, 61  # lower bands are too loud to change, and lossy encoders remove higher ones
_GAIN_ORDERS = range(4, 48)  # timbre dominates lower orders, and the overlap of the bands attenuates higher ones


@cache_constant()
def _get_gain_carriers() -> Tensor:
    """Return cosines across the bands, as `(bits, bands)`. Each spans all bands, so no bit depends on one loud note."""
    band_count = _END_BAND - _FIRST_BAND
    return (math.pi * torch.tensor(_GAIN_ORDERS)[:, None] * (torch.arange(band_count) + 0.5) / band_count).cos()


class AudioCodec(Codec):
    """A codec for log-mel spectrograms of shape `(batch, 1, frames, 64)`, at 100 frames per second.

    A subclass implements `compute_pattern` and `decode_logits`. This class scales the pattern to the SNR budget.

    Attributes:
        snr: The ratio of the audio's power to the watermark's, in dB.
    """

    modality: ClassVar[str] = "audio"

    snr: float = Field(default=27.2, ge=10, le=60)

    @abstractmethod
    def compute_pattern(self, payloads: Tensor, frame_count: int, start_frame: int) -> Tensor:
        """Compute an excerpt of each payload's pattern, whose period must divide 512 frames.

        Args:
            payloads: Values of shape `(batch, bits)`.
            frame_count: The length of the excerpt.
            start_frame: The index of its first frame in the complete audio.

        Returns:
            A tensor of shape `(batch, 1, frame_count, 64)` with a mean square of 1.
        """

    @override
    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        return batch + strength * self._scale_pattern(compute_loudness(batch), payloads, self.snr, 0)

    def compute_residual(self, batch: Tensor, payloads: Tensor, snr: float, start_frame: int) -> Tensor:
        """Return what `Registry.mark` adds to excerpts that begin at `start_frame`: the pattern and the band gain."""
        loudness = compute_loudness(batch)
        pattern_snr = snr - 10 * math.log10(1 - _GAIN_POWER_FRACTION)
        pattern = self._scale_file_pattern(loudness, payloads, pattern_snr, start_frame)
        return pattern + self._compute_band_gain(loudness, payloads, snr - 10 * math.log10(_GAIN_POWER_FRACTION))

    def decode_audit_logits(self, batch: Tensor, model_signs: Tensor) -> Tensor:
        """Return logits `(batch, bits)` that can be summed over many clips. The default is `decode_logits`.

        The concept's part may depend on `model_signs`, since those are independent of every concept's signs.
        """
        return self.decode_logits(batch)

    def decode_band_gain(self, batch: Tensor) -> Tensor:
        """Return the logits `(batch, bits)` of the band gain, which carries only the first concept bits."""
        bands = batch[..., _FIRST_BAND:_END_BAND]
        detail = F.hardshrink(bands - blur_bands(bands, 6), 1e-4)  # exact zeros in silence
        logits = detail.tanh().sum(dim=2)[:, 0] @ _get_gain_carriers.get_on_device(batch).T
        return F.pad(logits, (self.model_bit_count, self.concept_bit_count - len(_GAIN_ORDERS)))

    def _scale_pattern(self, loudness: Tensor, payloads: Tensor, snr: float, start_frame: int) -> Tensor:
        depth = fit_depth_to_snr(loudness, lambda x: _MAX_PATTERN_DEPTH * (1 + x).rsqrt(), _PATTERN_RETAINED_POWER, snr)
        return depth * self.compute_pattern(payloads, loudness.shape[-2], start_frame)

    def _scale_file_pattern(self, loudness: Tensor, payloads: Tensor, snr: float, start_frame: int) -> Tensor:
        """Return the pattern of `compute_residual`, which a subclass may shape for its decoder."""
        return self._scale_pattern(loudness, payloads, snr, start_frame)

    def _compute_band_gain(self, loudness: Tensor, payloads: Tensor, snr: float) -> Tensor:
        values = F.pad(payloads[:, None, None, self.model_bit_count :], (0, len(_GAIN_ORDERS) - self.concept_bit_count))
        gain = values @ _get_gain_carriers.get_on_device(payloads) * (2 / len(_GAIN_ORDERS)) ** 0.5
        gain = F.pad(gain.clamp(-_MAX_GAIN_PEAK, _MAX_GAIN_PEAK), (_FIRST_BAND, MEL_BAND_COUNT - _END_BAND))
        # A bin's distortion is quadratic in its depth, and its contribution to the logits only linear.
        return fit_depth_to_snr(loudness, lambda x: _GAIN_DEPTH * gain / (1 + x), _GAIN_RETAINED_POWER, snr)
