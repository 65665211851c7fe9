"""Tiny text-to-audio models in stock Diffusers pipelines."""

import torch
from diffusers import (
    AudioLDM2Pipeline,
    AudioLDM2ProjectionModel,
    AudioLDM2UNet2DConditionModel,
    AudioLDMPipeline,
    AutoencoderKL,
    DDIMScheduler,
    UNet2DConditionModel,
)
from transformers import (
    ClapConfig,
    ClapFeatureExtractor,
    ClapModel,
    ClapTextConfig,
    ClapTextModelWithProjection,
    GPT2Config,
    GPT2LMHeadModel,
    RobertaTokenizer,
    SpeechT5HifiGan,
    SpeechT5HifiGanConfig,
    T5Config,
    T5EncoderModel,
)

_TEXT = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_UNET = {
    "sample_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "block_out_channels": (8, 8),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "attention_head_dim": 2,
}


def _create_tokenizer():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *"abcdefghijklmnopqrstuvwxyz"]
    return RobertaTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[], model_max_length=48)


def create_stock_audio_pipeline(family, rates=(10, 16)):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    vae = AutoencoderKL(1, 1, block_out_channels=(4, 4, 4), norm_num_groups=2, mid_block_add_attention=False, **blocks)
    vocoder = SpeechT5HifiGanConfig(
        model_in_dim=64,
        upsample_initial_channel=8,
        upsample_rates=rates,
        upsample_kernel_sizes=rates,
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1]],
        initializer_range=0.1,
    )
    shared = {"vae": vae.eval(), "tokenizer": _create_tokenizer(), "vocoder": SpeechT5HifiGan(vocoder).eval()}
    shared["scheduler"] = DDIMScheduler(clip_sample=False)
    if family == "audioldm":
        labels = {"class_embed_type": "simple_projection", "projection_class_embeddings_input_dim": 16}
        unet = UNet2DConditionModel(**_UNET, **labels, class_embeddings_concat=True, cross_attention_dim=(8, 8))
        text = ClapTextModelWithProjection(ClapTextConfig(**_TEXT, projection_dim=16))
        return AudioLDMPipeline(text_encoder=text.eval(), unet=unet.eval(), **shared)
    audio_config = {"spec_size": 8, "window_size": 2, "num_mel_bins": 8, "depths": [1], "num_attention_heads": [1]}
    audio_config |= {"hidden_size": 8, "patch_embeds_hidden_size": 8, "patch_size": 2, "patch_stride": 2}
    language = GPT2LMHeadModel(
        GPT2Config(vocab_size=40, n_embd=16, n_head=2, n_layer=1, bos_token_id=0, eos_token_id=2)
    )
    language.config.max_new_tokens = 3
    return AudioLDM2Pipeline(
        text_encoder=ClapModel(ClapConfig(text_config=_TEXT, audio_config=audio_config, projection_dim=16)).eval(),
        text_encoder_2=T5EncoderModel(
            T5Config(vocab_size=40, d_model=12, d_ff=8, d_kv=4, num_heads=2, num_layers=1)
        ).eval(),
        projection_model=AudioLDM2ProjectionModel(16, 12, 16).eval(),
        language_model=language.eval(),
        tokenizer_2=_create_tokenizer(),
        feature_extractor=ClapFeatureExtractor(),
        unet=AudioLDM2UNet2DConditionModel(**_UNET, cross_attention_dim=([None, 16, 12],) * 2).eval(),
        **shared,
    )


def generate_audios(pipeline, **options):
    options = {"num_inference_steps": 2, "audio_length_in_s": 0.5, "generator": torch.manual_seed(1)} | options
    return pipeline(["a harp", "drums"], **options).audios
