"""IPTC's `DigitalSourceType` and Content Credentials in generated files."""

import io
import pickle
from xml.etree import ElementTree

import av
import pytest
from PIL import Image, PngImagePlugin

from diffusers_provenance import CannotCarryMark, ProvenanceError, save_output
from diffusers_provenance.credentials import Signer, read_credentials
from diffusers_provenance.media.image.generated import declare_generated
from diffusers_provenance.media.xmp import AI_SOURCE_TYPE

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.certificates import write_certificates
from ..helpers.images import create_image_registry, create_photo

EXPECTED_FIELDS = {"DigitalSourceType": AI_SOURCE_TYPE, "DigImageGUID": "a<1"}


def parse_iptc_fields(data):
    root = ElementTree.fromstring(data[data.index(b"<x:xmpmeta") : data.index(b"</x:xmpmeta>") + 12])
    elements = root.iterfind(".//{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}*")
    return {element.tag.partition("}")[2]: element.text for element in elements}


def save_and_open(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return Image.open(buffer)


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    directory = write_certificates(tmp_path_factory.mktemp("certificates"))
    return Signer(directory / "chain.pem", directory / "key.pem")


@pytest.fixture(scope="module")
def marked_image():
    return create_image_registry().mark(create_photo(0, (160, 160)), "bo")


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_plain_save_declares_a_generated_image(format):
    image = pickle.loads(pickle.dumps(declare_generated(create_photo(0, (32, 32)), "a<1")))
    assert parse_iptc_fields(save_and_open(image, format).info["xmp"]) == EXPECTED_FIELDS


def test_a_plain_save_keeps_the_callers_metadata(photo):
    image, png_info = declare_generated(photo), PngImagePlugin.PngInfo()
    png_info.add_text("parameters", "a fox")
    saved = save_and_open(image, "PNG", pnginfo=png_info)
    assert (saved.info["parameters"], saved.tobytes(), len(png_info.chunks)) == ("a fox", photo.tobytes(), 1)
    own_xmp = saved.info["xmp"].replace(b"DigitalSourceType", b"Event")
    saved = save_and_open(image, "JPEG", xmp=own_xmp)
    assert parse_iptc_fields(saved.info["xmp"]).keys() == {"Event", "DigitalSourceType"}
    assert save_and_open(image, "GIF").size == photo.size


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".mp4", ".wav", ".mp3", ".m4a"])
def test_a_saved_output_is_declared_and_signed(suffix, registry, marked_image, signer, tmp_path):
    output, options = [marked_image] * 2 if suffix == ".mp4" else marked_image, {"frame_rate": 8}
    if suffix in (".wav", ".mp3", ".m4a"):
        registry, options = create_audio_registry(), {"sampling_rate": 16_000}
        output = registry.mark(create_music(0, 3), "bo", **options)
    save_output(output, path := tmp_path / f"out{suffix}", registry, signer=signer, output_id="a<1", **options)
    credentials = read_credentials(path)
    assert (credentials.state, credentials.ai_generated, credentials.concepts) == ("valid", True, ("bo",))
    assert parse_iptc_fields(path.read_bytes()) == EXPECTED_FIELDS
    if suffix == ".mp3":
        with av.open(path) as container:
            assert AI_SOURCE_TYPE in container.metadata["id3v2_priv.XMP"]


def test_nothing_is_written_without_a_watermark_or_metadata(registry, marked_image, photo, tmp_path):
    with pytest.raises(CannotCarryMark):
        save_output(photo, tmp_path / "out.png", registry)
    with pytest.raises(ProvenanceError, match=r"use one of .*\.png"):
        save_output(marked_image, tmp_path / "out.bmp", registry)
    with pytest.raises(ProvenanceError, match="frame_rate"):
        save_output([marked_image], tmp_path / "out.mp4", registry)
    assert not list(tmp_path.iterdir())
