"""Marking an image file preserves its format, depth, transparency and frames."""

import numpy as np
import pytest
from PIL import Image

from diffusers_provenance import CannotCarryMark, ProvenanceError
from diffusers_provenance.media.image.reading import load_frames

from ..helpers.images import compute_psnr, get_names


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".webp", ".tif", ".bmp", ".avif", ".heic", ".gif", ".ppm"])
def test_the_extension_selects_the_format(registry, small_photo, tmp_path, suffix):
    small_photo.save(tmp_path / "in.png")
    registry.mark_file(tmp_path / "in.png", tmp_path / f"out{suffix}", "bo")
    with Image.open(tmp_path / f"out{suffix}") as saved:
        assert saved.format == Image.registered_extensions()[suffix.lower()]
    assert get_names(registry.attribute(tmp_path / f"out{suffix}")) == ["bo"]


def test_transparency_is_kept_or_reported(registry, small_photo, tmp_path):
    art = small_photo.copy()
    art.putalpha(Image.radial_gradient("L").resize(art.size).point(lambda level: 255 * (level < 200)))
    art.save(tmp_path / "in.png")
    assert registry.mark_file(tmp_path / "in.png", tmp_path / "out.png", "ana") == []
    assert Image.open(tmp_path / "out.png").getchannel("A").tobytes() == art.getchannel("A").tobytes()
    assert "transparency" in registry.mark_file(tmp_path / "in.png", tmp_path / "out.jpg", "ana")[0]
    assert [get_names(registry.attribute(tmp_path / name)) for name in ("out.png", "out.jpg")] == [["ana"], ["ana"]]


def test_sixteen_bit_grey_keeps_its_depth(registry, small_photo, tmp_path):
    levels = np.asarray(small_photo.convert("L"), np.uint16) * 257
    Image.fromarray(levels).save(tmp_path / "in.png")
    registry.mark_file(tmp_path / "in.png", tmp_path / "out.png", "ana")
    marked = np.asarray(Image.open(tmp_path / "out.png"))
    assert marked.dtype == np.uint16
    assert compute_psnr(marked / 257, levels / 257) > 38
    assert get_names(registry.attribute(tmp_path / "out.png")) == ["ana"]


def test_cmyk_conversion_is_reported(registry, small_photo, tmp_path):
    small_photo.convert("CMYK").save(tmp_path / "in.tif")
    assert registry.mark_file(tmp_path / "in.tif", tmp_path / "out.tif", "ana") == ["converted from CMYK to RGB"]
    assert compute_psnr(Image.open(tmp_path / "out.tif"), small_photo) > 38


def test_an_animation_is_not_truncated_to_one_frame(registry, small_photo, tmp_path):
    small_photo.save(tmp_path / "in.gif", save_all=True, append_images=[small_photo.rotate(9)])
    with pytest.raises(CannotCarryMark, match="2 frames"):
        registry.mark_file(tmp_path / "in.gif", tmp_path / "out.jpg", "ana")
    assert not (tmp_path / "out.jpg").exists()


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png"])
def test_every_frame_of_an_animation_is_marked(registry, small_photo, tmp_path, suffix):
    small_photo.save(
        tmp_path / "in.gif", save_all=True, append_images=[small_photo.rotate(9)], duration=[40, 250], loop=0
    )
    assert registry.mark_file(tmp_path / "in.gif", tmp_path / f"out{suffix}", "ana") == []
    frames = load_frames(tmp_path / f"out{suffix}")
    assert [(frame.info["duration"], get_names(registry.attribute(frame))) for frame in frames] == [
        (40, ["ana"]),
        (250, ["ana"]),
    ]


def test_a_heic_file_keeps_its_primary_image(registry, small_photo, tmp_path):
    small_photo.rotate(90).save(
        tmp_path / "in.heic", save_all=True, append_images=[small_photo], primary_index=1, quality=95
    )
    registry.mark_file(tmp_path / "in.heic", tmp_path / "out.heic", "ana")
    assert compute_psnr(Image.open(tmp_path / "out.heic"), Image.open(tmp_path / "in.heic")) > 35


def test_an_apng_default_image_stays_outside_the_animation(registry, small_photo, tmp_path):
    later = [small_photo.rotate(5), small_photo.rotate(9)]
    small_photo.save(tmp_path / "in.png", save_all=True, default_image=True, append_images=later, duration=[40, 250])
    registry.mark_file(tmp_path / "in.png", tmp_path / "out.png", "ana")
    assert [frame.info.get("duration") for frame in load_frames(tmp_path / "out.png")] == [None, 40, 250]


def test_the_input_is_never_overwritten(registry, small_photo, tmp_path):
    small_photo.save(tmp_path / "in.png")
    (tmp_path / "link.png").symlink_to(tmp_path / "in.png")
    with pytest.raises(ProvenanceError, match="input itself"):
        registry.mark_file(tmp_path / "in.png", tmp_path / "link.png", "ana")


def test_damaged_and_oversized_files_are_named(registry, small_photo, tmp_path):
    small_photo.save(tmp_path / "complete.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "complete.jpg").read_bytes()[:1500])
    (tmp_path / "text.png").write_text("not an image")
    Image.new("1", (10_000, 10_000)).save(tmp_path / "huge.png")
    for name, cause in [("cut.jpg", "truncated"), ("text.png", "not an image"), ("huge.png", "80,000,000 pixels")]:
        with pytest.raises(ProvenanceError, match=f"{name}.*{cause}"):
            registry.attribute(tmp_path / name)


def test_a_gif_keeps_its_transparency(registry, small_photo, tmp_path):
    frames = [small_photo.convert("RGBA"), small_photo.rotate(9).convert("RGBA")]
    for frame in frames:
        frame.paste((0, 0, 0, 0), (0, 0, 20, 20))
    frames[0].save(tmp_path / "in.gif", save_all=True, append_images=frames[1:], disposal=2)
    registry.mark_file(tmp_path / "in.gif", tmp_path / "out.gif", "ana")
    assert [int((frame.alpha == 0).sum()) for frame in load_frames(tmp_path / "out.gif")] == [400, 400]
