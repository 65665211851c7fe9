"""Adapts components of repositories that were published for earlier versions of Diffusers and Transformers."""

from typing import Any

import torch
from diffusers import VQModel
lazy from transformers import GPT2LMHeadModel

RENAMED_CLASSES = {"CLIPFeatureExtractor": "CLIPImageProcessor"}
_DIFFUSERS_DEFAULT_SCALING_FACTOR = 0.18215


def upgrade_component(component: Any) -> Any:
    """Return `component`, or a wrapper that shares its weights, in the form that current pipelines need."""
    if type(component).__name__ == "GPT2Model":
        return _add_language_model_head(component)
    if isinstance(component, VQModel) and _lacks_stored_scaling_factor(component.config):
        # CompVis trained on unscaled VQ latents. Diffusers' default is the value of Stable Diffusion's KL autoencoder.
        defaulted_keys = [key for key in component.config["_use_default_values"] if key != "scaling_factor"]
        component.register_to_config(scaling_factor=1.0, _use_default_values=defaulted_keys)
    return component


def _lacks_stored_scaling_factor(config: Any) -> bool:
    """Whether the model was loaded from a `config.json` without `scaling_factor`, and none was set since."""
    is_defaulted = "_name_or_path" in config and "scaling_factor" in config.get("_use_default_values", ())
    return is_defaulted and config.scaling_factor == _DIFFUSERS_DEFAULT_SCALING_FACTOR


def _add_language_model_head(transformer: Any) -> Any:
    """`AudioLDM2Pipeline` calls generation methods that `GPT2Model` no longer has. It ignores the head's logits."""
    with torch.device("meta"):
        model = GPT2LMHeadModel(transformer.config)
    model.transformer = transformer
    model.lm_head.weight = transformer.wte.weight
    return model.train(transformer.training)
