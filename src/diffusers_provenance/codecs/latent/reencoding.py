"""Decoders that encode an image or audio again and decode the latent echo. Their views are a stored format."""

import json
import math
import threading
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Self, cast, override

import torch
import torch.nn.functional as F
from torch import Tensor
lazy import diffusers

from ...core import ProvenanceError, Record
from ...media.audio.spectrograms import MEL_BAND_COUNT, normalize_loudness
from ...models.audio_autoencoders import MelAutoencoderAdapter
from ...models.autoencoders import AutoencoderAdapter
from ...runtime import CPU
from ..audio_scan import AudioScan
from ..base import LatentDecoder, Scan, select_items
from ..dsp.image import Size, get_area, resize
from ..weight_files import WeightFile
from .echo import AudioLatentEcho, LatentEcho

_MAX_AREA_RATIO = 2.5  # an image of up to this many times the training area may be at its generated size
_MIN_LATENT_SIDE = 4
_MAX_BLANK_RANGE = 1e-5  # above the rounding errors of resampling, and below one 16-bit level
_BAND_FRACTIONS = (1.0, 0.45)  # the search tries all bands, and only the lowest, in case noise masks the others


class _Settings(Record):
    format_version: Literal[1]
    kind: str  # the name of the autoencoder's class
    config: str  # the autoencoder's config, as JSON
    size: tuple[int, int]  # of the training images


class _Components(NamedTuple):
    autoencoder: AutoencoderAdapter
    echo: LatentEcho
    training_area: int


class ReencodingDecoder(LatentDecoder):
    """A decoder with a copy of an autoencoder's encoder, which it loads from `weights` on first use."""

    autoencoder_class: ClassVar[type[AutoencoderAdapter]] = AutoencoderAdapter
    is_slow = True

    def __init__(self, weights: WeightFile) -> None:
        super().__init__(weights)
        self._lock = threading.Lock()
        self._components: dict[torch.device, _Components] = {}

    @classmethod
    def from_autoencoder(cls, model: Any, size: Size, **extra_tensors: Tensor) -> Self:
        """Copy the encoder of the Diffusers autoencoder `model`, for a denoiser that is trained on images of `size`."""
        config = json.dumps({name: value for name, value in model.config.items() if name[0] != "_"}, sort_keys=True)
        settings = _Settings(format_version=1, kind=type(model).__name__, config=config, size=size)
        tensors = {name: tensor.half() for name, tensor in model.state_dict().items() if "decoder." not in name}
        return cls(WeightFile.from_tensors(settings, tensors | extra_tensors))

    @property
    def echo(self) -> LatentEcho:
        """The latent watermark that this decoder detects."""
        return self._load_components(CPU).echo

    @override
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        reference = None if reference is None else self._encode(self._preprocess(reference))
        return self._decode_latents(self._encode(self._preprocess(batch)), reference)

    @abstractmethod
    def _preprocess(self, batch: Tensor) -> Tensor:
        """Convert `batch` to the scale of the training data."""

    def _load_components(self, device: torch.device) -> _Components:
        with self._lock:
            if device not in self._components:
                settings, tensors = self.weights.load(_Settings)
                model_class: Any = getattr(diffusers, settings.kind, None)
                if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
                    raise ProvenanceError(f"Diffusers has no autoencoder called {settings.kind!r}")
                model = model_class.from_config(json.loads(settings.config))  # type: ignore[attr-defined]
                del model.decoder
                echo = AudioLatentEcho(tensors.pop("basis")) if "basis" in tensors else LatentEcho()
                model.load_state_dict(tensors)
                autoencoder = self.autoencoder_class.for_inference(model, device)
                self._components[device] = _Components(autoencoder, echo, math.prod(settings.size))
            return self._components[device]

    def _encode(self, batch: Tensor) -> Tensor:
        """Return the latents, or zeros for an item that is too small or blank, where an encoder would add artifacts."""
        autoencoder = self._load_components(batch.device).autoencoder
        height, width = (side - side % autoencoder.stride for side in batch.shape[-2:])
        if min(height, width) >= _MIN_LATENT_SIDE * autoencoder.stride:
            has_content = (batch - batch[..., :1, :1]).abs().amax(dim=(1, 2, 3), keepdim=True) > _MAX_BLANK_RANGE
            if has_content.any():
                x = batch[..., :height, :width]
                x = x.mean(dim=1, keepdim=True) if autoencoder.channels == 1 else x.expand(-1, 3, -1, -1)
                return autoencoder.encode(x) * has_content
        return batch.new_zeros(len(batch), autoencoder.latent_channels, _MIN_LATENT_SIDE, _MIN_LATENT_SIDE)

    def _decode_latents(self, latents: Tensor, reference: Tensor | None = None) -> Tensor:
        return self._load_components(latents.device).echo.decode_logits(latents, reference=reference)


