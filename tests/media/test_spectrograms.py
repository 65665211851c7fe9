"""The mel filter bank and Griffin-Lim."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.audio import blocks, spectrograms
from diffusers_provenance.media.audio.reading import AudioStream

from ..helpers.audio import create_music


def compute_log_mel(samples):
    return spectrograms.compute_log_mel(spectrograms.compute_stft(samples))


def test_the_bands_follow_slaneys_mel_scale():
    hertz = spectrograms.get_band_centres() * spectrograms.SAMPLING_RATE / spectrograms.WINDOW_LENGTH
    assert hertz[[0, 20, 63]].tolist() == pytest.approx([46.4, 974.6, 7632], rel=0.005)


def test_griffin_lim_is_deterministic_and_does_not_use_the_random_state():
    mel = compute_log_mel(torch.from_numpy(create_music(0, 0.8)[0]))
    state = torch.manual_seed(1).get_state()
    samples = spectrograms.invert_log_mel(mel, 12_800)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(2)
    assert torch.equal(spectrograms.invert_log_mel(mel, 12_800), samples)
    assert (compute_log_mel(samples) - mel).abs().mean() < 0.15


def test_an_unusable_torchaudio_gives_the_installation_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio.functional", None)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(ProvenanceError, match=r"pip install .* torchaudio --index-url .*/whl/cpu"):
        spectrograms.import_torchaudio_functional()


def test_the_spectrogram_matches_that_of_audioldm():
    samples, bank = create_music(9, 1)[0], mel_filter_bank(513, 64, 0, 8000, 16_000, norm="slaney", mel_scale="slaney")
    shape = {"hop_length": 160, "pad_mode": "constant", "mel_filters": bank, "mel_floor": 1e-5, "log_mel": "log"}
    expected = spectrogram(samples, window_function(1024), 1024, **shape)
    np.testing.assert_allclose(
        spectrograms.compute_log_mel(spectrograms.compute_stft(torch.from_numpy(samples))), expected.T, atol=1e-3
    )


def test_griffin_lim_reproduces_the_spectrogram():
    mel = blocks.compute_stream_log_mel(AudioStream.from_samples(create_music(9, 2), 16_000))
    assert (
        spectrograms.compute_log_mel(spectrograms.compute_stft(spectrograms.invert_log_mel(mel, 32_000))) - mel
    ).abs().mean() < 0.1


def test_blocks_give_the_spectrogram_of_the_complete_audio():
    samples = create_music(9, 30.3)
    expected = spectrograms.compute_log_mel(spectrograms.compute_stft(torch.from_numpy(samples[0])))
    torch.testing.assert_close(
        blocks.compute_stream_log_mel(AudioStream.from_samples(samples, 16_000)), expected, atol=1e-3, rtol=0
    )


def test_memory_does_not_grow_with_the_samples():
    second = create_music(0, 1, 16_000, 8)
    audio = AudioStream(16_000, 8, lambda: (second for _ in range(300)))
    tracemalloc.start()
    blocks.compute_stream_log_mel(audio)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * second.nbytes / 4
