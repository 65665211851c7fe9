"""The audio attacks have the strength that their names state."""

import numpy as np
import pytest

from diffusers_provenance.evaluation.attacks.audio import AUDIO_ATTACKS
from diffusers_provenance.media.audio.reading import AudioStream

from ..helpers.audio import create_music


@pytest.mark.parametrize("color", ["white", "pink"])
def test_noise_has_its_snr_over_all_channels(color):
    samples = create_music(0, 1.1, channels=2) * np.float32([[1], [0.1]])
    noise = AUDIO_ATTACKS[f"{color} noise, 20 dB SNR"](AudioStream.from_samples(samples, 16_000)).read_all() - samples
    assert np.mean(samples**2) / np.mean(noise**2) == pytest.approx(100, rel=1e-3)
    assert noise[0].std() == pytest.approx(noise[1].std(), rel=0.2)


def test_gain_clips_at_full_scale():
    audio = AudioStream.from_samples(np.float32([[0.25, -0.75] * 800]), 16_000)
    assert AUDIO_ATTACKS["gain +6 dB"](audio).read_all()[0, :2] == pytest.approx([0.25 * 10**0.3, -1], abs=2**-15)


@pytest.mark.parametrize(
    ("name", "tempo", "pitch"),
    [("10% faster", 1.1, 1.1), ("tempo -20%", 0.8, 1), ("pitch +2 semitones", 1, 2 ** (2 / 12))],
)
def test_tempo_and_pitch_change_independently_in_each_channel(name, tempo, pitch):
    frequencies, rate = np.array([440, 1000]), 22_050
    tones = np.sin(2 * np.pi * frequencies[:, None] * np.arange(2 * rate) / rate).astype(np.float32)
    output = AUDIO_ATTACKS[name](AudioStream.from_samples(tones, rate)).read_all()
    assert output.shape[1] == pytest.approx(2 * rate / tempo, rel=0.02)
    peaks = np.abs(np.fft.rfft(output)).argmax(axis=1) * rate / output.shape[1]
    assert peaks == pytest.approx(pitch * frequencies, rel=0.01)


def test_reverberation_has_twice_the_energy_of_the_direct_path():
    impulse = AudioStream.from_samples(np.eye(1, 8000, dtype=np.float32), 16_000)
    (response,) = AUDIO_ATTACKS["a reverberant room"](impulse).read_all()
    assert np.square(response[1:]).sum() / response[0] ** 2 == pytest.approx(10**0.3, rel=1e-3)


def test_a_piece_is_removed_after_every_second():
    ramp = AudioStream.from_samples(np.arange(80_000, dtype=np.float32)[None] / 2**17, 16_000)
    steps = np.diff(AUDIO_ATTACKS["a cut every second"](ramp).read_all()[0]) * 2**17
    assert np.flatnonzero(steps > 1)[:3].tolist() == [15_999, 31_999, 47_999]
    assert 0.02 * 16_000 <= steps[steps > 1].min() < steps.max() <= 0.3 * 16_000
