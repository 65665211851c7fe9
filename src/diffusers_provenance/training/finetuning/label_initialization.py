"""Initialises the weights of a UNet's new class labels from the data, so that a label selects content at once.

The diffusion loss contains little information about a label, so from zero these weights need very many examples.
The deep features of a pretrained UNet already separate the concepts, and adding a concept's mean offset to them
steers a sample towards it. Classifier-free guidance amplifies that effect.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import batched

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...core import track_progress
from ...media.dataset import ConceptDataset
from ...models.backbones.unet import UNet2DBackbone, get_deep_resnets
from ...models.schedules import create_schedule
from ..distributed import broadcast_tensors, propagate_errors

_MAX_EXAMPLES_PER_LABEL, _MIN_EXAMPLES_PER_LABEL, _MAX_EXAMPLE_COUNT = 32, 4, 4096
_MIN_SIGNAL_FRACTION, _MAX_SIGNAL_FRACTION = 0.2, 0.99


def initialize_labels(
    backbone: UNet2DBackbone, dataset: ConceptDataset, labels: list[int], batch_size: int, accelerator: Accelerator
) -> None:
    """Set the weights of the units that `backbone.add_labels` added, to the same values on every rank.

    Args:
        backbone: The model, before training.
        dataset: The training data.
        labels: The class label of each of `dataset.combinations`.
        batch_size: The number of examples in a forward pass.
        accelerator: The run's process group.
    """
    offsets = {}
    with propagate_errors(accelerator):
        if accelerator.is_main_process:
            backbone.denoiser.eval()
            offsets = _measure_offsets(backbone, dataset, labels, batch_size)
    backbone.fit_label_biases(labels, broadcast_tensors(accelerator, offsets))


@torch.no_grad()
def _measure_offsets(
    backbone: UNet2DBackbone, dataset: ConceptDataset, label_indices: list[int], batch_size: int
) -> dict[str, Tensor]:
    """Return each label's mean activations in the deep residual blocks, relative to the mean of all labels."""
    denoiser, groups, generator = backbone.denoiser, dataset.groups, torch.Generator().manual_seed(0)
    affordable_count = max(_MAX_EXAMPLE_COUNT // len(groups), _MIN_EXAMPLES_PER_LABEL)
    round_count = min(_MAX_EXAMPLES_PER_LABEL, affordable_count, max(map(len, groups)))
    schedule = create_schedule(backbone.pipeline.scheduler, uniform_timesteps=True)
    timesteps = schedule.sample_timesteps(torch.arange(1000) / 1000).to(denoiser.device)
    fractions = schedule.get_signal_fraction(timesteps)
    timesteps = timesteps[(fractions >= _MIN_SIGNAL_FRACTION) & (fractions <= _MAX_SIGNAL_FRACTION)]
    examples = np.stack([np.resize(np.random.default_rng(0).permutation(group), round_count) for group in groups])
    activations = defaultdict[str, list[Tensor]](list)

    def record_activations(name: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        activations[name].append(output.float().mean(dim=(2, 3)).cpu())

    with ExitStack() as hooks:
        for name, resnet in get_deep_resnets(denoiser).items():
            if resnet.time_embedding_norm == "default":  # otherwise the label does not add a bias to `conv1`
                hooks.enter_context(resnet.conv1.register_forward_hook(partial(record_activations, name)))
        # All labels share a round's noise and timestep, which then cancel in their differences.
        for round_index in track_progress(range(round_count), "Initialising the labels"):
            timestep = timesteps[(2 * round_index + 1) * len(timesteps) // (2 * round_count)]
            noise = torch.randn(backbone.latent_shape, generator=generator).to(denoiser.device)
            for rows in map(list, batched(range(len(groups)), batch_size, strict=False)):
                images = dataset.load_batch(examples[rows, round_index].tolist(), backbone.size, backbone.channels)
                latents = backbone.latent_transform.encode(images.to(denoiser.device))
                batch_timesteps = timestep.expand(len(rows))
                labels = torch.tensor([label_indices[row] for row in rows], device=denoiser.device)
                noisy = schedule.add_noise(latents, noise, batch_timesteps)
                backbone.run_denoiser(denoiser, noisy, batch_timesteps, backbone.encode_labels(labels))
    means = {name: torch.cat(x).unflatten(0, (round_count, -1)).mean(dim=0) for name, x in activations.items()}
    return {name: values - values.mean(dim=0) for name, values in means.items()}
