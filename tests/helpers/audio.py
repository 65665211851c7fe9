"""Seeded audio clips and audio registries."""

import numpy as np

from diffusers_provenance import Registry
from diffusers_provenance.codecs import RippleCodec
from diffusers_provenance.media.audio.reading import AudioStream
from diffusers_provenance.media.audio.writing import get_audio_format, write_audio

from .images import create_image_registry


def create_audio_registry(concepts=("ana", "bo", "cy"), seed=0, model_id="acme/v1"):
    images = create_image_registry(concepts, seed)
    codebook = images.codebook.model_copy(update={"modality": "audio", "model_id": model_id})
    return Registry(codebook, images._key, RippleCodec())


def create_music(seed, seconds=6.0, rate=16_000, channels=1):
    """Plucked notes with overtones and weak noise, as `(channels, length)`."""
    random, length = np.random.default_rng(seed), int(seconds * rate)
    samples, time = 0.002 * random.normal(size=(channels, length)), np.arange(rate) / rate
    for start in random.integers(0, length, int(6 * seconds) + 1):
        pitch = 110 * 2 ** (random.integers(36) / 12)
        note = sum(np.sin(2 * np.pi * k * pitch * time) / k for k in range(1, 7) if k * pitch < rate / 2)
        note = (0.05 * (note + 0.1 * random.normal(size=rate)) * np.exp(-5 * time))[: length - start]
        samples[:, start : start + rate] += random.uniform(0.3, 1, (channels, 1)) * note
    return samples.astype(np.float32)


def save_audio(path, samples, rate=16_000, **stream_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    stream = AudioStream.from_samples(samples, rate)
    write_audio(
        AudioStream(rate, stream.channels, stream.iter_chunks, **stream_options), path, get_audio_format(path.suffix)
    )
    return path
