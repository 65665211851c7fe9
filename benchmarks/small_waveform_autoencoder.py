"""Builds an `AutoencoderOobleck` with Stable Audio's latents: stereo, 44.1 kHz, 64 channels and a stride of 2,048.

python benchmarks/small_waveform_autoencoder.py AUDIO OUTPUT_DIRECTORY

A CPU cannot train such a network from scratch, so its weights are set to a channel vocoder. The encoder is a bank of
Gabor filters, followed by a small network that all 64 bands share, which is trained on AUDIO to return the fourth root
of the band's amplitude. The decoder modulates a comb of sinusoids with those amplitudes.
"""

import argparse
import math
from pathlib import Path

import soundfile
import soxr
import torch
import torch.nn.functional as F
from diffusers import AutoencoderOobleck
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckEncoderBlock, Snake1d
from torch import Tensor, nn
from torch.nn.utils import weight_norm
from tqdm import trange

from diffusers_provenance.media.audio.spectrograms import SAMPLING_RATE, WINDOW_LENGTH, get_band_centres

RATE, HOP, PHASE_COUNT = 44_100, 1024, 32  # two layers with a stride of `PHASE_COUNT` make one filter bank
BAND_COUNT, BAND_WIDTH, FILTERS_PER_BAND = 64, 8, 4  # in channels
ROOT_MEAN, ROOT_STD, SQUARE_GAIN = 0.8, 0.2, 100.0


def load_clips(directory: str) -> Tensor:
    """Return mono clips of equal length, with their peaks at half of full scale."""
    paths = sorted(Path(directory).glob("*/*"))
    clips = [soxr.resample(*soundfile.read(path, dtype="float32"), RATE) for path in paths]
    length = min(map(len, clips))
    samples = torch.stack([torch.from_numpy(clip[:length]) for clip in clips])
    return 0.5 * samples / samples.abs().amax(dim=1, keepdim=True)


def compute_filter_banks() -> tuple[Tensor, Tensor]:
    """Return the analysis filters `(bands, FILTERS_PER_BAND, 2 * HOP)`, and the synthesis atoms `(bands, 2 * HOP)`."""
    centres = get_band_centres()[:, None] * SAMPLING_RATE / WINDOW_LENGTH
    spacings, seconds = torch.gradient(centres, dim=0)[0], (torch.arange(2 * HOP) + 0.5 - HOP) / RATE
    window = torch.hann_window(2 * HOP)
    # Two Gabor functions for each band, which are consecutive in time.
    envelopes = [(-(((seconds + offset) * spacings * 1.5) ** 2)).exp() * window for offset in (-0.004, 0.004)]
    phases = 2 * math.pi * centres * seconds
    analysis = torch.stack([envelope * wave for envelope in envelopes for wave in (phases.cos(), phases.sin())], dim=1)
    harmonics = torch.arange(1, 186) * RATE / HOP
    comb = (2 * math.pi * (harmonics[:, None] * seconds + torch.rand(len(harmonics), 1))).cos()
    return analysis, (1 - (harmonics - centres).abs() / spacings).clamp(min=0) @ comb * window


