"""The echo codec, with a fine layout for thumbnails, and a coarse layout that files repeat at several scales."""

from .codec import EchoCodec
