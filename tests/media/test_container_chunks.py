"""Every chunk of a source file is kept in the output, or reported."""

import io
import struct
import zlib

import pytest
import soundfile
from PIL import Image, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import IFD, Base
from tinytag import TinyTag

from diffusers_provenance.core.errors import UnreadableFile
from diffusers_provenance.media.audio.metadata import get_audio_conversion_warnings
from diffusers_provenance.media.audio.reading import load_streams
from diffusers_provenance.media.audio.writing import get_audio_format, write_streams
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.media.image.writing import encode_image, encode_pil_image, get_image_conversion_warnings

from ..helpers.audio import create_music, save_audio
from ..helpers.containers import replace_id3_tag
from ..helpers.images import get_names

IMAGE = Image.radial_gradient("L").resize((37, 29)).convert("RGB")
THUMBNAIL = encode_pil_image(IMAGE.reduce(4), "JPEG")
SAMPLES = create_music(0, 0.713)
RATING = b"ana@example.org\0\xc4"


def convert_image(data, format):
    image = load_image(data)
    saved = encode_image(image, format)
    return saved, get_image_conversion_warnings(image, format, load_image(saved))


def convert_audio(source, suffix):
    streams, target = load_streams(source), source.with_name(f"out{suffix}")
    write_streams(streams, target, get_audio_format(suffix))
    saved = load_streams(target)
    assert saved[0].read_all().shape == SAMPLES.shape
    return target.read_bytes(), get_audio_conversion_warnings(streams, saved)


def pack_png_chunk(name, payload):
    return struct.pack(">I4s", len(payload), name) + payload + struct.pack(">I", zlib.crc32(name + payload))


def create_png(*chunks):
    data = encode_pil_image(IMAGE)
    return data[:33] + b"".join(chunks) + data[33:]


def test_png_chunks_are_kept_or_reported():
    payloads = {b"cICP": bytes([9, 16, 0, 1]), b"mDCV": bytes(24), b"cLLI": bytes(8), b"grAb": b"offsets"}
    kept = [pack_png_chunk(*item) for item in (payloads | {b"bKGD": b"\0\1\0\2\0\3"}).items()]
    source = create_png(*kept, pack_png_chunk(b"dSIG", b"signature"), pack_png_chunk(b"prVw", THUMBNAIL))
    saved, warnings = convert_image(source, "PNG")
    assert all(saved.count(chunk) == 1 and saved.index(chunk) < saved.index(b"IDAT") for chunk in kept)
    assert THUMBNAIL not in saved
    assert warnings == ["not kept: its PNG chunk dSIG", "not kept: its PNG chunk prVw"]
    assert [warning[-4:] for warning in convert_image(source, "JPEG")[1]] == [
        "cICP",
        "mDCV",
        "cLLI",
        "grAb",
        "dSIG",
        "prVw",
    ]


def test_texts_with_one_keyword_are_all_kept():
    source = create_png(pack_png_chunk(b"tEXt", b"Author\0Ana"), pack_png_chunk(b"tEXt", b"Author\0Boris"))
    saved, warnings = convert_image(source, "PNG")
    assert (b"Author\0Ana" in saved, b"Boris" in saved, warnings) == (True, True, [])


@pytest.mark.parametrize("method", ["add_text", "add_itxt"])
def test_a_png_with_long_compressed_text_is_marked(registry, small_photo, tmp_path, method):
    text, chunks = '{"nöde": 1}, ' * 95_000, PngImagePlugin.PngInfo()
    getattr(chunks, method)("workflow", text, zip=True)
    small_photo.save(tmp_path / "in.png", pnginfo=chunks)
    assert registry.mark_file(tmp_path / "in.png", tmp_path / "out.png", "ana") == []
    assert get_names(registry.attribute(tmp_path / "out.png")) == ["ana"]
    with Image.open(tmp_path / "out.png") as saved:
        assert saved.info["workflow"] == text
    assert PngImagePlugin.MAX_TEXT_CHUNK == 1 << 20


def test_png_text_has_a_limit():
    chunk = pack_png_chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(65 << 20), 1))
    with pytest.raises(UnreadableFile, match="limit of 64 MiB"):
        load_image(create_png(chunk))


def test_unknown_jpeg_segments_and_a_motion_photos_video_are_reported():
    video = b"\0\0\0\x18ftypmp42" + b"\xff\xd9" * 50
    data = encode_pil_image(IMAGE, "JPEG", progressive=True, extra=b"\xff\xe6\0\x0cGoPro\0data")
    assert convert_image(data + video, "JPEG")[1] == [
        "not kept: its JPEG segment APP6 GoPro",
        "not kept: its 112 trailing bytes (such as an appended video)",
    ]
    assert convert_image(encode_pil_image(IMAGE, "JPEG") + bytes(300), "JPEG")[1] == []


def test_repeated_jpeg_comments_are_all_kept():
    source = encode_pil_image(IMAGE, "JPEG", comment=b"by Boris", extra=b"\xff\xfe\0\x08by Ana")
    saved, warnings = convert_image(source, "JPEG")
    assert (saved.count(b"by Ana"), saved.count(b"by Boris"), warnings) == (1, 1, [])


def test_an_exif_thumbnail_is_removed_without_a_warning():
    directories = struct.pack("<IHHHI4sI", 8, 1, Base.Artist, 2, 4, b"Ana\0", 26)
    directories += struct.pack("<HHHIIHHIII", 2, 0x201, 4, 1, 56, 0x202, 4, 1, len(THUMBNAIL), 0)
    source = encode_pil_image(IMAGE, "JPEG", exif=b"Exif\0\0II*\0" + directories + THUMBNAIL)
    saved, warnings = convert_image(source, "JPEG")
    exif = Image.open(io.BytesIO(saved)).getexif()
    assert (THUMBNAIL in saved, exif[Base.Artist], exif.get_ifd(IFD.IFD1), warnings) == (False, "Ana", {}, [])