def apply_filters(clips: Tensor, analysis: Tensor) -> Tensor:
    """Return `(clips, bands, FILTERS_PER_BAND, frames)`."""
    frames = F.pad(clips, (HOP // 2, HOP // 2)).unfold(1, 2 * HOP, HOP)
    return torch.einsum("nft,bct->nbcf", frames, analysis)


def fit_compressor(coefficients: Tensor, step_count: int) -> nn.Sequential:
    """Train the layers that map one band's `(FILTERS_PER_BAND, frames)` to its latent channel."""
    block = OobleckEncoderBlock(BAND_WIDTH, BAND_WIDTH, stride=2)
    network = nn.Sequential(block, Snake1d(BAND_WIDTH), weight_norm(nn.Conv1d(BAND_WIDTH, 1, 3, padding=1)))
    for snake in (module for module in network.modules() if isinstance(module, Snake1d)):
        snake.alpha.data.uniform_(-1, 1.5)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-2, betas=(0.9, 0.99), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(i / 50, 1.5 * (1 - i / step_count), 1))
    excerpts = coefficients.flatten(0, 1).unfold(2, 32, 32).transpose(1, 2).flatten(0, 1)
    for _ in (progress := trange(step_count, mininterval=30)):
        inputs = excerpts[torch.randint(len(excerpts), (64,))]
        roots = F.avg_pool1d(inputs.square().mean(dim=1, keepdim=True), 2) ** (1 / 8)
        outputs = network(F.pad(inputs, (0, 0, 0, BAND_WIDTH - FILTERS_PER_BAND)))
        (loss := F.l1_loss(outputs, (roots - ROOT_MEAN) / ROOT_STD)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    return network


def set_weight(convolution: nn.Module, weight: Tensor) -> None:
    """Set a convolution with weight normalisation to `weight`, padded with zeros."""
    direction = torch.zeros_like(convolution.weight_v)
    direction[tuple(map(slice, weight.shape))] = weight
    norms = direction.norm(dim=(1, 2), keepdim=True)
    convolution.weight_v.copy_(direction + (norms == 0))
    convolution.weight_g.copy_(norms)


def copy_to_bands(source: nn.Module, target: nn.Module) -> None:
    """Make `target` apply `source` to each band's channels."""
    for small, large in zip(source.modules(), target.modules(), strict=True):
        if isinstance(small, Snake1d):
            large.load_state_dict({name: x.tile(1, BAND_COUNT, 1) for name, x in small.state_dict().items()})
        elif isinstance(small, nn.Conv1d):
            weight = small.weight_g * F.normalize(small.weight_v, dim=(1, 2))
            set_weight(large, torch.kron(torch.eye(BAND_COUNT)[..., None], weight))
            large.bias[: BAND_COUNT * len(small.bias)] = small.bias.tile(BAND_COUNT)


@torch.no_grad()
def create_autoencoder(analysis: Tensor, compressor: nn.Module, synthesis: Tensor) -> AutoencoderOobleck:
    """Return the autoencoder that applies these parts. All of its other layers are the identity."""
    ratios = [PHASE_COUNT, HOP // PHASE_COUNT, 2]
    vae = AutoencoderOobleck(downsampling_ratios=ratios, channel_multiples=[1, 4, 4], decoder_channels=BAND_COUNT)
    for name, parameter in vae.named_parameters():
        if name.endswith(("weight_g", "bias", "beta")):
            parameter.fill_(30 if name.endswith("beta") else 0)
    encoder, decoder, bands = vae.encoder, vae.decoder, torch.eye(BAND_COUNT)[..., None]
    impulse, phases = F.pad(torch.ones(1), (3, 3)), F.pad(torch.eye(PHASE_COUNT), [PHASE_COUNT // 2] * 2)[:, None]
    set_weight(encoder.conv1, impulse.expand(1, 2, -1) / 2)
    set_weight(encoder.block[0].conv1, phases)
    filters = F.pad(analysis, (0, 0, 0, BAND_WIDTH - FILTERS_PER_BAND)).flatten(0, 1)
    set_weight(encoder.block[1].conv1, filters.unflatten(1, (-1, PHASE_COUNT)).mT)
    copy_to_bands(compressor, nn.Sequential(encoder.block[2], encoder.snake1, encoder.conv2))
    encoder.conv2.bias[BAND_COUNT:] = -4  # a narrow posterior
    set_weight(decoder.conv1, ROOT_STD * bands * impulse)
    decoder.conv1.bias[:BAND_COUNT] = ROOT_MEAN
    for block in decoder.block[:2]:  # for small arguments, these two Snake activations square their inputs
        block.snake1.alpha.fill_(math.log(0.1))
        block.snake1.beta.fill_(math.log(0.01 / SQUARE_GAIN))
    set_weight(decoder.block[0].conv_t1, bands * torch.tensor([0.25, 0.75, 0.75, 0.25]) / SQUARE_GAIN)
    set_weight(decoder.block[1].conv_t1, synthesis.unflatten(1, (-1, PHASE_COUNT)).mT / SQUARE_GAIN)
    set_weight(decoder.block[2].conv_t1, phases)
    set_weight(decoder.conv2, impulse.expand(2, 1, -1))
    return vae


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio")
    parser.add_argument("output_directory")
    parser.add_argument("--steps", type=int, default=4000)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    clips, (analysis, synthesis) = load_clips(arguments.audio)[:, : 2 * RATE], compute_filter_banks()
    analysis /= apply_filters(clips, analysis).square().mean(dim=(0, 2, 3)).sqrt()[:, None, None]
    comb = synthesis.sum(dim=0).view(2, HOP).sum(dim=0).tile(1, 8)
    synthesis /= apply_filters(comb, analysis)[0, :, :, 4].square().mean(dim=1, keepdim=True).sqrt()
    compressor = fit_compressor(apply_filters(clips, analysis), arguments.steps)
    create_autoencoder(analysis, compressor, synthesis).save_pretrained(arguments.output_directory)


if __name__ == "__main__":
    main()
