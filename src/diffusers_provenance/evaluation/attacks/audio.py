"""Audio attacks. Each is deterministic."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
lazy import scipy.signal

from ...media.audio import spectrograms
from ...media.audio.blocks import compute_stream_log_mel, resample
from ...media.audio.reading import AudioStream, Samples, load_audio
from ...media.audio.writing import FORMATS, write_audio
from ...models.autoencoders import AutoencoderAdapter

type AudioAttack = Callable[[AudioStream], AudioStream]


def _create_generator(samples: Samples) -> np.random.Generator:
    """Return a generator that is seeded by the content, so that an attack is repeatable and differs between files."""
    return np.random.default_rng(int(1e6 * np.abs(samples).mean()))


def _recompress(audio: AudioStream, suffix: str, bit_rate: int) -> AudioStream:
    with tempfile.TemporaryDirectory() as directory:
        write_audio(audio, path := Path(directory, "audio"), FORMATS[suffix], bit_rate)
        return load_audio(path.read_bytes())


def _resample(audio: AudioStream, rate: int) -> AudioStream:
    """Uses soxr, as `change_speed` does: the wider transition band of torchaudio's filter is a different attack."""
    return AudioStream.from_samples(resample(audio.read_all(), audio.rate, rate), rate)


def change_speed(audio: AudioStream, factor: float) -> AudioStream:
    """Multiply both the tempo and the pitch by `factor`, by resampling."""
    return AudioStream.from_samples(resample(audio.read_all(), round(factor * audio.rate), audio.rate), audio.rate)


def change_tempo(audio: AudioStream, factor: float) -> AudioStream:
    """Multiply the tempo by `factor` at the same pitch, with FFmpeg's `atempo`, as podcast players do."""
    graph, layout = av.filter.Graph(), f"{audio.channels}c"
    source = graph.add_abuffer(sample_rate=audio.rate, format="flt", layout=layout, time_base=Fraction(1, audio.rate))
    graph.link_nodes(source, graph.add("atempo", str(factor)), graph.add("abuffersink")).configure()
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(audio.read_all().T).reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.pts, chunks = audio.rate, 0, [np.zeros((0, audio.channels), np.float32)]
    graph.push(frame)
    graph.push(None)
    with suppress(av.EOFError):
        while True:
            chunks.append(graph.pull().to_ndarray().reshape(-1, audio.channels))
    return AudioStream.from_samples(np.concatenate(chunks).T, audio.rate)


def shift_pitch(audio: AudioStream, semitones: float) -> AudioStream:
    """Shift the pitch at the same tempo."""
    return change_tempo(change_speed(audio, 2 ** (semitones / 12)), 2 ** (-semitones / 12))


def add_reverberation(audio: AudioStream, rt60: float = 0.6, direct_to_reverberant_db: float = -3) -> AudioStream:
    """Convolve with a direct path and with noise that decays by 60 dB in `rt60` seconds. The peak level is kept."""
    samples, seconds = audio.read_all(), np.arange(int(rt60 * audio.rate)) / audio.rate
    response = _create_generator(samples).normal(size=len(seconds)) * 10 ** (-3 * seconds / rt60) * (seconds > 0.004)
    response *= 10 ** (-direct_to_reverberant_db / 20) / np.linalg.norm(response)
    response[0] = 1
    output = scipy.signal.fftconvolve(samples, response[None], axes=1)
    output *= np.abs(samples).max() / max(np.abs(output).max(), 1e-12)
    return AudioStream.from_samples(output.astype(np.float32), audio.rate)


def cut_every_second(audio: AudioStream, min_seconds: float = 0.02, max_seconds: float = 0.3) -> AudioStream:
    """Remove a piece of a random length after each second that is kept."""
    samples, parts, start = audio.read_all(), [], 0
    generator = _create_generator(samples)
    while start < samples.shape[1]:
        parts.append(samples[:, start : start + audio.rate])
        start += audio.rate + int(generator.uniform(min_seconds, max_seconds) * audio.rate)
    return AudioStream.from_samples(np.concatenate(parts, axis=1), audio.rate)


