"""The default audio codec, which needs no download and no training."""

from .codec import RippleCodec
