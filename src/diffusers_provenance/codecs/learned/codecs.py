"""Codecs with a fixed pattern for each payload, which is learned through an autoencoder, and a learned decoder."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, override

import torch
import torch.nn.functional as F
from pydantic import Field, JsonValue, PrivateAttr, RootModel
from torch import Tensor

from ...core import Digest, ProvenanceError, read_record, write_file
from ...runtime import CPU
from ..audio import PERIOD, AudioCodec
from ..audio_scan import AudioScan
from ..base import Codec, ImageCodec, Scan, parse_codec
from ..dsp import fitting
from ..dsp.image import resize
from ..dsp.mel import extract_features
from ..weight_files import WeightFile
from .networks import ImageNetworks, ImageShape, MelNetworks, MelShape, Networks

CODEC_FILE = "codec.json"


class NetworkCodec(Codec):
    """A codec whose networks are in the weight file with the digest `weights`. It contains no secret."""

    shape_class: ClassVar[type[Any]]
    networks_class: ClassVar[type[ImageNetworks | MelNetworks]]

    weights: Digest

    _weight_file: WeightFile = PrivateAttr()
    _replicas: dict[torch.device, Networks] = PrivateAttr()

    @classmethod
    def from_networks(cls, networks: Networks, **fields: Any) -> Self:
        """Create a codec from a copy of the trained `networks`."""
        weight_file = WeightFile.from_tensors(networks.shape, networks.state_dict())
        codec = cls(weights=weight_file.digest, **fields)
        codec.load_weights(lambda _: weight_file)
        return codec

    def save(self, directory: Path) -> None:
        """Write `codec.json` and the weight file, for `load_learned_codec`."""
        self._weight_file.save(directory)
        write_file(directory / CODEC_FILE, self.model_dump_json(indent=1).encode())

    @property
    @override
    def weight_files(self) -> list[WeightFile]:
        return [self._weight_file]

    @override
    def load_weights(self, get_file: Callable[[str], WeightFile]) -> None:
        self._weight_file = get_file(self.weights)
        shape, tensors = self._weight_file.load(self.shape_class)
        with torch.random.fork_rng([]):  # loading a registry must not advance the caller's random generator
            self._replicas = {CPU: self.networks_class(shape).requires_grad_(False)}
        try:
            self._replicas[CPU].load_state_dict(tensors)
        except RuntimeError as error:
            raise ProvenanceError(f"the codec's weights do not fit its networks: {error}") from None

    @override
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        return self._get_networks(batch).decode_logits(batch, reference=reference)

    def _get_networks(self, x: Tensor) -> Networks:
        """Return the replica on the device of `x`. Threads may use several devices concurrently."""
        if x.device not in self._replicas:
            with torch.inference_mode(False):
                self._replicas[x.device] = copy.deepcopy(self._replicas[CPU]).to(x.device)
        return self._replicas[x.device]

    def _compute_template(self, payloads: Tensor) -> Tensor:
        networks = self._get_networks(payloads)
        return networks.compute_pattern(networks.compute_offset(payloads))


class LearnedCodec(NetworkCodec, ImageCodec):
    """ProMark's codec. The pattern is scaled to the entire image, so it survives resizing but not cropping."""

    shape_class, networks_class = ImageShape, ImageNetworks

    psnr: float = Field(default=40.0, ge=20, le=60)

    @override
    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        return batch.lerp(next(self.iter_embeddings(batch, payloads)), strength)

    @override
    def iter_embeddings(self, batch: Tensor, payloads: Tensor) -> Iterator[Tensor]:
        keep_grey = partial(fitting.remove_chroma, is_grey=fitting.find_grey_items(batch))
        residual = keep_grey(self._compute_template(payloads))[:, : batch.shape[1]]
        residual = residual * fitting.compute_gain(residual, 2 * fitting.psnr_to_mse(self.psnr))
        yield fitting.add_residual(batch, residual, self.psnr)
        grid = resize(batch, self._get_networks(batch).size)
        for psnr in (self.psnr, fitting.get_min_psnr(self.psnr)):
            residual = fitting.optimize_residual(
                residual, payloads, lambda x: self.decode_logits(grid + x), keep_grey, psnr
            )
            yield fitting.add_residual(batch, residual, psnr)

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        grid = resize(batch, self._get_networks(batch).size)
        views = torch.stack([view.rot90(turns, (2, 3)) for view in (grid, grid.flip(-1)) for turns in range(4)], dim=1)
        return self.decode_logits(views.flatten(0, 1)).unflatten(0, views.shape[:2])


class LearnedMelCodec(NetworkCodec, AudioCodec):
    """DualMark's codec. Its alignment `i` is for audio that starts at frame `i` of the period."""

    shape_class, networks_class = MelShape, MelNetworks

    @override
    def compute_pattern(self, payloads: Tensor, frame_count: int, start_frame: int) -> Tensor:
        period = self._compute_template(payloads)
        return (period * fitting.compute_gain(period, 1))[:, :, (start_frame + torch.arange(frame_count)) % PERIOD]

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        networks = self._get_networks(batch)
        stride = networks.shape.stride
        padded = (F.pad(batch, (0, 0, shift, 0), mode="replicate") for shift in range(stride))
        offsets = torch.stack([networks.estimate_offset(view) for view in padded], dim=1)
        offsets = torch.cat([offsets.roll(shift, 3) for shift in range(PERIOD // stride)], dim=1)
        return networks.decode_offset(offsets.flatten(0, 1)).unflatten(0, offsets.shape[:2])

    @override
    def scan(self, batch: Tensor) -> Scan:
        def compute_presence(index: int, payload: Tensor, row: int) -> Tensor:
            pattern = self.compute_pattern(payload, batch.shape[2], row)
            return (extract_features(batch[index, None]) * pattern).sum(dim=-1)[0, 0]

        return AudioScan.from_scan(super().scan(batch), compute_presence)


def load_learned_codec(directory: Path) -> NetworkCodec:
    """Load the codec that `NetworkCodec.save` wrote into `directory`."""
    path = directory / CODEC_FILE
    codec = parse_codec(read_record(RootModel[dict[str, JsonValue]], path).root, path)
    if not isinstance(codec, NetworkCodec):
        raise ProvenanceError(f"{path} must describe a learned codec, got {codec.name!r}")
    codec.load_weights(partial(WeightFile.from_directory, directory))
    return codec
