"""Writes tiny checkpoints from the configs of public repositories, with only their sizes reduced.

`fixtures/checkpoint_configs/README.md` gives the source of each config.
"""

import json
import re
import string
from pathlib import Path

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import save_file

SD1, SD2, SDXL = "stable-diffusion-v1-5", "stable-diffusion-2-1", "stable-diffusion-xl-base-1.0"
LDM, DDPM, AUDIOLDM, AUDIOLDM2 = "ldm-celebahq-256", "ddpm-cifar10-32", "audioldm-s-full-v2", "audioldm2"

_CONFIG_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "checkpoint_configs"
_WIDTH = 8
_TRANSFORMER = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2}
_TEXT = _TRANSFORMER | {"vocab_size": 64, "projection_dim": _WIDTH}
_VISION = _TRANSFORMER | {"patch_size": 56}
_CLAP_AUDIO = {"spec_size": 8, "window_size": 2, "num_mel_bins": 8, "depths": [1], "num_attention_heads": [1]}
_CLAP_AUDIO |= {"hidden_size": 8, "patch_embeds_hidden_size": 8, "patch_size": 2, "patch_stride": 2}
_SIZES_BY_CLASS = {
    "CLIPTextModel": _TEXT,
    "CLIPTextModelWithProjection": _TEXT,
    "ClapTextModelWithProjection": _TEXT,
    "ClapModel": {"text_config": _TEXT, "audio_config": _CLAP_AUDIO, "projection_dim": _WIDTH},
    "T5EncoderModel": {"vocab_size": 64, "d_model": _WIDTH, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1},
    "GPT2Model": {"vocab_size": 64, "n_embd": _WIDTH, "n_head": 2, "n_layer": 1, "bos_token_id": 0, "eos_token_id": 2},
    "AudioLDM2ProjectionModel": dict.fromkeys(["langauge_model_dim", "text_encoder_dim", "text_encoder_1_dim"], _WIDTH),
    "SpeechT5HifiGan": {"upsample_initial_channel": 32, "initializer_range": 0.2},
    "StableDiffusionSafetyChecker": {"projection_dim": _WIDTH}
    | dict.fromkeys(["text_config", "text_config_dict"], _TRANSFORMER)
    | dict.fromkeys(["vision_config", "vision_config_dict"], _VISION),
}
_UNET_SIZES = {
    SD1: {"cross_attention_dim": _WIDTH},
    SD2: {"cross_attention_dim": _WIDTH},
    SDXL: {
        "cross_attention_dim": 2 * _WIDTH,
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 6 * 4 + _WIDTH,
        "transformer_layers_per_block": [1, 1, 2],
    },
    AUDIOLDM: {"cross_attention_dim": [_WIDTH] * 4, "projection_class_embeddings_input_dim": _WIDTH},
    AUDIOLDM2: {"cross_attention_dim": [[None, _WIDTH, _WIDTH]] * 4},
}
# The tensor names of the library versions that wrote the repositories, as (pattern, replacement).
_ATTENTION_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_LEGACY_ATTENTION = [(rf"(attentions\.\d)\.{current}", rf"\1.{legacy}") for current, legacy in _ATTENTION_NAMES.items()]
_LEGACY_TENSOR_NAMES = dict.fromkeys(["AutoencoderKL", "VQModel", "UNet2DModel"], _LEGACY_ATTENTION) | {
    "CLIPTextModel": [(r"^(?!text_model\.)", "text_model.")],
    "StableDiffusionSafetyChecker": [(r"^(vision_model\.)+", "vision_model.vision_model.")],
}


def write_checkpoint(repository_name, directory):
    """Write the configs, with random weights and small vocabularies. The safety checker blocks nothing."""
    torch.manual_seed(0)
    configs = json.loads((_CONFIG_DIRECTORY / f"{repository_name}.json").read_text())
    for name, entry in configs["model_index.json"].items():
        if not isinstance(entry, list) or entry[1] is None or name in ("scheduler", "feature_extractor"):
            continue
        class_name = entry[1]
        if name.startswith("tokenizer"):
            _build_tokenizer(class_name).save_pretrained(directory / name)
            continue
        config_path = f"{name}/config.json" if f"{name}/config.json" in configs else "config.json"
        config = configs[config_path]
        config |= _SIZES_BY_CLASS.get(class_name) or _get_convolutional_sizes(config)
        config |= _UNET_SIZES.get(repository_name, {}) if name == "unet" else {}
        _write_weights(class_name, config, (directory / config_path).parent)
    for path, config in configs.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(json.dumps(config))
    return directory


def _get_convolutional_sizes(config):
    sizes = {"block_out_channels": [_WIDTH] * len(config["block_out_channels"]), "norm_num_groups": 2}
    reduced = {"layers_per_block": 1, "attention_head_dim": 2, "sample_size": 8, "num_vq_embeddings": 64}
    return sizes | {key: value for key, value in reduced.items() if config.get(key)}


def _build_tokenizer(class_name):
    letters = list(string.ascii_lowercase)
    if class_name == "T5TokenizerFast":
        vocab = [(token, -1.0) for token in ["<pad>", "</s>", "<unk>", "▁", *letters]]
        return transformers.T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=24)
    if class_name == "CLIPTokenizer":
        tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    else:
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *letters]
    vocab = {token: index for index, token in enumerate(tokens)}
    return getattr(transformers, class_name)(vocab=vocab, merges=[], model_max_length=24)


def _write_weights(class_name, config, directory):
    if hasattr(diffusers, class_name):
        model, file_name = getattr(diffusers, class_name).from_config(config), "diffusion_pytorch_model.safetensors"
    else:
        model_class = getattr(transformers, class_name, StableDiffusionSafetyChecker)
        model, file_name = model_class(model_class.config_class.from_dict(dict(config))), "model.safetensors"
    tensors = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in _LEGACY_TENSOR_NAMES.get(class_name, ()):
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.clone()
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / file_name, {"format": "pt"})
