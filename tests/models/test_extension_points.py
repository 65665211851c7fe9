"""A new noise schedule and a new model family each need one class and one entry in a list or mapping."""

import math
from types import SimpleNamespace

import torch
from diffusers import DiTTransformer2DModel, SCMScheduler

from diffusers_provenance.models import schedules
from diffusers_provenance.models.backbones import BACKBONE_CLASSES, Backbone, create_backbone
from diffusers_provenance.objective import WatermarkConfig, WatermarkObjective
from diffusers_provenance.training.finetuning.config import BaseModelOptions
from diffusers_provenance.training.finetuning.model import prepare_denoiser

from ..helpers.latent_models import create_invertible_vae


class TrigFlowSchedule(schedules.NoiseSchedule):
    """`x_t = cos(t) * x_0 + sin(t) * noise`, with a model that predicts `x_0`."""

    @classmethod
    def matches_scheduler(cls, scheduler):
        return isinstance(scheduler, SCMScheduler)

    def sample_timesteps(self, uniform, *, shift=None):
        return uniform * math.pi / 2

    def check_timesteps(self, timesteps):
        pass

    def get_scales(self, timesteps):
        return timesteps.cos(), timesteps.sin()

    def get_target(self, noisy, clean, timesteps):
        return clean

    def predict_clean_sample(self, model_output, noisy, timesteps):
        return model_output


class DiTBackbone(Backbone):
    """A DiT whose text encoder maps a prompt to a class label."""

    head_prefixes = ("transformer_blocks.1.", "proj_out_1.", "proj_out_2.")
    size_multiple = 2

    def check_pipeline(self):
        pass

    def encode_prompts(self, prompts):
        return {"class_labels": torch.tensor([self.pipeline.text_encoder(prompt) for prompt in prompts])}

    def run_denoiser(self, model, noisy, timesteps, conditioning):
        return model(noisy, timesteps, **conditioning).sample.float()


def test_a_new_backbone_and_schedule_give_the_head_a_gradient(monkeypatch, registry):
    monkeypatch.setattr(schedules, "SCHEDULE_CLASSES", [*schedules.SCHEDULE_CLASSES, TrigFlowSchedule])
    monkeypatch.setitem(BACKBONE_CLASSES, ("DiTTransformer2DModel", "text_encoder"), DiTBackbone)
    torch.manual_seed(0)
    transformer = DiTTransformer2DModel(2, 4, 3, 3, num_layers=2, sample_size=16, num_embeds_ada_norm=8)
    components = {"vae": create_invertible_vae().requires_grad_(False), "scheduler": SCMScheduler()}
    backbone = create_backbone(SimpleNamespace(denoiser=transformer, text_encoder=len, **components))
    objective = WatermarkObjective(registry, **components, config=WatermarkConfig(0.0))
    options = BaseModelOptions(pretrained_model_name_or_path="", use_lora=True, rank=2, freeze_trunk=True)
    rates, _ = prepare_denoiser(options, backbone, None, "no")

    latents, noise = torch.randn(2, 2, *backbone.get_latent_shape((32, 32)))
    timesteps = objective.schedule.sample_timesteps(torch.tensor([0.0, 0.5]))
    batch = objective.prepare_batch(latents, ["ana", "bo"], noise, timesteps)
    output = backbone.run_denoiser(transformer, batch.noisy_latents, timesteps, backbone.encode_prompts(["a", "ab"]))
    objective.compute_loss(output, batch).backward()

    torch.testing.assert_close(batch.noisy_latents[1], (latents[1] + noise[1]) / math.sqrt(2))
    assert all(name.startswith(backbone.head_prefixes) for name in rates)
    assert "proj_out_2.lora_B.default.weight" in rates
    assert transformer.proj_out_2.lora_B.default.weight.grad.any()
