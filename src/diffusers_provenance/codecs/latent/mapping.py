"""Selects the class of a registry's stored latent decoder."""

from ..base import LatentDecoder
from ..cepstral import CovarianceDecoder
from ..tile import TileDecoder
from ..weight_files import WeightFile
from .probe import MelProbeDecoder
from .reencoding import ImageLatentDecoder, MelLatentDecoder

REENCODING_DECODER_CLASSES = {"image": ImageLatentDecoder, "audio": MelLatentDecoder}
_DECODER_CLASSES: dict[str, type[LatentDecoder]] = {
    TileDecoder.kind: TileDecoder,
    CovarianceDecoder.kind: CovarianceDecoder,
    MelProbeDecoder.kind: MelProbeDecoder,
}


def load_latent_decoder(modality: str, weights: WeightFile) -> LatentDecoder:
    """Return the decoder that `weights` stores. Any other `kind` is the name of an autoencoder's class."""
    kind = str(weights.read_settings().get("kind"))
    return _DECODER_CLASSES.get(kind, REENCODING_DECODER_CLASSES[modality])(weights)
