"""Tiny stock pipelines of the transformer families, from the configs in `fixtures/transformer_configs`."""

import json
import string
from pathlib import Path

import diffusers
import torch
import transformers

TRANSFORMER_FAMILIES = ("flux-dev", "flux-schnell", "flux2-dev", "flux2-klein", "sd3", "qwen-image", "sana")
WAVEFORM_FAMILIES = ("stable-audio", "ace-step")

_CONFIG_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "transformer_configs"
_WIDTH, _VOCAB_SIZE = 8, 64
_BLOCKS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
_ROTARY_BLOCKS = _BLOCKS | {"axes_dims_rope": [2, 2, 4], "joint_attention_dim": _WIDTH}
_KL_SIZES = {"block_out_channels": [4] * 4, "layers_per_block": 1, "norm_num_groups": 2}
_ACE_STEP_SIZES = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "sliding_window": 4}
_ACE_STEP_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_SIZES_BY_CLASS = {
    "StableAudioDiTModel": _BLOCKS
    | {"num_key_value_attention_heads": 1, "in_channels": 2, "out_channels": 2, "sample_size": 45.0}
    | dict.fromkeys(["cross_attention_dim", "cross_attention_input_dim", "time_proj_dim"], _WIDTH)
    | {"global_states_input_dim": 2 * _WIDTH},
    "StableAudioProjectionModel": {"conditioning_dim": _WIDTH, "text_encoder_dim": _WIDTH},
    "AceStepTransformer1DModel": _ACE_STEP_SIZES
    | {"num_hidden_layers": 2, "in_channels": 6, "audio_acoustic_hidden_dim": 2},
    "AceStepConditionEncoder": _ACE_STEP_SIZES
    | {"num_lyric_encoder_hidden_layers": 1, "num_timbre_encoder_hidden_layers": 1}
    | {"text_hidden_dim": _WIDTH, "timbre_hidden_dim": 2},
    "AutoencoderOobleck": {"channel_multiples": [1] * 5, "encoder_hidden_size": 4}
    | {"decoder_channels": 2, "decoder_input_channels": 2},
    "FluxTransformer2DModel": _ROTARY_BLOCKS
    | {"num_layers": 1, "num_single_layers": 2, "pooled_projection_dim": _WIDTH},
    "Flux2Transformer2DModel": _BLOCKS
    | {"num_layers": 1, "num_single_layers": 2, "axes_dims_rope": [2] * 4, "joint_attention_dim": 3 * _WIDTH},
    "SD3Transformer2DModel": _BLOCKS
    | dict.fromkeys(["joint_attention_dim", "pooled_projection_dim", "caption_projection_dim"], 2 * _WIDTH)
    | {"dual_attention_layers": [0], "pos_embed_max_size": 32, "sample_size": 8},
    "QwenImageTransformer2DModel": _ROTARY_BLOCKS,
    "SanaTransformer2DModel": _BLOCKS
    | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    | {"caption_channels": _WIDTH, "sample_size": 2},
    "AutoencoderKL": _KL_SIZES,
    "AutoencoderKLFlux2": _KL_SIZES,
    "AutoencoderKLQwenImage": {"base_dim": 2, "num_res_blocks": 1},
    "AutoencoderDC": {"attention_head_dim": 4}
    | dict.fromkeys(["encoder_block_out_channels", "decoder_block_out_channels"], (4, 4, 4, 8, 8, 32))
    | dict.fromkeys(["encoder_layers_per_block", "decoder_layers_per_block"], (1,) * 6),
}
_TEXT_SIZES = {"vocab_size": _VOCAB_SIZE, "hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_attention_heads": 1}
_TEXT_SIZES |= {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER_SIZES = _TEXT_SIZES | {"num_key_value_heads": 1, "head_dim": _WIDTH}
_VISION_SIZES = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH}
_CHAT_TEMPLATE = "{% set content = messages[-1].content %}{{ content if content is string else content[0].text }} end"