class ImageLatentDecoder(ReencodingDecoder):
    """Searches a horizontal flip, a rescaling and a crop's offsets. Each alignment costs a pass through the encoder."""

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        resized = self._resize_to_training_area(batch)
        views = [resized.flip(-1)]
        if self._may_be_unscaled(batch) and resized.shape != batch.shape:
            half = self._load_components(batch.device).autoencoder.stride // 2
            views += [resized, batch.flip(-1), batch[..., half:, :], batch[..., half:], batch[..., half:, half:]]
        return torch.stack([self._decode_latents(self._encode(view)) for view in views], dim=1)

    def _preprocess(self, batch: Tensor) -> Tensor:
        return batch if self._may_be_unscaled(batch) else self._resize_to_training_area(batch)

    def _may_be_unscaled(self, batch: Tensor) -> bool:
        return get_area(batch) <= _MAX_AREA_RATIO * self._load_components(batch.device).training_area

    def _resize_to_training_area(self, batch: Tensor) -> Tensor:
        autoencoder, _, training_area = self._load_components(batch.device)
        scale, stride = math.sqrt(training_area / get_area(batch)), autoencoder.stride
        height, width = (min(stride * max(round(scale * side / stride), 1), 4096) for side in batch.shape[-2:])
        return resize(batch, (height, width)).clamp(0, 1)


class MelLatentDecoder(ReencodingDecoder):
    """Searches every frame of a latent at which an excerpt may start, with all bands and with only the lowest."""

    autoencoder_class = MelAutoencoderAdapter

    @classmethod
    def get_echo(cls, model: Any, latents: Tensor, decoders: Sequence[LatentDecoder]) -> AudioLatentEcho:
        """Return the watermark of the one of `decoders` with the encoder of `model`, or else fit one to `latents`."""
        echoes = {item.weights.digest: cast(AudioLatentEcho, item.echo) for item in decoders if isinstance(item, cls)}
        matches = (echo for digest, echo in echoes.items() if cls.from_echo(model, echo).weights.digest == digest)
        return next(matches, None) or AudioLatentEcho.from_latents(latents)

    @classmethod
    def from_echo(cls, model: Any, echo: AudioLatentEcho) -> Self:
        """Copy the encoder of the autoencoder `model`, to detect `echo` in its latents."""
        return cls.from_autoencoder(model, (0, MEL_BAND_COUNT), basis=echo.basis)

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        items = self.scan(batch).search(tuple(range(len(batch))))
        return torch.stack([torch.from_numpy(item.leading_logits) for item in items]).to(batch.device)

    @override
    def scan(self, batch: Tensor) -> Scan:
        batch, (autoencoder, echo, _) = self._preprocess(batch), self._load_components(batch.device)
        encode = cache(lambda indices, start_frame: self._encode(select_items(batch, indices)[:, :, start_frame:]))

        def get_latents(indices: tuple[int, ...], row: int) -> Tensor:
            latents = encode(indices, row // len(_BAND_FRACTIONS))
            return latents[..., : round(_BAND_FRACTIONS[row % len(_BAND_FRACTIONS)] * latents.shape[3])]

        def search(indices: tuple[int, ...]) -> Tensor:
            rows = range(autoencoder.stride * len(_BAND_FRACTIONS))
            return torch.stack([echo.decode_logits(get_latents(indices, row)) for row in rows], dim=1)

        def compute_presence(index: int, payload: Tensor, row: int) -> Tensor:
            presence = echo.compute_presence(get_latents((index,), row), payload)[0]
            padding = row // len(_BAND_FRACTIONS), batch.shape[2]
            return F.pad(presence.repeat_interleave(autoencoder.stride), padding)[: batch.shape[2]]

        logits = echo.decode_logits(get_latents(tuple(range(len(batch))), 0))
        return AudioScan.from_scan(Scan.from_tensors(logits, search), compute_presence)

    def _preprocess(self, batch: Tensor) -> Tensor:
        return normalize_loudness(batch)