def test_a_gifs_xmp_is_kept_or_reported():
    extension = b"!\xff\x0bXMP DataXMP<x:xmpmeta>Ana</x:xmpmeta>\1" + bytes(range(255, -1, -1)) + b"\0"
    source = encode_pil_image(IMAGE, "GIF")[:-1] + extension + b";"
    saved, warnings = convert_image(source, "GIF")
    assert (extension in saved, warnings) == (True, [])
    assert convert_image(source, "PNG")[1] == ["not kept: its GIF extension XMP DataXMP"]


def append_chunks(data, chunks):
    order = "<" if data.startswith(b"RIFF") else ">"
    for name, payload in chunks.items():
        data += struct.pack(f"{order}4sI", name, len(payload)) + payload + bytes(len(payload) % 2)
    return data[:4] + struct.pack(f"{order}I", len(data) - 8) + data[8:]


def test_unknown_webp_chunks_and_tiff_tags_are_reported():
    webp = append_chunks(encode_pil_image(IMAGE, "WEBP", xmp=b"<x/>"), {b"PSAI": b"odd"})
    assert convert_image(webp, "WEBP")[1] == ["not kept: its WebP chunk PSAI"]
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[33550] = (30.0, 30.0, 0.0)  # GeoTIFF's pixel scale
    assert convert_image(encode_pil_image(IMAGE, "TIFF", tiffinfo=tags), "TIFF")[1] == ["not kept: its TIFF tag 33550"]


WAV_CHUNKS = {
    b"smpl": struct.pack("<15I", 0, 0, 62_500, 60, 0, 0, 0, 1, 0, 1, 0, 1001, 9002, 0, 0),
    b"cue ": struct.pack("<III4sIII", 1, 1, 1001, b"data", 0, 0, 1001),
    b"LIST": b"adtllabl" + struct.pack("<II", 10, 1) + b"intro\0",
    b"inst": bytes([60, 0, 0, 0, 127, 1, 127]),
    b"acid": struct.pack("<IHHfIHHf", 0, 60, 0, 0, 4, 4, 4, 123.0),
    b"iXML": b"<BWFXML><SCENE>7</SCENE></BWFXML>",
}
AIFF_CHUNKS = {
    b"MARK": struct.pack(">HHI", 1, 1, 1001) + b"\5intro",
    b"INST": bytes([60, 0, 0, 127, 1, 127]) + bytes(14),
}


@pytest.mark.parametrize(("suffix", "chunks"), [(".wav", WAV_CHUNKS), (".aiff", AIFF_CHUNKS)])
def test_loop_points_are_kept_or_reported(tmp_path, suffix, chunks):
    source = save_audio(tmp_path / f"in{suffix}", SAMPLES)
    source.write_bytes(append_chunks(source.read_bytes(), chunks | {b"MD5 ": b"checksum of data"}))
    saved, warnings = convert_audio(source, suffix)
    assert saved == append_chunks(saved, {})  # the outer size is right
    assert all(payload in saved for payload in chunks.values())
    assert soundfile.info(io.BytesIO(saved)).frames == SAMPLES.shape[1]
    assert warnings == [f"not kept: its {suffix[1:].upper()} chunk MD5"]
    report = " ".join(convert_audio(source, ".flac")[1])
    assert all(f"chunk {name.decode().strip()}" in report for name in chunks)


@pytest.mark.parametrize("suffix", [".mp3", ".aiff", ".flac"])
def test_an_id3_rating_is_kept_or_reported_and_a_signature_is_not_copied(tmp_path, suffix):
    source = replace_id3_tag(save_audio(tmp_path / "in.mp3", SAMPLES), TIT2=b"\3Song", POPM=RATING, SIGN=b"\0signature")
    saved, warnings = convert_audio(source, suffix)
    assert (RATING in saved, b"signature" in saved) == (suffix != ".flac", False)
    assert warnings == [f"not kept: its ID3 frame {name}" for name in ["POPM"] * (suffix == ".flac") + ["SIGN"]]
    assert TinyTag.get(tmp_path / f"out{suffix}").title == "Song"


def test_flac_blocks_are_kept_or_reported(tmp_path):
    data = (source := save_audio(tmp_path / "in.flac", SAMPLES)).read_bytes()
    track = struct.Struct(">QB26xB")
    cuesheet = bytes(395) + b"\2" + track.pack(0, 1, 1) + bytes(12) + track.pack(SAMPLES.shape[1], 255, 0)
    source.write_bytes(data[:42] + b"\5" + len(cuesheet).to_bytes(3) + cuesheet + b"\2\0\0\4ATCH" + data[42:])
    saved, warnings = convert_audio(source, ".flac")
    assert (cuesheet in saved, warnings) == (True, ["not kept: its FLAC block APPLICATION ATCH"])


def test_m4a_atoms_are_kept_or_reported(tmp_path):
    source = save_audio(tmp_path / "in.m4a", SAMPLES, tags={"tmpo": "123", "title": "Song", "album": "Beats"})
    source.write_bytes(source.read_bytes().replace(b"\xa9alb", b"rate"))
    saved, warnings = convert_audio(source, ".m4a")
    assert (b"tmpo\0\0\0\x12data\0\0\0\x15\0\0\0\0\0\x7b" in saved, b"Beats" in saved, warnings) == (True, True, [])
    assert TinyTag.get(tmp_path / "out.m4a").title == "Song"
    assert convert_audio(source, ".flac")[1] == ["not kept: its MP4 atom rate", "not kept: its MP4 atom tmpo"]
