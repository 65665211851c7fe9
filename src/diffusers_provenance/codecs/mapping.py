"""The built-in codecs, and the selection of a new registry's codec."""

import json
from pathlib import Path

from ..core import PathLike, ProvenanceError, format_items
from ..hub import resolve_directory
from .base import CODEC_CLASSES, Codec, register_codec
from .echo import EchoCodec
from .learned import CODEC_FILE, LearnedCodec, LearnedMelCodec, NetworkCodec, load_learned_codec
from .polytope import PolytopeCodec
from .ripple import RippleCodec

register_codec("echo", EchoCodec)
register_codec("polytope", PolytopeCodec)
register_codec("ripple", RippleCodec)
register_codec("learned", LearnedCodec)
register_codec("learned-mel", LearnedMelCodec)

_DEFAULT_CODEC_NAMES = {"image": "echo", "audio": "ripple"}


def _read_vae_stride(vae: PathLike) -> int:
    """Return the downsampling factor, from the config of an autoencoder or of a pipeline's autoencoder."""
    names = ["vae/config.json", "vqvae/config.json", "config.json"]
    directory = resolve_directory(vae, names)
    try:
        config = json.loads(next(directory / name for name in names if (directory / name).is_file()).read_bytes())
        if "temperal_downsample" in config:  # Qwen-Image's; the spelling is Diffusers'
            return int(2 ** len(config["temperal_downsample"]))
        if config["latent_channels"]:
            return int(2 ** (len(config.get("encoder_block_out_channels") or config["block_out_channels"]) - 1))
    except StopIteration, ValueError, KeyError, TypeError:
        pass
    raise ProvenanceError(f"{vae} is not a Diffusers KL or VQ autoencoder, nor a pipeline with one")


def create_codec(modality: str, codec: PathLike | Codec | None, vae: PathLike | None) -> Codec:
    """Resolve the arguments of `Registry.create` to a codec."""
    if modality not in _DEFAULT_CODEC_NAMES:
        raise ProvenanceError(f"the modality must be 'image' or 'audio', got {modality!r}")
    codec = codec or _DEFAULT_CODEC_NAMES[modality]
    # A name alone cannot select a codec that needs trained weights.
    names = [name for name, cls in CODEC_CLASSES.items() if not issubclass(cls, NetworkCodec)]
    if vae:
        if codec != "echo":
            raise ProvenanceError("`vae` tunes the echo codec for images; train_codec.py fits a learned codec to one")
        codec = EchoCodec.from_vae_stride(_read_vae_stride(vae))
    elif codec in names:
        codec = CODEC_CLASSES[str(codec)].create()
    elif not isinstance(codec, Codec):
        if not Path(codec).is_dir() and "/" not in str(codec):
            expected = f"{format_items(names)} or a learned codec's directory"
            raise ProvenanceError(f"the codec must be {expected}, got {str(codec)!r}")
        codec = load_learned_codec(resolve_directory(codec, [CODEC_FILE, "*.safetensors"]))
    if codec.modality != modality:
        raise ProvenanceError(f"that codec is for the modality {codec.modality!r}, not {modality!r}")
    return codec
