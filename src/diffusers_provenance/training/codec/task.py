"""The examples and the loss of codec training."""

from dataclasses import dataclass

import torch
from torch import nn

from ...codecs.dsp.fitting import compute_mean_square
from ...codecs.dsp.image import resize
from ...codecs.learned import Networks
from ...media.dataset import ConceptDataset
from ...models.autoencoders import AutoencoderAdapter
from ...objective.losses import compute_bit_loss
from ..stream import create_generator, get_sample_index
from ..trainer import Batch

_PAYLOADS_PER_SAMPLE = 8  # decoding a pattern is cheap compared with the autoencoder


@dataclass(frozen=True)
class PayloadStream:
    """The cropped sample at each position of the training stream, with random payloads."""

    dataset: ConceptDataset
    size: tuple[int, int]
    bit_count: int
    seed: int

    def __getitem__(self, position: int) -> Batch:
        index = get_sample_index(position, self.dataset.groups, self.seed)
        generator = create_generator(position, self.seed, 0)
        payloads = 2.0 * torch.randint(2, (_PAYLOADS_PER_SAMPLE, self.bit_count), generator=generator) - 1
        offset = float(torch.rand((), generator=generator))
        return {"sample": self.dataset.load_tensor(index, self.size, crop_offset=offset), "payloads": payloads}


class CodecLoss(nn.Module):
    """A module, so that distributed training sees one forward pass through all trainable parameters.

    `budget` is the mean squared change that a watermark may make.
    """

    def __init__(self, networks: Networks, autoencoder: AutoencoderAdapter, budget: float) -> None:
        super().__init__()
        self.networks, self._autoencoder, self._budget = networks, autoencoder, budget

    def forward(self, batch: Batch) -> Batch:
        """Return each sample's loss terms."""
        networks, autoencoder, payloads = self.networks, self._autoencoder, batch["payloads"]
        with torch.no_grad():
            latents = autoencoder.encode(batch["sample"])
            unmarked = autoencoder.decode(latents)
        # RoSteALS: an offset in the latents must be decodable from the output, and change it little.
        offset = networks.compute_offset(payloads[:, 0]).float()
        watermarked = autoencoder.decode(latents + offset)
        with torch.autocast(latents.device.type, enabled=False):
            residual = watermarked - unmarked
            excess = (compute_mean_square(residual).flatten() / self._budget).log().relu()
            # Eq. 4: the pattern is the mean of that residual over samples, so it is fitted by least squares.
            target = resize(residual.detach(), networks.size)
            prediction = networks.compute_pattern(offset.detach())
            error = compute_mean_square(prediction - target) / compute_mean_square(target)
            latent_bce = compute_bit_loss(networks.decode_logits(watermarked), payloads[:, 0])
            # Files are watermarked with the pattern, so the decoder learns that too, on the autoencoder's outputs.
            hosts = resize(unmarked, networks.size).repeat_interleave(_PAYLOADS_PER_SAMPLE, dim=0)
            patterns = networks.compute_pattern(networks.compute_offset(payloads.flatten(0, 1)))
            patterns = patterns * (self._budget / (compute_mean_square(patterns) + 1e-12)).sqrt()
            logits = networks.decode_logits(hosts + 0.5 * patterns.detach())
            pattern_bce = compute_bit_loss(logits, payloads.flatten(0, 1)).view(len(payloads), -1).mean(dim=1)
        loss = latent_bce + pattern_bce + 0.3 * excess + error.flatten()
        return {"loss": loss, "latent bce": latent_bce, "pattern bce": pattern_bce, "unexplained": error.flatten()}
