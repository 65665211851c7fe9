"""A common interface to this package and its peers, and the benchmarks' inputs. To install the peers:

pip install invisible-watermark resemble-perth librosa "setuptools<80"
python3.14 -m venv riva && riva/bin/pip install invisible-watermark onnxruntime  # which has no build for 3.15
export RIVAGAN_PYTHON=riva/bin/python  # without it, RivaGAN is left out
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import invisible
import numpy as np
from PIL import Image, ImageOps

from diffusers_provenance import Registry
from diffusers_provenance.codecs import TileDecoder, create_codec
from diffusers_provenance.codecs.tile.layout import BIT_INDICES, get_basis
from diffusers_provenance.core.keys import Key
from diffusers_provenance.media.audio.blocks import resample
from diffusers_provenance.media.audio.reading import AudioStream, load_audio
from diffusers_provenance.media.files import list_files
from diffusers_provenance.media.media_types import MEDIA_TYPES
from diffusers_provenance.registry.persistence import create_codebook

type Modality = Literal["image", "audio"]

MODALITIES: tuple[Modality, ...] = ("image", "audio")
THIS_PACKAGE, CONCEPT, SAMPLING_RATE = "this package", "c400", 16_000
TILE_LEVEL = 3.0  # the RMS of a simulated latent watermark, in 8-bit levels


class Tool(NamedTuple):
    """A watermarking method, for PIL images or for `AudioStream`s."""

    embed_watermark: Callable[[Any], Any]
    detect_watermark: Callable[[Any], bool]


def create_registry(modality: Modality, concept_count: int = 65_536, seed: int | None = None) -> Registry:
    """Create a registry with the concepts `c0`, `c1` and so on. Without a `seed`, its key is random."""
    key = Key() if seed is None else Key(hashlib.sha256(str(seed).encode()).digest())
    codec = create_codec(modality, None, None)
    registry = Registry(create_codebook("benchmark", codec, key), key, codec)
    registry.add([f"c{index}" for index in range(concept_count)])
    return registry


def add_tile_decoder(registry: Registry) -> Registry:
    """Add the decoder that training a model with Stable Diffusion's autoencoder adds, and return `registry`."""
    registry.add_decoder(TileDecoder.from_stride(8))
    return registry


def simulate_latent_sample(registry: Registry, image: Image.Image) -> Image.Image:
    """Add the tile of `CONCEPT` to an image's luma, as a trained latent model renders it. No autoencoder is needed."""
    signs, period = registry.get_payloads([CONCEPT])[0, BIT_INDICES].numpy(), TileDecoder.from_stride(8).period
    tile = np.tensordot(signs, get_basis(period).numpy(), 1) * TILE_LEVEL / len(signs) ** 0.5
    pattern = tile[np.arange(image.height)[:, None] % period, np.arange(image.width) % period]
    return Image.fromarray((np.asarray(image) + pattern[..., None]).round().clip(0, 255).astype(np.uint8))


def create_registry_tool(registry: Registry) -> Tool:
    """Return the tool that marks and attributes with `registry`."""
    modality = registry.codebook.modality

    def embed_watermark(source: Any) -> Any:
        watermarked = registry.mark(source, CONCEPT)
        return AudioStream.from_samples(watermarked, source.rate) if modality == "audio" else watermarked

    return Tool(embed_watermark, lambda x: [match.name for match in registry.attribute(x).concepts] == [CONCEPT])


def _create_perth_tool() -> Tool:
    """Perth has no payload, so it detects only the presence of its watermark."""
    import perth

    watermarker = perth.PerthImplicitWatermarker()
    return Tool(
        lambda x: AudioStream.from_samples(
            watermarker.apply_watermark(x.read_all()[0], sample_rate=x.rate)[None].astype(np.float32), x.rate
        ),
        lambda x: float(np.mean(watermarker.get_watermark(x.read_all()[0], sample_rate=x.rate))) > 0.5,
    )


def create_tools(modality: Modality) -> dict[str, Tool]:
    """Return this package and its peers for `modality`, by name."""
    tools = {THIS_PACKAGE: create_registry_tool(create_registry(modality))}
    if modality == "audio":
        return tools | {"resemble-perth": _create_perth_tool()}
    tools |= {method: Tool(*invisible.load_method(method)) for method in ("dwtDct", "dwtDctSvd")}
    return tools | ({"rivaGan": Tool(*invisible.start_rivagan_server())} if "RIVAGAN_PYTHON" in os.environ else {})


def list_media_files(directory: Path, modality: Modality) -> list[Path]:
    """Return the files of `modality` under `directory`."""
    return list(filter(MEDIA_TYPES[modality].matches, list_files(directory)))


def load_inputs(directory: Path, modality: Modality, count: int) -> list[Any]:
    """Load up to `count` evenly spaced files, as PIL images of 512 x 512 px or as mono `AudioStream`s at 16 kHz."""
    files = list_media_files(directory, modality)
    files = files[1 :: max(len(files) // count, 1)][:count]
    if modality == "image":
        return [ImageOps.fit(Image.open(file).convert("RGB"), (512, 512)) for file in files]
    return [
        AudioStream.from_samples(resample(x.read_all().mean(axis=0), x.rate, SAMPLING_RATE)[None], SAMPLING_RATE)
        for x in map(load_audio, files)
    ]