def _apply_gain(audio: AudioStream, gain_db: float) -> AudioStream:
    """The result is quantised to 16 bits, so a positive gain may clip."""
    waveform = spectrograms.import_torchaudio_functional().gain(torch.tensor(audio.read_all()), gain_db)
    return AudioStream.from_samples(np.rint(32768 * waveform.numpy().clip(-1, 1)) / 32768, audio.rate)


def _add_noise(audio: AudioStream, snr_db: float, exponent: float) -> AudioStream:
    """The noise's power is proportional to `frequency ** -exponent` above 20 Hz. The SNR is over all channels."""
    samples = audio.read_all()
    spectrum, length = np.fft.rfft(np.random.default_rng(0).normal(size=samples.shape)), samples.shape[1]
    noise = np.fft.irfft(spectrum * np.fft.rfftfreq(length, 1 / audio.rate).clip(20) ** (-exponent / 2), length)
    inputs = (torch.tensor(values, dtype=torch.float64) for values in (samples.ravel(), noise.ravel(), snr_db))
    noisy = spectrograms.import_torchaudio_functional().add_noise(*inputs)
    return AudioStream.from_samples(noisy.float().view(samples.shape).numpy(), audio.rate)


def _crop(audio: AudioStream, seconds: float) -> AudioStream:
    """The offset is random, so it is not aligned with spectrogram frames."""
    samples, length = audio.read_all(), int(seconds * audio.rate)
    start = _create_generator(samples).integers(max(samples.shape[1] - length, 0) + 1)
    return AudioStream.from_samples(samples[:, start : start + length], audio.rate)


@torch.no_grad()
def _resynthesize(audio: AudioStream, autoencoder: AutoencoderAdapter | None = None) -> AudioStream:
    mel = compute_stream_log_mel(audio)
    if autoencoder:
        mel = autoencoder.decode(autoencoder.encode(spectrograms.normalize_loudness(mel[None, None])))[0, 0]
    waveform = spectrograms.invert_log_mel(mel, (len(mel) - 1) * spectrograms.HOP_LENGTH)
    return AudioStream.from_samples(waveform[None].numpy(), spectrograms.SAMPLING_RATE)


def create_autoencoder_attacks(autoencoder: AutoencoderAdapter) -> dict[str, AudioAttack]:
    """Return the attack that passes the spectrogram through `autoencoder`, and inverts it with Griffin-Lim."""
    return {"autoencoder": partial(_resynthesize, autoencoder=autoencoder)}


AUDIO_ATTACKS: dict[str, AudioAttack] = {
    "AAC, 64 kbit/s": partial(_recompress, suffix=".m4a", bit_rate=64_000),
    "MP3, 64 kbit/s": partial(_recompress, suffix=".mp3", bit_rate=64_000),
    "Opus, 24 kbit/s": partial(_recompress, suffix=".opus", bit_rate=24_000),
    "resampled to 22.05 kHz": partial(_resample, rate=22_050),
    "low-pass at 4 kHz": partial(_resample, rate=8000),
    "gain -20 dB": partial(_apply_gain, gain_db=-20),
    "gain +6 dB": partial(_apply_gain, gain_db=6),
    "white noise, 20 dB SNR": partial(_add_noise, snr_db=20, exponent=0),
    "pink noise, 20 dB SNR": partial(_add_noise, snr_db=20, exponent=1),
    "5 s excerpt": partial(_crop, seconds=5),
    "2 s excerpt": partial(_crop, seconds=2),
    "3% faster": partial(change_speed, factor=1.03),
    "5% slower": partial(change_speed, factor=0.95),
    "10% faster": partial(change_speed, factor=1.1),
    "tempo +10%": partial(change_tempo, factor=1.1),
    "tempo -20%": partial(change_tempo, factor=0.8),
    "pitch +2 semitones": partial(shift_pitch, semitones=2),
    "a reverberant room": add_reverberation,
    "a cut every second": cut_every_second,
    "resynthesis from the mel spectrogram": _resynthesize,
}
