"""What codec training does differently for each modality."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...codecs import learned
from ...codecs.audio import PERIOD
from ...codecs.dsp.fitting import psnr_to_mse
from ...core import ProvenanceError
from ...media.audio.spectrograms import MEL_BAND_COUNT
from ...models.autoencoders import AutoencoderAdapter

_MEL_DISTORTION_BUDGET = 0.15**2  # 1.3 dB RMS


class CodecSetup(NamedTuple):
    """An untrained codec.

    Attributes:
        networks: The modules to train.
        size: The size of a training sample.
        distortion_budget: The mean squared change that a watermark may make.
        create_codec: Builds the codec from the trained `networks`.
        report_size: The side to which the report scales files, if any.
        checks_unfitted_watermark: Whether the report must also test the watermark without per-file optimisation.
        advice: The flags to change if training fails.
    """

    networks: learned.Networks
    size: tuple[int, int]
    distortion_budget: float
    create_codec: Callable[[], learned.LearnedCodec | learned.LearnedMelCodec]
    report_size: int | None = None
    checks_unfitted_watermark: bool = False
    advice: str = "raise --max_train_steps"


def _create_image_setup(autoencoder: AutoencoderAdapter, resolution: int, psnr: float) -> CodecSetup:
    channels, stride = autoencoder.latent_channels, autoencoder.stride
    if resolution % stride or autoencoder.channels != 3:
        raise ProvenanceError(f"the autoencoder must take RGB images, at a --resolution that {stride} divides")
    shape = learned.ImageShape(format_version=1, latent_channels=channels, latent_side=resolution // stride)
    networks, advice = learned.ImageNetworks(shape), "raise --max_train_steps or --resolution, or lower --psnr"
    create_codec = partial(learned.LearnedCodec.from_networks, networks, psnr=psnr)
    return CodecSetup(networks, (resolution, resolution), psnr_to_mse(psnr), create_codec, resolution, True, advice)


def _create_audio_setup(autoencoder: AutoencoderAdapter, resolution: int, psnr: float) -> CodecSetup:
    channels, stride = autoencoder.latent_channels, autoencoder.stride
    if autoencoder.channels != 1 or MEL_BAND_COUNT % stride:
        raise ProvenanceError("an autoencoder for audio must take a spectrogram, which has one channel")
    networks = learned.MelNetworks(learned.MelShape(format_version=1, latent_channels=channels, stride=stride))
    create_codec = partial(learned.LearnedMelCodec.from_networks, networks)
    return CodecSetup(networks, (PERIOD, MEL_BAND_COUNT), _MEL_DISTORTION_BUDGET, create_codec)


SETUP_FACTORIES = {"image": _create_image_setup, "audio": _create_audio_setup}
