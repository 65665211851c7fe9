"""The watermarks in audio latents: a waveform's cepstral covariance, and a spectrogram's echo with its probe."""

from functools import cache

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from hypothesis import given
from hypothesis import strategies as st

from diffusers_provenance import ProvenanceError, Registry, WatermarkObjective
from diffusers_provenance.codecs.cepstral.layout import create_coupling, get_bases, select_pairs
from diffusers_provenance.evaluation.attacks import audio as attacks
from diffusers_provenance.media.audio.reading import AudioStream
from diffusers_provenance.media.audio.spectrograms import SILENCE
from diffusers_provenance.objective import WatermarkConfig
from diffusers_provenance.quickstart.audio_model import load_pretrained_autoencoder
from diffusers_provenance.quickstart.synthetic_audio import STYLES, synthesize_audio

from ..helpers.audio import create_audio_registry
from ..helpers.images import get_names
from ..helpers.vocoder import create_channel_vocoder

pytestmark = pytest.mark.xdist_group("cepstral")
RATE, LAYOUTS = 16_000, ("echo", "tile", "tile")


@cache
def create_objective(create_vae):
    objective = WatermarkObjective(create_audio_registry(), vae=create_vae(), scheduler=DDIMScheduler())
    objective.calibrate(encode_music(objective, 9, 12))
    return objective


@torch.no_grad()
def encode_music(objective, seed, seconds):
    waveform = synthesize_audio(list(STYLES)[seed % 3], np.random.default_rng(seed), seconds)
    return objective.watermarked_autoencoder.encode_waveform(torch.from_numpy(waveform).float()[None, None])


@torch.no_grad()
def generate_audio(objective, concept, seed=0, seconds=6.3, strength=1.0):
    """The audio of a model that reproduces its training target."""
    marked = objective.embed_watermark(encode_music(objective, seed, seconds), [concept], strength).latents
    return objective.watermarked_autoencoder.decode_waveform(marked)[0, 0].numpy()


@pytest.fixture(params=[create_channel_vocoder, load_pretrained_autoencoder])
def objective(request):
    return create_objective(request.param)


@given(st.integers(0, 2**31))
def test_the_coupling_is_symmetric_and_holds_every_bit(seed):
    payloads = torch.randn(2, 384, generator=torch.manual_seed(seed)).sign()
    coupling = create_coupling(payloads)
    torch.testing.assert_close(coupling, coupling.mT)
    torch.testing.assert_close(select_pairs(coupling).sign(), payloads)
    torch.testing.assert_close(coupling.square().sum(dim=2).mean(dim=1), torch.ones(2))


def test_the_cepstral_basis_is_orthonormal():
    (basis,) = get_bases((1.0,))
    torch.testing.assert_close(basis.T @ basis, torch.eye(32))


def test_a_saved_registry_attributes_audio_without_the_autoencoder(objective, tmp_path):
    objective.registry.save_pretrained(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 8000
    loaded, audio = Registry.from_pretrained(tmp_path), generate_audio(objective, "bo")
    assert get_names(loaded.attribute(audio, sampling_rate=RATE)) == ["bo"]
    assert loaded.with_random_key().attribute(audio, sampling_rate=RATE).verdict == "not-found"
    assert loaded.attribute(generate_audio(objective, "bo", strength=0), sampling_rate=RATE).verdict == "not-found"


def test_the_watermark_survives_changes_of_speed_tempo_and_pitch(objective):
    audio = AudioStream.from_samples(generate_audio(objective, "cy", seconds=9.1, strength=1.4)[None, 1234:], RATE)
    edits = [attacks.change_speed(audio, 0.83), attacks.change_speed(audio, 1.19), attacks.change_tempo(audio, 1.13)]
    edits += [attacks.shift_pitch(audio, -1.5), attacks.cut_every_second(audio)]
    assert [get_names(result) for result in objective.registry.attribute(edits, fpr=1e-3)] == [["cy"]] * 5


def test_each_part_of_a_concatenation_has_its_span(objective):
    first, second = (generate_audio(objective, name, seed, strength=1.4) for name, seed in (("ana", 0), ("bo", 3)))
    result = objective.registry.attribute(np.concatenate([first[:97_531], second[777:]]), fpr=1e-3, sampling_rate=RATE)
    spans = {match.name: match.spans for match in result.concepts}
    assert spans == {"ana": (pytest.approx((0, 6.1), abs=1),), "bo": (pytest.approx((6.1, 12.3), abs=1),)}


@pytest.mark.parametrize("frame_count", [1, 9, 333])
def test_silence_decodes_to_zero(objective, frame_count):
    assert not objective.decoder.search_alignments(torch.full((1, 1, frame_count, 64), SILENCE)).any()


def test_silence_stays_silent_in_a_waveforms_latents():
    objective = create_objective(create_channel_vocoder)
    latents = torch.nn.functional.pad(encode_music(objective, 0, 2), (0, 25), value=-3.0)
    change = objective.embed_watermark(latents, ["bo"], 1.0).latents - latents
    assert change[..., -15:].abs().max() < 1e-4 < 0.03 < change[..., :50].std()


def test_further_training_keeps_the_echo_that_an_encoder_reads():
    registry, options = create_audio_registry(), {"vae": load_pretrained_autoencoder(), "scheduler": DDIMScheduler()}
    objectives = [WatermarkObjective(registry, config=WatermarkConfig(layout=x), **options) for x in LAYOUTS]
    for seed, objective in enumerate(objectives):
        objective.calibrate(encode_music(objective, seed, 2))
    assert torch.equal(objectives[0].decoder.echo.basis, objectives[1].decoder.echo.basis)
    assert [decoder.is_slow for decoder in registry.latent_decoders] == [True, False]


@pytest.mark.parametrize("config", [WatermarkConfig(recipe="paper"), WatermarkConfig(layout="echo")])
def test_a_watermark_for_spectrograms_is_refused_for_waveforms(config):
    scheduler = DDIMScheduler()
    with pytest.raises(ProvenanceError, match="encodes waveforms"):
        WatermarkObjective(create_audio_registry(), vae=create_channel_vocoder(), scheduler=scheduler, config=config)
