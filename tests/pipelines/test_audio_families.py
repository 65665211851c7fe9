"""Each audio family against its stock pipeline, on tiny random components."""

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

from diffusers_provenance import DualMarkAudioPipeline, ProvenanceError, WatermarkedLDMPipeline

from ..helpers.audio_models import create_stock_audio_pipeline, generate_audios


@pytest.mark.parametrize("family", ["audioldm", "audioldm2"])
def test_the_same_seed_gives_the_stock_output(family, tmp_path):
    stock = create_stock_audio_pipeline(family)
    stock.save_pretrained(tmp_path)
    loaded, shared = DualMarkAudioPipeline.from_pretrained(tmp_path), DualMarkAudioPipeline.from_pipe(stock)
    assert isinstance(loaded, DualMarkAudioPipeline)
    assert isinstance(loaded, type(stock)) or family == "audioldm"
    cases = [(loaded, {}), (shared, {"guidance_scale": 1}), (loaded, {"negative_prompt": ["hiss", "hum"], "eta": 0.5})]
    for pipeline, options in cases:
        expected = generate_audios(stock, **options)
        assert expected.std() > 0
        np.testing.assert_allclose(generate_audios(pipeline, **options), expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize("family", ["audioldm", "audioldm2"])
def test_a_model_without_a_vocoder_uses_griffin_lim(family, tmp_path):
    DualMarkAudioPipeline.from_pipe(create_stock_audio_pipeline(family), vocoder=None).save_pretrained(tmp_path)
    pipeline = DualMarkAudioPipeline.from_pretrained(tmp_path, dtype=torch.bfloat16)
    stock = DiffusionPipeline.from_pretrained(tmp_path, vocoder=pipeline.vocoder)
    for audios in (generate_audios(pipeline), generate_audios(stock)):
        assert audios.shape == (2, 8000)
        assert audios.std() > 0
    with pytest.raises(ProvenanceError, match="audio model: use DualMarkAudioPipeline"):
        WatermarkedLDMPipeline.from_pretrained(tmp_path)


def test_audioldm_takes_the_stock_callback():
    pipeline, steps = DualMarkAudioPipeline.from_pipe(create_stock_audio_pipeline("audioldm")), []
    options = {"num_inference_steps": 3, "output_type": "latent", "callback_steps": 2}
    generate_audios(pipeline, callback=lambda step, timestep, latents: steps.append((step, len(latents))), **options)
    assert steps == [(0, 2), (2, 2)]
