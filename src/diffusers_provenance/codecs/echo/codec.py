"""The default image codec, which needs no download and no training."""

from collections.abc import Iterator
from typing import override

from pydantic import Field
from torch import Tensor

from ..base import ImageCodec
from ..image_scan import ImageScan
from . import direct
from .analysis import EchoAnalysis
from .embedding import EchoEmbedder


class EchoCodec(ImageCodec):
    """Adds low-amplitude, shifted copies of an image's detail. Each bit is the sign of one copy.

    The watermark is a filter, not a pattern: a convolutional network can learn it, and a crop does not misalign it.

    Attributes:
        psnr: The distortion budget, in dB.
        thumbnail_psnr: The distortion budget for images with no side longer than 128 pixels, unless they get the
            multi-scale layout.
        cells: The coarse layout downsamples an image to an area of about `cells ** 2`.
        for_autoencoder: Whether the watermark is optimized to survive an autoencoder.
    """

    is_scale_invariant = True

    psnr: float = Field(default=41.0, ge=20, le=60)
    thumbnail_psnr: float = Field(default=37.0, ge=20, le=60)
    cells: int = Field(default=128, ge=32, le=256)
    for_autoencoder: bool = False

    @classmethod
    def from_vae_stride(cls, stride: int) -> EchoCodec:
        """Return a codec that, at 512 pixels or more, survives an autoencoder with the downsampling factor `stride`."""
        return cls(psnr=37.1, cells=min(max(640 // stride, 32), 128), for_autoencoder=True)

    @override
    def embed_payload(self, batch: Tensor, payloads: Tensor, *, strength: float = 1.0) -> Tensor:
        return batch.lerp(self._create_embedder().embed_payload(batch, payloads), strength)

    @override
    def iter_embeddings(self, batch: Tensor, payloads: Tensor) -> Iterator[Tensor]:
        return self._create_embedder().iter_embeddings(batch, payloads)

    @override
    def decode_logits(self, batch: Tensor, *, reference: Tensor | None = None) -> Tensor:
        reference = None if reference is None else direct.downsample(reference, self.cells)
        return direct.get_layout(batch).decode_logits(direct.downsample(batch, self.cells), reference)

    @override
    def search_alignments(self, batch: Tensor) -> Tensor:
        return EchoAnalysis(batch, self.cells).decode_orientations(tuple(range(len(batch))))

    @override
    def scan(self, batch: Tensor) -> ImageScan:
        return EchoAnalysis(batch, self.cells).create_scan()

    def _create_embedder(self) -> EchoEmbedder:
        return EchoEmbedder(self.psnr, self.thumbnail_psnr, self.cells, self.for_autoencoder)
