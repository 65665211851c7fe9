"""A small model with AudioLDM's architecture that needs no download: an autoencoder, a text encoder and a UNet."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import nn
from transformers import ClapTextConfig, ClapTextModelWithProjection, PreTrainedTokenizerFast

from ..media.audio.spectrograms import MEL_BAND_COUNT
from ..media.dataset import ConceptDataset
from ..models.schedules import DEFAULT_SCHEDULER_CONFIG
from ..pipelines.audioldm import DualMarkAudioLDMPipeline
from ..pipelines.loading import load_autoencoder
from ..training import trainer
from ..training.config import TrainerConfig
from ..training.stream import SampleStream

_TEXT_WIDTH, _CROP_SIZE, _MEL_MEAN = 64, (64, MEL_BAND_COUNT), -4.0


@torch.no_grad()
def create_text_encoder(names: Sequence[str]) -> tuple[ClapTextModelWithProjection, PreTrainedTokenizerFast]:
    """Return a CLAP text encoder and its tokenizer, which need no training.

    The weights average a random embedding for each word that occurs in `names`, and ignore all other words.
    """
    splitter = pre_tokenizers.Whitespace()
    words = dict.fromkeys(word for name in names for word, _ in splitter.pre_tokenize_str(name.lower()))
    vocabulary = {word: index for index, word in enumerate(["<s>", "<pad>", "<unk>", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), splitter
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    sizes = dict.fromkeys(("hidden_size", "projection_dim", "intermediate_size"), _TEXT_WIDTH)
    config = ClapTextConfig(vocab_size=len(vocabulary), num_hidden_layers=1, num_attention_heads=1, **sizes)
    encoder = ClapTextModelWithProjection(config).eval()
    for name, weight in encoder.named_parameters():
        if weight.ndim == 2:
            is_identity = any(part in name for part in ("value", "attention.output", "pooler", "projection"))
            (nn.init.eye_ if is_identity else nn.init.zeros_)(weight)
    encoder.get_input_embeddings().weight[3:].normal_()
    return encoder, PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", model_max_length=32)


class _ReconstructionLoss(nn.Module):
    def __init__(self, vae: AutoencoderKL) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, batch: trainer.Batch) -> trainer.Batch:
        mel = batch["sample"]
        latents = self.vae.encode(mel).latent_dist.mode().float()
        # Noise of a fixed variance and an L2 penalty keep the latent space smooth and of about unit scale.
        error = (self.vae.decode(latents + 0.1 * torch.randn_like(latents)).sample - mel).abs().mean(dim=(1, 2, 3))
        return {"loss": error + 0.005 * latents.square().mean(dim=(1, 2, 3)), "error": error}


def create_autoencoder() -> AutoencoderKL:
    """Return an untrained autoencoder of log-mel spectrograms, with a stride of 4."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    shape = {"in_channels": 1, "out_channels": 1, "latent_channels": 8, "block_out_channels": [16, 32, 48]}
    vae = AutoencoderKL(**blocks, **shape, norm_num_groups=4, mid_block_add_attention=False, scaling_factor=1.0)
    convolution = vae.encoder.conv_in  # as in AudioLDM, the input is not normalised, so the bias centres it
    convolution.bias.data -= _MEL_MEAN * convolution.weight.data.sum(dim=(1, 2, 3))
    vae.decoder.conv_out.bias.data += _MEL_MEAN
    return vae


def load_pretrained_autoencoder() -> AutoencoderKL:
    """Load the bundled autoencoder, which `benchmarks/small_audio_model.py` trained on the synthetic audio."""
    return load_autoencoder(Path(__file__).with_name("autoencoder"))


def fit_autoencoder(vae: AutoencoderKL, dataset: ConceptDataset, steps: int, precision: str | None) -> AutoencoderKL:
    """Train `vae` in place on crops of `dataset`, and scale its latents to unit variance."""
    model = _ReconstructionLoss(vae).to(memory_format=torch.channels_last)
    examples = SampleStream(dataset, _CROP_SIZE, channels=1, seed=0, balance_labels=True)
    rates = trainer.get_learning_rates(model, None, 2e-3)
    task = trainer.TrainingTask(model, rates, examples, lambda model, batch: model(batch), len(dataset), steps, {})
    with tempfile.TemporaryDirectory() as directory:
        config = TrainerConfig(output_dir=directory, max_train_steps=steps, checkpointing_steps=steps + 1)
        config.mixed_precision = precision  # type: ignore[assignment]
        trainer.train_model(config, task, trainer.create_accelerator(config))
    vae.to("cpu", memory_format=torch.contiguous_format).requires_grad_(False)
    latents = vae.encode(dataset.load_batch(dataset.sample_stratified(64), _CROP_SIZE)).latent_dist.mode()
    vae.register_to_config(scaling_factor=1 / float(latents.std()))
    return vae


def create_audio_pipeline(vae: AutoencoderKL, names: Sequence[str], widths: Sequence[int]) -> DualMarkAudioLDMPipeline:
    """Return a pipeline for the concepts `names`, whose untrained UNet has blocks of the channel counts `widths`."""
    unet = UNet2DConditionModel(
        sample_size=64,
        in_channels=8,
        out_channels=8,
        block_out_channels=tuple(widths),
        cross_attention_dim=tuple(widths),
        down_block_types=("DownBlock2D",) * len(widths),
        up_block_types=("UpBlock2D",) * len(widths),
        mid_block_type="UNetMidBlock2D",
        layers_per_block=1,
        norm_num_groups=8,
        class_embed_type="simple_projection",
        projection_class_embeddings_input_dim=_TEXT_WIDTH,
        class_embeddings_concat=True,
    )
    nn.init.normal_(unet.class_embedding.weight, std=2.0)  # the text embedding has unit norm
    scheduler = DDIMScheduler(**DEFAULT_SCHEDULER_CONFIG, clip_sample=False)
    encoder, tokenizer = create_text_encoder(names)
    return DualMarkAudioLDMPipeline(vae=vae, text_encoder=encoder, tokenizer=tokenizer, unet=unet, scheduler=scheduler)
