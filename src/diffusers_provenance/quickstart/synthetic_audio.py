"""Synthetic music in three styles, which serve as three concepts."""

from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..evaluation.handlers import EVALUATION_HANDLERS
from ..media.audio.spectrograms import SAMPLING_RATE

type Waveform = NDArray[np.float64]

_PENTATONIC_SEMITONES = np.array([0, 2, 4, 7, 9, 12, 14, 16, 19, 21])
_TIME = np.arange(SAMPLING_RATE) / SAMPLING_RATE


def _synthesize_tone(pitch: float, overtones: list[float]) -> Waveform:
    return np.sum([np.sin(2 * np.pi * pitch * ratio * _TIME) / rank for rank, ratio in enumerate(overtones, 1)], 0)


def _sample_pitch(rng: Generator, base_frequency: float) -> float:
    return float(base_frequency * 2 ** (rng.choice(_PENTATONIC_SEMITONES) / 12))


def _synthesize_harp(rng: Generator) -> Waveform:
    return _synthesize_tone(_sample_pitch(rng, 196), [1, 2, 3, 4, 5, 6]) * np.exp(-7 * _TIME)


def _synthesize_organ(rng: Generator) -> Waveform:
    bass = _synthesize_tone(_sample_pitch(rng, 98), [1, 2, 3, 4, 6, 8])
    return 0.4 * (bass + _synthesize_tone(_sample_pitch(rng, 196), [1, 2, 4, 8, 12])) * np.sin(np.pi * _TIME)


def _synthesize_drums(rng: Generator) -> Waveform:
    membrane = _synthesize_tone(_sample_pitch(rng, 55), [1, 1.6, 2.3]) * np.exp(-12 * _TIME)
    return membrane + rng.uniform(0.1, 0.6) * rng.normal(size=SAMPLING_RATE) * np.exp(-rng.uniform(12, 40) * _TIME)


# For each style, the function that synthesises a note of one second, and the interval between notes in seconds.
STYLES = {"drums": (_synthesize_drums, 0.25), "harp": (_synthesize_harp, 0.17), "organ": (_synthesize_organ, 0.6)}


def synthesize_audio(style: str, rng: Generator, seconds: float) -> Waveform:
    """Return a mono waveform in one of `STYLES`, at `SAMPLING_RATE`."""
    synthesize_note, interval = STYLES[style]
    length = int(seconds * SAMPLING_RATE)
    waveform = 0.02 * rng.normal(size=length + SAMPLING_RATE)
    for start in range(0, length, int(SAMPLING_RATE * interval * rng.uniform(0.85, 1.15))):
        waveform[start : start + SAMPLING_RATE] += rng.uniform(0.5, 1) * synthesize_note(rng)
    return 0.5 * waveform[:length] / np.abs(waveform).max()


def write_synthetic_audio(directory: Path, count: int, seconds: float = 5.2) -> None:
    """Write `count` WAV files of each style into a subdirectory named after the style."""
    rng = np.random.default_rng(0)
    for style in STYLES:
        for index in range(count):
            waveform = synthesize_audio(style, rng, seconds).astype(np.float32)
            EVALUATION_HANDLERS["audio"].save_sample(waveform, directory / style / f"{index:04d}.wav")
