"""Decodes the latent echo of a spectrogram model through a linear probe, in place of the autoencoder's encoder."""

import math
from collections.abc import Sequence
from typing import Literal, Self, override

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ...core import Record
from ...models.autoencoders import AutoencoderAdapter
from ..audio_scan import AudioScan
from ..base import BIT_COUNT, LatentDecoder, Scan, select_items
from ..dsp.image import blur
from ..dsp.mel import get_band_warps
from ..dsp.regression import fit_ridge
from ..weight_files import WeightFile
from .echo import AudioLatentEcho
from .reencoding import MelLatentDecoder

_BLUR_SIGMA, _KERNEL_RADIUS, _MIN_LATENT_COUNT = 2, 1, 4  # in latents
_RIDGE = 0.01


def _list_factors(step: float, count: int) -> list[float]:
    return [math.exp(step * index) for index in range(-count, count + 1) if index]


# The searched `(tempo, pitch)` factors: the identity, speeds from 0.8 to 1.25, such tempos, and two semitones.
_VIEWS = (
    (1.0, 1.0),
    *((factor, factor) for factor in _list_factors(0.016, 14)),
    *((factor, 1.0) for factor in _list_factors(0.07, 3)),
    *((1.0, factor) for factor in _list_factors(0.0193, 6)),
)
_PITCH_FACTORS = tuple(pitch for _, pitch in _VIEWS)


class _Settings(Record):
    format_version: Literal[3]
    kind: Literal["mel-probe"]
    autoencoder: str  # its fingerprint
    stride: int = Field(ge=1, le=32)


def _remove_level(mels: Tensor, stride: int) -> Tensor:
    return F.hardshrink(mels - blur(mels, _BLUR_SIGMA * stride), 1e-4)  # exact zeros in silence


def _fit_kernel(autoencoder: AutoencoderAdapter, echo: AudioLatentEcho, latents: Tensor) -> Tensor:
    """Regress the principal components of watermarked latents on their decoded spectrograms."""
    signs = torch.randn(len(latents), BIT_COUNT, generator=torch.Generator().manual_seed(0)).sign()
    marked, stride = echo.embed_payload(latents, signs.to(latents)), autoencoder.stride
    mels, size = torch.cat([autoencoder.decode(item[None]) for item in marked]), (2 * _KERNEL_RADIUS + 1) * stride
    components = echo.project(marked)
    patches = F.unfold(_remove_level(mels, stride), size, stride=stride, padding=_KERNEL_RADIUS * stride)
    targets = (components - blur(components, _BLUR_SIGMA)).flatten(2)
    return fit_ridge(patches.mT.flatten(0, 1), targets.mT.flatten(0, 1), _RIDGE).reshape(-1, 1, size, size)


class MelProbeDecoder(LatentDecoder):
    """Predicts the latents' principal components with one convolution, and searches tempo, speed and pitch.

    Attributes:
        echo: The latent watermark that this decoder detects.

    Raises:
        ProvenanceError: If `weights` is not this decoder's, or has a later format version.
    """

    kind: Literal["mel-probe"] = "mel-probe"

    def __init__(self, weights: WeightFile) -> None:
        super().__init__(weights)
        self._settings, tensors = weights.load(_Settings)
        self.echo, self._kernel = AudioLatentEcho(tensors["basis"]), tensors["kernel"]
        self._component_echo = AudioLatentEcho(torch.eye(len(self._kernel)))

    @classmethod
    @torch.no_grad()
    def get_or_create(cls, autoencoder: AutoencoderAdapter, latents: Tensor, decoders: Sequence[LatentDecoder]) -> Self:
        """Return the one of `decoders` for `autoencoder`, or a new one that is fitted to `latents`.

        Further training thus embeds the same watermark, also if `decoders` has it as a `MelLatentDecoder`.
        """
        for decoder in decoders:
            if isinstance(decoder, cls) and decoder._settings.autoencoder == autoencoder.fingerprint:
                return decoder
        echo = MelLatentDecoder.get_echo(autoencoder.model, latents, decoders)
        settings = _Settings(
            format_version=3, kind=cls.kind, autoencoder=autoencoder.fingerprint, stride=autoencoder.stride
        )
        tensors = {"basis": echo.basis, "kernel": _fit_kernel(autoencoder, echo, latents)}
        return cls(WeightFile.from_tensors(settings, tensors))

    @override
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        reference = None if reference is None else self._predict_components(self._extract_detail(reference))
        return self._component_echo.decode_logits(
            self._predict_components(self._extract_detail(batch)), reference=reference
        )

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        return self._decode_views(self._extract_detail(batch))

    @override
    def scan(self, batch: Tensor) -> AudioScan:
        detail = self._extract_detail(batch)

        def compute_presence(index: int, payload: Tensor, row: int) -> Tensor:
            components = self._predict_components(self._invert_edit(detail[index, None], row))
            presence = self._component_echo.compute_presence(components, payload)
            return F.interpolate(presence[None], batch.shape[2])[0, 0]

        logits = self._component_echo.decode_logits(self._predict_components(detail))
        scan = Scan.from_tensors(logits, lambda indices: self._decode_views(select_items(detail, indices)))
        return AudioScan.from_scan(scan, compute_presence)

    def _decode_views(self, detail: Tensor) -> Tensor:
        rows = range(self._settings.stride - 1 + len(_VIEWS))
        views = [self._predict_components(self._invert_edit(detail, row)) for row in rows]
        length = max(view.shape[2] for view in views)
        components = torch.stack([F.pad(view, (0, 0, 0, length - view.shape[2])) for view in views], dim=1)
        return torch.stack([self._component_echo.decode_logits(item) for item in components])

    def _extract_detail(self, batch: Tensor) -> Tensor:
        stride = self._settings.stride
        missing_count = max(_MIN_LATENT_COUNT * stride - batch.shape[2], 0)
        return F.pad(_remove_level(batch, stride), (0, 0, 0, missing_count))

    def _invert_edit(self, detail: Tensor, row: int) -> Tensor:
        """The first rows are the frames of a latent at which an excerpt may start, and the rest are the other views."""
        if row < self._settings.stride:
            return detail[:, :, row:]
        view = row - self._settings.stride + 1
        warped = detail @ get_band_warps.get_on_device(detail, _PITCH_FACTORS)[view]
        return F.interpolate(warped, (round(detail.shape[2] * _VIEWS[view][0]), detail.shape[3]), mode="bilinear")

    def _predict_components(self, detail: Tensor) -> Tensor:
        stride = self._settings.stride
        return F.conv2d(detail, self._kernel.to(detail), stride=stride, padding=_KERNEL_RADIUS * stride)
