"""Measures forgery and removal of the default image watermark, from one watermarked image and without the key.

python benchmarks/forgery.py PHOTOS --count 20

Each trial watermarks a photograph with its own concept. The payload estimate is the sign of that image's logits. The
forgery embeds the estimate in the next photograph, and the removal embeds its negation in the watermarked image. The
real registry attributes every image, quantized to 8 bits. PSNR is against the unwatermarked photograph.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from tools import create_registry, load_inputs
from torch import Tensor

from diffusers_provenance.codecs import EchoCodec
from diffusers_provenance.evaluation.quality import compute_psnr
from diffusers_provenance.media.image.reading import DecodedImage, load_image
from diffusers_provenance.reporting.tables import format_table


@torch.no_grad()
def forge_and_remove(watermarked: Image.Image, target: Image.Image) -> tuple[Image.Image, Image.Image]:
    """Return `target` with the watermark of `watermarked`, and `watermarked` without it. This uses no registry."""
    codec = EchoCodec()
    estimate = codec.decode_logits(load_image(watermarked).pixels).sign()

    def embed_payload(image: Image.Image, payload: Tensor) -> Image.Image:
        return DecodedImage(next(codec.iter_embeddings(load_image(image).pixels, payload))).to_pil()

    return embed_payload(target, estimate), embed_payload(watermarked, -estimate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="determines the key")
    arguments = parser.parse_args()
    registry = create_registry("image", seed=arguments.seed)
    photos = load_inputs(arguments.photos, "image", arguments.count)

    trials = defaultdict(list)
    for index, source in enumerate(photos):
        concept, target = f"c{index}", photos[(index + 1) % len(photos)]
        watermarked = registry.mark(source, concept)
        forged, stripped = forge_and_remove(watermarked, target)
        pairs = {"watermarked": (watermarked, source), "forged": (forged, target), "stripped": (stripped, source)}
        for name, (image, original) in pairs.items():
            result = registry.attribute(image)
            is_attributed = [match.name for match in result.concepts] == [concept]
            psnr = float(compute_psnr(load_image(image).pixels, load_image(original).pixels))
            trials[name].append((is_attributed, result.verdict == "not-found", psnr))
    rows = []
    for name, outcomes in trials.items():
        attributed, not_found, psnrs = zip(*outcomes, strict=True)
        rows.append([name, len(outcomes), sum(attributed), sum(not_found), f"{median(psnrs):.1f}", f"{min(psnrs):.1f}"])
    print(format_table(["images", "trials", "attributed", "not found", "median PSNR, dB", "minimum PSNR, dB"], rows))


if __name__ == "__main__":
    main()
