"""The learned codecs of ProMark and DualMark, which `train_codec.py` fits to an autoencoder."""

from .codecs import CODEC_FILE, LearnedCodec, LearnedMelCodec, NetworkCodec, load_learned_codec
from .networks import ImageNetworks, ImageShape, MelNetworks, MelShape, Networks
