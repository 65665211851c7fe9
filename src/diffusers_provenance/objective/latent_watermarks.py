"""How the watermark in an autoencoder's latents is set up, for each modality."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from ..codecs import (
    CovarianceDecoder,
    ImageLatentDecoder,
    LatentDecoder,
    LatentEcho,
    LatentTile,
    MelLatentDecoder,
    MelProbeDecoder,
    TileDecoder,
    TrainableCodec,
    calibrate_covariance,
    calibrate_tile,
)
from ..models.audio_autoencoders import WaveformAutoencoderAdapter, create_audio_autoencoder
from ..models.autoencoders import AutoencoderAdapter

type Layout = Literal["tile", "centered-tile", "echo"]
type _Calibration = tuple[TrainableCodec, LatentDecoder]


class LatentWatermark(NamedTuple):
    """The modality-specific parts of a latent watermark.

    Attributes:
        create_autoencoder: Wraps the model's autoencoder in its adapter.
        calibrate: Maps an autoencoder, some training latents, the registry's decoders and the layout to the codec
            that training uses and the decoder that attribution needs.
    """

    create_autoencoder: Callable[..., AutoencoderAdapter]
    calibrate: Callable[[AutoencoderAdapter, Tensor, Sequence[LatentDecoder], Layout], _Calibration]


def _calibrate_image(
    autoencoder: AutoencoderAdapter, latents: Tensor, _: Sequence[LatentDecoder], layout: Layout
) -> _Calibration:
    height, width = (side * autoencoder.stride for side in latents.shape[-2:])
    if layout == "echo":
        return LatentEcho(), ImageLatentDecoder.from_autoencoder(autoencoder.model, (height, width))
    decoder = TileDecoder.from_stride(autoencoder.stride)
    patterns = calibrate_tile(autoencoder, decoder, height * width).to(latents.device)
    return LatentTile(patterns, is_centered=layout == "centered-tile"), decoder


def _calibrate_audio(
    autoencoder: AutoencoderAdapter, latents: Tensor, existing: Sequence[LatentDecoder], layout: Layout
) -> _Calibration:
    if isinstance(autoencoder, WaveformAutoencoderAdapter):
        return calibrate_covariance(autoencoder, latents.device), CovarianceDecoder.create()
    if layout == "echo":
        echo = MelLatentDecoder.get_echo(autoencoder.model, latents, existing)
        return echo, MelLatentDecoder.from_echo(autoencoder.model, echo)
    # A UNet is invariant to shifts along the bands, so it learns an echo far faster than a covariance.
    decoder = MelProbeDecoder.get_or_create(autoencoder, latents, existing)
    return decoder.echo, decoder


LATENT_WATERMARKS = {
    "image": LatentWatermark(AutoencoderAdapter, _calibrate_image),
    "audio": LatentWatermark(create_audio_autoencoder, _calibrate_audio),
}
