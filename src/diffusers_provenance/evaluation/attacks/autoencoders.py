"""The round trip of audio through a generative model's autoencoder."""

from functools import partial

import torch

from ...media.audio.blocks import resample
from ...media.audio.reading import AudioStream
from ...models.audio_autoencoders import WaveformAutoencoderAdapter
from ...models.autoencoders import AutoencoderAdapter
from . import audio


@torch.no_grad()
def _reencode_waveform(stream: AudioStream, autoencoder: WaveformAutoencoderAdapter) -> AudioStream:
    samples = torch.tensor(resample(stream.read_all(), stream.rate, autoencoder.sampling_rate))
    padded = torch.nn.functional.pad(samples, (0, autoencoder.hop_length))  # encoding drops a last partial frame
    decoded = autoencoder.decode_waveform(autoencoder.encode_waveform(padded[None]))
    return AudioStream.from_samples(decoded[0, :, : samples.shape[1]].numpy(), autoencoder.sampling_rate)


def create_audio_attacks(autoencoder: AutoencoderAdapter) -> dict[str, audio.AudioAttack]:
    """Return the attack of an autoencoder of waveforms or of spectrograms."""
    if not isinstance(autoencoder, WaveformAutoencoderAdapter):
        return audio.create_autoencoder_attacks(autoencoder)
    autoencoder.model.enable_tiling()  # bounds the memory of a long recording
    return {"autoencoder": partial(_reencode_waveform, autoencoder=autoencoder)}
