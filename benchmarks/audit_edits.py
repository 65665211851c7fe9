"""Audits pools of edited watermarked photographs among 65,536 concepts.

python benchmarks/audit_edits.py PHOTOS
"""

import argparse
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageOps
from tools import create_registry, list_media_files

from diffusers_provenance.evaluation.attacks.image import recompress

PHOTO_COUNT = 10
EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "flip": ImageOps.mirror,
    "4:3 crop": lambda image: ImageOps.fit(image, (image.width, image.width * 3 // 4), centering=(0.4, 0.7)),
    "128 px": lambda image: ImageOps.contain(image, (128, 128)),
    "96 px, flip, JPEG 60": lambda image: recompress(ImageOps.mirror(ImageOps.contain(image, (96, 96))), "JPEG", 60),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    files, registry = list_media_files(parser.parse_args().photos, "image"), create_registry("image", seed=0)
    originals = [Image.open(file).convert("RGB") for file in files[:: len(files) // PHOTO_COUNT][:PHOTO_COUNT]]
    marked = registry.mark(originals, "c0")
    for name, edit in EDITS.items():
        edited = list(map(edit, marked))
        audit, control = registry.audit(edited), registry.audit(map(edit, originals))
        single_count = sum(bool(result.concepts) for result in registry.attribute(edited))
        matches = ", ".join(f"{match.name} at p = {match.p_value:.0e}" for match in audit.concepts)
        print(f"{name}: {matches or audit.verdict}; {single_count} pass alone; control {control.verdict}", flush=True)


if __name__ == "__main__":
    main()
