"""What the transformers on the latents of a waveform share. Their samples and latents have one axis, time."""

import math
from collections.abc import Sequence
from typing import ClassVar, override

from torch import Tensor, nn

from ...core import ProvenanceError
from ...media.audio.blocks import FRAMES_PER_SECOND
from ...media.dataset import ConceptDataset
from ...media.dataset.waveforms import WaveformDataset
from ..audio_autoencoders import WaveformAutoencoderAdapter
from .base import Backbone


class WaveformBackbone(Backbone):
    """A text-to-audio transformer. A sample is `(channels, samples)`, and its latents are `(channels, frames)`.

    The head is the last block and the output layers. A LoRA adapts the linear layers of the blocks and of the head.

    Attributes:
        blocks_name: The attribute of the transformer that lists its blocks.
        output_names: The modules after the last block.
    """

    autoencoder_class = WaveformAutoencoderAdapter
    autoencoder: WaveformAutoencoderAdapter
    blocks_name: ClassVar[str]
    output_names: ClassVar[tuple[str, ...]]

    def check_channel_count(self, channel_count: int) -> None:
        """Raise `ProvenanceError` unless the transformer's `channel_count` is that of the autoencoder's latents."""
        if channel_count != (expected := self.autoencoder.latent_channels):
            raise ProvenanceError(f"the transformer must take {expected} latent channels, got {channel_count}")

    @override
    def convert_dataset(self, dataset: ConceptDataset) -> ConceptDataset:
        return WaveformDataset.from_dataset(dataset, self.autoencoder.sampling_rate)

    @override
    def set_resolution(self, resolution: int) -> None:
        """Set the length, in hundredths of a second. It is rounded up to a whole latent frame."""
        self.pipeline.set_sample_size(math.ceil(resolution * self.autoencoder.frame_rate / FRAMES_PER_SECOND))

    @override
    def simulate_output_file(self, latents: Tensor) -> Tensor:
        return self.autoencoder.decode_log_mel(latents)

    @override
    def unpack_features(self, features: Tensor, latent_size: Sequence[int]) -> Tensor:
        """Return `(batch, channels, tokens, 1)`, without the tokens that precede those of the latents."""
        return features[:, -math.ceil(latent_size[0] / self.size_multiple) :].mT[..., None]

    @property
    @override
    def head_prefixes(self) -> tuple[str, ...]:
        last_index = len(getattr(self.denoiser, self.blocks_name)) - 1
        return f"{self.blocks_name}.{last_index}.", *(f"{name}." for name in self.output_names)

    @property
    @override
    def block_modules(self) -> list[str]:
        return self._list_linear_layers((f"{self.blocks_name}.",))

    @property
    @override
    def lora_target_modules(self) -> list[str]:
        return self._list_linear_layers((f"{self.blocks_name}.", *self.head_prefixes))

    def _list_linear_layers(self, prefixes: tuple[str, ...]) -> list[str]:
        modules = self.denoiser.named_modules()
        return [name for name, module in modules if isinstance(module, nn.Linear) and f"{name}.".startswith(prefixes)]