def create_transformer_pipeline(family):
    """A stock pipeline with seeded random weights. `family` names a file of configs."""
    configs = json.loads((_CONFIG_DIRECTORY / f"{family}.json").read_text())
    class_name = configs.pop("_class_name")
    torch.manual_seed(0)
    components = {name: _create_component(config) for name, config in configs.items()}
    for suffix, (encoder, tokenizer) in zip(["", "_2", "_3"], _create_text_components(class_name), strict=False):
        components |= {f"text_encoder{suffix}": encoder.eval(), f"tokenizer{suffix}": tokenizer}
    pipeline = getattr(diffusers, class_name)(**components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def get_call_kwargs(family):
    """The arguments of a fast call at a non-square size."""
    binning = {"use_resolution_binning": False} if family == "sana" else {}
    return {"height": 64, "width": 96, "num_inference_steps": 2} | binning


def record_calls(model, function):
    """Return the result of `function`, and the inputs and the output of each call that it makes to `model`."""
    calls = []

    def append_call(_, args, kwargs, outputs):
        arguments = dict(zip(["hidden_states", "timestep"], args, strict=False)) | kwargs
        inputs = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor | list)}
        calls.append((inputs, outputs[0]))

    with model.register_forward_hook(append_call, with_kwargs=True):
        return function(), calls


def _create_component(config):
    class_name = config["_class_name"]
    component = getattr(diffusers, class_name).from_config(config | _SIZES_BY_CLASS.get(class_name, {}))
    if class_name == "AutoencoderKLFlux2":  # the initial statistics are the identity
        component.bn.running_mean.normal_(0, 0.1)
        component.bn.running_var.uniform_(0.5, 3)
    if class_name == "AceStepConditionEncoder":  # the initial latents of silence are zeros
        component.silence_latent.normal_()
    return component.eval() if isinstance(component, torch.nn.Module) else component


def _create_text_components(class_name):
    """Return each text encoder with its tokenizer. FLUX.2's have the depth of the deepest layer that it reads."""
    match class_name:
        case "FluxPipeline":
            return [_create_clip(transformers.CLIPTextModel), _create_t5(_WIDTH)]
        case "StableDiffusion3Pipeline":
            return [*(_create_clip(transformers.CLIPTextModelWithProjection) for _ in range(2)), _create_t5(2 * _WIDTH)]
        case "StableAudioPipeline":
            return [_create_t5(_WIDTH, max_length=128)]
        case "AceStepPipeline":
            encoder = transformers.Qwen3Model(transformers.Qwen3Config(**_DECODER_SIZES))
        case "SanaPipeline":
            vocab = _create_vocab(["<pad>", "<bos>", "<eos>", "<unk>", "<mask>", "▁"])
            encoder = transformers.Gemma2Model(transformers.Gemma2Config(**_DECODER_SIZES))
            return [(encoder, transformers.GemmaTokenizer(vocab=vocab, merges=[]))]
        case "Flux2Pipeline":
            text = _DECODER_SIZES | {"model_type": "mistral", "num_hidden_layers": 30}
            vision = _VISION_SIZES | {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": _WIDTH}
            config = transformers.Mistral3Config(text_config=text, vision_config=vision)
            encoder = transformers.Mistral3ForConditionalGeneration(config)
        case "Flux2KleinPipeline":
            config = transformers.Qwen3Config(**_DECODER_SIZES | {"num_hidden_layers": 27})
            encoder = transformers.Qwen3ForCausalLM(config)
        case "QwenImagePipeline":
            rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
            vision = _VISION_SIZES | {"depth": 1, "num_heads": 1, "out_hidden_size": _WIDTH}
            text = _DECODER_SIZES | {"rope_parameters": rope}
            config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
            encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    vocab = _create_vocab(["<|endoftext|>", "Ġ", ","])
    return [(encoder, transformers.Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=_CHAT_TEMPLATE))]


def _create_vocab(tokens):
    return {token: index for index, token in enumerate([*tokens, *string.ascii_lowercase])}


def _create_clip(model_class):
    word_endings = [f"{letter}</w>" for letter in string.ascii_lowercase]
    vocab = _create_vocab(["<|startoftext|>", "<|endoftext|>", *word_endings])
    config = transformers.CLIPTextConfig(**_TEXT_SIZES | {"bos_token_id": 0, "eos_token_id": 1}, projection_dim=_WIDTH)
    return model_class(config), transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)


def _create_t5(width, max_length=512):
    config = transformers.T5Config(vocab_size=_VOCAB_SIZE, d_model=width, d_ff=8, d_kv=4, num_heads=1, num_layers=1)
    vocab = [(token, -1.0) for token in _create_vocab(["<pad>", "</s>", "<unk>", "▁"])]
    tokenizer = transformers.T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=max_length)
    return transformers.T5EncoderModel(config), tokenizer
