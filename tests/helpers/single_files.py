"""Writes tiny pipelines as single-file checkpoints, under the tensor names of the original implementations."""

import re

import torch
from safetensors.torch import save_file

DENOISER_PREFIX = "model.diffusion_model."

# Each rule is (pattern, replacement), applied in order. The UNet has two blocks of one layer on each side.
_UNET_RULES = [
    (r"^time_embedding\.linear_(\d)", lambda match: f"time_embed.{2 * int(match[1]) - 2}"),
    (r"^add_embedding\.linear_(\d)", lambda match: f"label_emb.0.{2 * int(match[1]) - 2}"),
    ("^conv_in", "input_blocks.0.0"),
    ("^conv_norm_out", "out.0"),
    ("^conv_out", "out.2"),
    (r"(resnets\.\d)\.norm1", r"\1.in_layers.0"),
    (r"(resnets\.\d)\.norm2", r"\1.out_layers.0"),
    (r"\.conv1", ".in_layers.2"),
    (r"\.conv2", ".out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"^down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
    (r"^up_blocks\.0\.upsamplers\.0", "output_blocks.1.2"),
    (r"^down_blocks\.(\d)\.(\w+)\.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'attentions')}"),
    (r"^up_blocks\.(\d)\.(\w+)\.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}"),
    (r"^mid_block\.(\w+)\.(\d)", lambda match: f"middle_block.{2 * int(match[2]) + (match[1] == 'attentions')}"),
]
_VAE_RULES = [
    (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
    (r"up_blocks\.(\d)", lambda match: f"up.{1 - int(match[1])}"),
    ("down_blocks", "down"),
    ("resnets", "block"),
    (r"samplers\.0", "sample"),
    ("conv_norm_out", "norm_out"),
]
_OPEN_CLIP_RULES = [
    (r"^text_model\.(embeddings\.)?", ""),
    (r"^position_embedding\.weight", "positional_embedding"),
    (r"^text_projection\.weight", "text_projection"),
    ("^final_layer_norm", "ln_final"),
    (r"^encoder\.layers", "transformer.resblocks"),
    ("layer_norm", "ln_"),
    ("fc1", "c_fc"),
    ("fc2", "c_proj"),
    (r"self_attn\.[qkv]_proj\.", "attn.in_proj_"),
    ("self_attn", "attn"),
]
_SD3_RULES = [
    (r"^pos_embed\.pos_embed", "pos_embed"),
    (r"^pos_embed\.proj", "x_embedder.proj"),
    (r"^time_text_embed\.timestep_embedder", "t_embedder"),
    (r"^time_text_embed\.text_embedder", "y_embedder"),
    (r"linear_(\d)", lambda match: f"mlp.{2 * int(match[1]) - 2}"),
    ("^proj_out", "final_layer.linear"),
    (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    (r"^transformer_blocks\.(\d)\.(?=.*(context|add))", r"joint_blocks.\1.context_block."),
    (r"^transformer_blocks\.(\d)\.", r"joint_blocks.\1.x_block."),
    (r"norm1(_context)?\.linear", "adaLN_modulation.1"),
    (r"to_[qkv]|add_[qkv]_proj", "qkv"),
    (r"to_out\.0|to_add_out", "proj"),
    (r"norm_(added_)?([qk])", r"ln_\2"),
    (r"ff(_context)?\.net\.0\.proj", "mlp.fc1"),
    (r"ff(_context)?\.net\.2", "mlp.fc2"),
]


def _rename_tensors(tensors, prefix, rules=()):
    """Tensors that get the same name are a query, a key and a value projection, and are concatenated in that order."""
    groups = {}
    for name in sorted(
        tensors, key=lambda name: (bool(re.search(r"[._]v[._]", name)), bool(re.search(r"[._]k[._]", name)))
    ):
        new_name = name
        for pattern, replacement in rules:
            new_name = re.sub(pattern, replacement, new_name)
        groups.setdefault(prefix + new_name, []).append(tensors[name])
    return {name: torch.cat(group).contiguous() for name, group in groups.items()}


def _convert_stable_diffusion(pipeline):
    tensors = _rename_tensors(pipeline.unet.state_dict(), DENOISER_PREFIX, _UNET_RULES)
    tensors |= _rename_tensors(pipeline.vae.state_dict(), "first_stage_model.", _VAE_RULES)
    is_sdxl = "text_encoder_2" in pipeline.components
    prefix = "conditioner.embedders.0" if is_sdxl else "cond_stage_model"
    tensors |= _rename_tensors(pipeline.text_encoder.state_dict(), f"{prefix}.transformer.text_model.")
    if is_sdxl:
        state = pipeline.text_encoder_2.state_dict()
        state["text_projection.weight"] = state["text_projection.weight"].T
        tensors |= _rename_tensors(state, "conditioner.embedders.1.model.", _OPEN_CLIP_RULES)
    return tensors


def _convert_sd3(transformer):
    state, last_index = transformer.state_dict(), len(transformer.transformer_blocks) - 1
    for name in state:
        if name.startswith(("norm_out.", f"transformer_blocks.{last_index}.norm1_context.")):
            state[name] = torch.cat(state[name].chunk(2)[::-1])  # the shift precedes the scale
    return _rename_tensors(state, DENOISER_PREFIX, _SD3_RULES)


def write_single_file(pipeline, path):
    """Write a whole Stable Diffusion or SDXL model, or else only the transformer.

    Except for SD3's, a transformer keeps Diffusers' names. Those are Qwen-Image's original names, and Diffusers'
    converter for FLUX.1 accepts only the real model's width.
    """
    if "unet" in pipeline.components:
        tensors = _convert_stable_diffusion(pipeline)
    elif type(pipeline.transformer).__name__ == "SD3Transformer2DModel":
        tensors = _convert_sd3(pipeline.transformer)
    else:
        tensors = _rename_tensors(pipeline.transformer.state_dict(), DENOISER_PREFIX)
    save_file(tensors, path)
    return path
