"""Codecs, which embed a payload in images or audio and decode one logit for each of its bits."""

from .audio import AudioCodec
from .audio_scan import AudioAlignments, AudioScan, GuidedSearch
from .base import (
    CODEC_CLASSES,
    Codec,
    Decoder,
    Evidence,
    ImageCodec,
    LatentDecoder,
    Scan,
    TrainableCodec,
    register_codec,
)
from .cepstral import CovarianceDecoder, calibrate_covariance
from .echo import EchoCodec
from .image_scan import ImageScan
from .latent.echo import LatentEcho
from .latent.mapping import load_latent_decoder
from .latent.probe import MelProbeDecoder
from .latent.reencoding import ImageLatentDecoder, MelLatentDecoder
from .learned import CODEC_FILE, LearnedCodec, LearnedMelCodec, load_learned_codec
from .mapping import create_codec
from .polytope import PolytopeCodec
from .ripple import RippleCodec
from .tile import LatentTile, TileDecoder, calibrate_tile
from .weight_files import WeightFile, compute_weight_fingerprint
