"""The fixtures that earlier releases wrote. They are never regenerated."""

from pathlib import Path

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"
FORMAT_2 = FORMAT_1.with_name("format2")
FORMAT_3 = FORMAT_1.with_name("format3")
# The registry directory, the file and its concept, all in `FORMAT_1`.
WATERMARKED_FILES = [
    ("registry", "large.jpg", "ana"),
    ("registry", "thumbnail.png", "Zoë"),
    ("registry", "grey.png", "bo"),
    ("latent-registry", "latent.png", "bo"),
    ("learned-registry", "learned.png", "cy"),
    ("polytope-registry", "polytope.png", "ana"),
    ("audio-registry", "sound.ogg", "bo"),
    ("dualmark-registry", "dualmark.mp3", "harp"),
    ("learned-mel-registry", "learned-mel.ogg", "cy"),
]
