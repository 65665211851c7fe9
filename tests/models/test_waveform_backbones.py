"""Stable Audio and ACE-Step against their stock pipelines, on tiny random components."""

import pytest
import torch
from diffusers import DDIMScheduler

from diffusers_provenance import DualMarkAudioPipeline, ProvenanceError
from diffusers_provenance.evaluation.handlers import EVALUATION_HANDLERS
from diffusers_provenance.media.audio.blocks import compute_stream_log_mel
from diffusers_provenance.media.audio.reading import AudioStream
from diffusers_provenance.models.audio_autoencoders import create_audio_autoencoder
from diffusers_provenance.models.autoencoders import AutoencoderAdapter
from diffusers_provenance.models.backbones import create_backbone
from diffusers_provenance.models.schedules import create_schedule
from diffusers_provenance.objective.probe import capture_inputs

from ..helpers.audio import create_music
from ..helpers.transformer_models import WAVEFORM_FAMILIES, create_transformer_pipeline, record_calls

PROMPTS = ["a harp", "very fast drums"]


@pytest.fixture(scope="module", params=WAVEFORM_FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def stock(family):
    return create_transformer_pipeline(family)


@pytest.fixture
def backbone(stock):
    backbone = create_backbone(DualMarkAudioPipeline.from_pipe(stock))
    backbone.set_resolution(300)
    return backbone


def encode_conditioning(backbone, prompts):
    """The conditioning of excerpts at the start of recordings of 1.7 s."""
    lengths = torch.full((len(prompts), 1), round(1.7 * backbone.autoencoder.sampling_rate))
    conditioning = backbone.collate_conditioning([backbone.encode_prompts([prompt]) for prompt in prompts])
    return conditioning | backbone.encode_sizes(lengths, torch.zeros_like(lengths))


@torch.no_grad()
def test_the_denoiser_has_the_inputs_and_outputs_of_the_stock_pipeline(family, stock, backbone):
    duration = {"audio_end_in_s": 2} if family == "stable-audio" else {"audio_duration": 3}
    options = {"num_inference_steps": 3, "output_type": "latent", **duration}
    _, calls = record_calls(stock.transformer, lambda: stock(PROMPTS[0], **options))
    expected_inputs, expected = calls[1]
    noisy, timesteps = expected_inputs["hidden_states"], expected_inputs["timestep"]
    if family == "ace-step":
        noisy, expected = noisy.mT, expected.mT
    assert noisy.shape[1:] == backbone.latent_shape
    # Guidance stacks a conditional and an unconditional row.
    conditioning = encode_conditioning(backbone, ["", PROMPTS[0]] if family == "stable-audio" else [PROMPTS[0], ""])
    actual, calls = record_calls(
        stock.transformer, lambda: backbone.run_denoiser(stock.transformer, noisy, timesteps, conditioning)
    )
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(actual[0], actual[1])
    inputs, _ = calls[0]
    assert inputs.keys() == expected_inputs.keys()
    for name, value in inputs.items():
        torch.testing.assert_close(value[0], expected_inputs[name][0])


@torch.no_grad()
def test_the_target_is_the_output_for_which_the_stock_scheduler_returns_the_clean_sample(family, stock):
    scheduler, schedule = stock.scheduler, create_schedule(stock.scheduler)
    scheduler.set_timesteps(**{"num_inference_steps": 2} if family == "stable-audio" else {"sigmas": [1, 0.4]})
    scheduler.set_begin_index(1)
    (clean, noise), timestep = torch.randn(2, 1, 2, 7), scheduler.timesteps[1:]
    noisy = schedule.add_noise(clean, noise, timestep)
    sample = clean + scheduler.sigmas[1] * noise if family == "stable-audio" else noisy
    if family == "stable-audio":
        torch.testing.assert_close(noisy, scheduler.scale_model_input(sample, timestep))
    target = schedule.get_target(noisy, clean, timestep)
    torch.testing.assert_close(scheduler.step(target, timestep[0], sample).prev_sample, clean)


def test_training_covers_the_timesteps_of_sampling(stock, backbone):
    _, calls = record_calls(stock.transformer, lambda: backbone.pipeline("a", num_inference_steps=4))
    schedule, shift = create_schedule(stock.scheduler), backbone.get_timestep_shift(backbone.latent_shape[1:])
    timesteps = schedule.sample_timesteps(torch.arange(200) / 200, shift=shift)
    schedule.check_timesteps(timesteps)
    assert max((timesteps - inputs["timestep"][0]).abs().min() for inputs, _ in calls) < 0.01


def test_an_output_does_not_depend_on_its_batch_and_every_trained_weight_has_a_gradient(backbone):
    noisy, timesteps = torch.randn(3, 2, 11), torch.tensor([0.3, 0.5, 0.7])
    prompts, denoiser = [*PROMPTS, ""], backbone.denoiser
    with capture_inputs(backbone.probe_module) as features:
        output = backbone.run_denoiser(denoiser, noisy, timesteps, encode_conditioning(backbone, prompts))
    token_count = -(-11 // backbone.size_multiple)
    assert backbone.unpack_features(torch.cat(features), [11]).shape == (3, 16, token_count, 1)
    for index, prompt in enumerate(prompts):
        row = backbone.run_denoiser(
            denoiser, noisy[[index]], timesteps[[index]], encode_conditioning(backbone, [prompt])
        )
        torch.testing.assert_close(row[0], output[index])
    output.sum().backward()
    for name, parameter in denoiser.named_parameters():
        assert (parameter.grad is None) == name.startswith(backbone.unused_prefixes), name


@torch.no_grad()
def test_stable_audio_is_conditioned_on_the_position_in_the_recording():
    stock = create_transformer_pipeline("stable-audio")
    backbone = create_backbone(DualMarkAudioPipeline.from_pipe(stock))
    backbone.pipeline.projection_model = None  # as after the text encoders are released
    actual = backbone.encode_sizes(torch.tensor([[200 * 44_100 + 1]]), torch.tensor([[31 * 44_100 - 1]]))
    torch.testing.assert_close(actual["timing_states"], torch.cat(stock.encode_duration(30, 201, "cpu", False, 1), 1))


@torch.no_grad()
def test_the_autoencoder_has_the_stock_latents_and_the_spectrogram_of_a_file(family, stock):
    autoencoder, rate = create_audio_autoencoder(stock.vae), stock.vae.config.sampling_rate
    assert autoencoder.frame_rate == pytest.approx(21.533 if family == "stable-audio" else 25, abs=1e-3)
    music = create_music(0, 1.03, rate, channels=2)
    waveforms, length = torch.from_numpy(music)[None], music.shape[1] // stock.vae.hop_length * stock.vae.hop_length
    latents = autoencoder.encode_waveform(waveforms)
    assert torch.equal(latents, stock.vae.encode(waveforms[..., :length]).latent_dist.mode())
    assert torch.equal(autoencoder.decode_waveform(latents), stock.vae.decode(latents).sample)
    assert autoencoder.encode_waveform(waveforms[:, :1]).shape == latents.shape
    mel, expected = (
        autoencoder.convert_to_log_mel(waveforms),
        compute_stream_log_mel(AudioStream.from_samples(music, rate)),
    )
    assert (mel[0, 0] - expected[: mel.shape[2]]).abs().mean() < 0.01
    with pytest.raises(ProvenanceError, match="must take images or spectrograms"):
        AutoencoderAdapter(stock.vae)


def test_the_autoencoder_attack_keeps_the_duration(stock):
    (attack,) = EVALUATION_HANDLERS["audio"].create_autoencoder_attacks(create_audio_autoencoder(stock.vae)).values()
    result = attack(AudioStream.from_samples(create_music(0, 0.5), 16_000))
    assert result.read_all().shape == (2, stock.vae.config.sampling_rate // 2)


def test_another_kind_of_scheduler_is_refused(stock):
    with pytest.raises(ProvenanceError, match="this model needs"):
        create_backbone(DualMarkAudioPipeline.from_pipe(stock, scheduler=DDIMScheduler()))
