"""A marked file keeps its source's metadata, or reports what was dropped."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.media.image.writing import encode_image, encode_pil_image, get_image_conversion_warnings

from ..helpers.images import compute_psnr

NOTICE = "© Zoë".encode()
IPTC = b"\x1c\x02\x50\x00\x04Anna"  # a by-line
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">Anna</x:xmpmeta>'


def create_camera_exif(orientation):
    exif = Image.Exif()
    exif[Base.Orientation], exif[Base.Copyright] = orientation, NOTICE
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2020:01:02 03:04:05", Base.ISOSpeedRatings: 200}
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N"}
    return exif


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_rotation_is_applied_and_metadata_kept(registry, small_photo, tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "An artist"
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    source, target = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    small_photo.save(source, exif=exif, icc_profile=profile)
    assert registry.mark_file(source, target, "ana") == []
    with Image.open(source) as before, Image.open(target) as after:
        assert after.getexif()[0x013B] == "An artist"
        assert after.info["icc_profile"] == profile
        assert compute_psnr(ImageOps.exif_transpose(after), ImageOps.exif_transpose(before)) > 38


def test_png_text_is_kept(registry, small_photo, tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("Copyright", "© a studio")
    small_photo.save(tmp_path / "in.png", pnginfo=text)
    registry.mark_file(tmp_path / "in.png", tmp_path / "out.png", "ana")
    assert Image.open(tmp_path / "out.png").info["Copyright"] == "© a studio"


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif", ".heic"])
def test_camera_tags_are_preserved_exactly(registry, small_photo, tmp_path, suffix, orientation):
    small_photo.save(tmp_path / "in.jpg", exif=create_camera_exif(orientation), xmp=XMP)
    assert registry.mark_file(tmp_path / "in.jpg", tmp_path / f"out{suffix}", "ana") == []
    with Image.open(tmp_path / f"out{suffix}") as saved:
        exif = saved.getexif()
        assert exif[Base.Copyright].encode("latin-1") == NOTICE
        assert exif.get_ifd(IFD.Exif)[Base.ISOSpeedRatings] == 200
        assert exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitudeRef] == "N"
        assert exif.get(Base.Orientation, 1) == 1
        assert saved.info["xmp"] == XMP


def test_a_tiffs_credits_pass_to_a_jpeg_and_back(registry, small_photo, tmp_path):
    tags = {Base.IPTCNAA: IPTC, Base.XMLPacket: XMP, IFD.Exif: {Base.ISOSpeedRatings: 200}}
    small_photo.save(tmp_path / "a.tif", tiffinfo=tags)
    for source, target in [("a.tif", "b.jpg"), ("b.jpg", "c.jpg"), ("c.jpg", "d.tif")]:
        assert registry.mark_file(tmp_path / source, tmp_path / target, "ana") == []
    with Image.open(tmp_path / "d.tif") as saved:
        assert IptcImagePlugin.getiptcinfo(saved) == {(2, 80): b"Anna"}
        assert saved.getexif().get_ifd(IFD.Exif) == {Base.ISOSpeedRatings: 200}
        assert saved.info["xmp"] == XMP


def create_gamma_options(value):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", value))
    return {"pnginfo": chunks}


@pytest.mark.parametrize(
    ("suffix", "options", "other_suffix", "expected_item"),
    [
        (".png", create_gamma_options(100_000), ".jpg", "colour profile"),
        (".png", create_gamma_options(45_455), ".jpg", None),
        (".heic", {"color_primaries": 12, "transfer_characteristics": 13}, ".png", "colour profile"),
        (".jpg", {"comment": b"by Anna"}, ".webp", "comment"),
        (".jpg", {"comment": b"by Anna"}, ".png", None),
        (".jpg", {"exif": create_camera_exif(1)}, ".bmp", "EXIF"),
        (".tif", {"tiffinfo": {Base.IPTCNAA: IPTC}}, ".png", "IPTC"),
    ],
)
def test_metadata_is_kept_in_its_format_and_reported_in_others(
    registry, small_photo, tmp_path, suffix, options, other_suffix, expected_item
):
    small_photo.save(source := tmp_path / f"in{suffix}", **options)
    assert registry.mark_file(source, tmp_path / f"out{suffix}", "ana") == []
    warnings = registry.mark_file(tmp_path / f"out{suffix}", tmp_path / f"again{other_suffix}", "ana")
    assert [expected_item in warning for warning in warnings] == ([True] if expected_item else [])


def test_avif_colour_codes_are_kept_or_reported(registry, small_photo, tmp_path):
    data = encode_pil_image(small_photo, "AVIF").replace(b"nclx\0\1", b"nclx\0\x0c")  # Display P3
    (tmp_path / "in.avif").write_bytes(data)
    assert registry.mark_file(tmp_path / "in.avif", tmp_path / "out.heic", "ana") == []
    assert registry.mark_file(tmp_path / "in.avif", tmp_path / "out.png", "ana") == ["not kept: its colour profile"]


def test_dropped_auxiliary_images_are_reported(registry, small_photo, tmp_path):
    small_photo.save(tmp_path / "in.jpg", "MPO", save_all=True, append_images=[small_photo.reduce(4)])
    assert "depth maps" in registry.mark_file(tmp_path / "in.jpg", tmp_path / "out.jpg", "ana")[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.data(), st.sampled_from([1, 6]), st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "AVIF"]))
def test_an_image_with_corrupt_exif_is_read_and_saved(data, orientation, format):
    exif = bytearray(create_camera_exif(orientation).tobytes())
    for _ in range(3):
        exif[data.draw(st.integers(6, len(exif) - 1))] = data.draw(st.sampled_from([0, 1, 2, 3, 4, 5, 7, 10, 255]))
    image = load_image(encode_pil_image(Image.new("RGB", (24, 16), "red"), "JPEG", exif=bytes(exif), dpi=(72, 72)))
    saved = load_image(encode_image(image, format))
    np.testing.assert_allclose(saved.pixels, image.pixels, atol=0.02)
    assert all("EXIF" in warning for warning in get_image_conversion_warnings(image, format, saved))
