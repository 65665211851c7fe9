"""AudioLDM's log-mel spectrogram of 16 kHz audio, and its two inverses."""

import math
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from ...core import ProvenanceError
from ...runtime import cache_constant

SAMPLING_RATE, HOP_LENGTH, WINDOW_LENGTH, MEL_BAND_COUNT = 16_000, 160, 1024, 64
MIN_MAGNITUDE = 1e-5
SILENCE = math.log(MIN_MAGNITUDE)
_REFERENCE_LOG_RMS = -2.0

_hann_window = cache_constant()(lambda: torch.hann_window(WINDOW_LENGTH))


def import_torchaudio_functional() -> ModuleType:
    """Import `torchaudio.functional`, which only audio needs.

    Raises:
        ProvenanceError: With the command to run, if torchaudio is missing or was built for another variant of torch.
    """
    try:
        return import_module("torchaudio.functional")
    except (ImportError, OSError, RuntimeError) as error:
        variant = f"cu{torch.version.cuda.replace('.', '')}" if torch.version.cuda else "cpu"
        raise ProvenanceError(
            f"audio needs torchaudio, which cannot be imported beside torch {torch.__version__} ({error}); run "
            f"pip install --force-reinstall --no-deps torchaudio --index-url https://download.pytorch.org/whl/{variant}"
        ) from error


@cache_constant()
def _get_mel_filters() -> Tensor:
    """Return triangles of equal area on Slaney's mel scale, as `(bins, mels)`."""
    filters: Tensor = import_torchaudio_functional().melscale_fbanks(
        WINDOW_LENGTH // 2 + 1, 0, SAMPLING_RATE / 2, MEL_BAND_COUNT, SAMPLING_RATE, norm="slaney", mel_scale="slaney"
    )
    return filters.float()


@cache_constant()
def get_band_centres() -> Tensor:
    """Return the centroid of each mel band, in STFT bins."""
    filters = _get_mel_filters()
    return torch.arange(len(filters)).float() @ filters / filters.sum(dim=0)


@cache_constant()
def get_band_widths() -> Tensor:
    """Return the width of each mel band, scaled to a mean of 1."""
    widths = _get_mel_filters().sum(dim=0) / _get_mel_filters().amax(dim=0)
    return widths / widths.mean()


def compute_stft(samples: Tensor) -> Tensor:
    """Transform `([channels,] length)` to `([channels,] frames, bins)`. Frame `i` is centred on `i * HOP_LENGTH`."""
    window = _hann_window.get_on_device(samples)
    return torch.stft(samples, WINDOW_LENGTH, HOP_LENGTH, window=window, pad_mode="constant", return_complex=True).mT


def compute_log_mel(spectrum: Tensor) -> Tensor:
    """Convert a complex `(..., frames, bins)` to natural-log magnitudes `(..., frames, mels)`, at least `SILENCE`."""
    magnitude = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag).sqrt_()  # much faster than `abs`
    return (magnitude @ _get_mel_filters.get_on_device(spectrum)).clamp(min=MIN_MAGNITUDE).log()


def _interpolate_to_bins(values: Tensor) -> Tensor:
    """Interpolate between the centres of the mel bands, and fade to zero beyond the outer bands."""
    filters = _get_mel_filters.get_on_device(values)
    return values @ (filters / filters.amax(dim=0)).T


def compute_waveform_residual(spectrum: Tensor, log_gain: Tensor, length: int) -> Tensor:
    """Return the `length` samples whose addition raises the log-mel spectrogram by about `log_gain`, in phase."""
    residual = spectrum * (_interpolate_to_bins(log_gain).exp() - 1)  # faster than `expm1`
    window = _hann_window.get_on_device(residual)
    return torch.istft(residual.mT, WINDOW_LENGTH, HOP_LENGTH, window=window, length=length)


def invert_log_mel(mel: Tensor, length: int) -> Tensor:
    """Synthesise `length` samples from `(frames, mels)` with Griffin-Lim, on the device of `mel`.

    The phases start at zero, so the result is deterministic and no random state is read or changed.
    """
    target, filters = mel.exp(), _get_mel_filters.get_on_device(mel)
    magnitude = _interpolate_to_bins(target / filters.sum(dim=0))
    for _ in range(20):  # multiplicative updates, which keep the magnitudes positive
        magnitude = magnitude * _interpolate_to_bins(target / (magnitude @ filters).clamp(min=1e-12)).clamp(max=4)
    # The last frame is repeated, so that the frames span all of `length`.
    magnitude = torch.cat([magnitude, magnitude[-1:]])[: length // HOP_LENGTH + 1]
    stft_arguments = _hann_window.get_on_device(mel), WINDOW_LENGTH, HOP_LENGTH, WINDOW_LENGTH
    samples: Tensor = import_torchaudio_functional().griffinlim(
        magnitude.mT, *stft_arguments, power=1, n_iter=32, momentum=0.99, length=length, rand_init=False
    )
    return samples


def apply_log_gain(mel: Tensor, log_gain: Tensor | float) -> Tensor:
    """Return the log-mel spectrogram of the same audio at another level. Silent cells stay silent."""
    return (mel + log_gain * (mel > SILENCE + 1e-3)).clamp(min=SILENCE)


def normalize_loudness(mel: Tensor) -> Tensor:
    """Scale each `(frames, mels)` to the level of training data: music that peaks at half of full scale."""
    return apply_log_gain(mel, _REFERENCE_LOG_RMS - 0.5 * (2 * mel).exp().mean(dim=(-2, -1), keepdim=True).log())
