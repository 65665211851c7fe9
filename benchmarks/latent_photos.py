"""Measures the latent watermark on photos as training targets, decoded by a real autoencoder.

python benchmarks/latent_photos.py PHOTOS OUTPUT --vae stabilityai/sd-vae-ft-mse --size 512 --count 50

OUTPUT keeps the decoded images, so that an interrupted run resumes. The registry has 1,000 concepts.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import torch
from diffusers import AutoencoderKL, DDPMScheduler
from PIL import Image, ImageOps
from tools import create_registry, list_media_files

from diffusers_provenance import Registry, WatermarkObjective
from diffusers_provenance.evaluation.attacks.image import IMAGE_ATTACKS, ImageAttack, crop_area
from diffusers_provenance.evaluation.counts import AttributionCounts
from diffusers_provenance.evaluation.quality import compute_psnr
from diffusers_provenance.media.image.reading import DecodedImage, load_image
from diffusers_provenance.reporting.counts import format_counts
from diffusers_provenance.runtime import get_default_device

ATTACKS: dict[str, ImageAttack] = {
    "as saved": lambda image: image,
    "shift by 4 px": lambda image: image.crop((4, 4, image.width, image.height)),
    "crop to 70%, resized back": lambda image: crop_area(image, 0.7).resize(image.size, Image.Resampling.BICUBIC),
} | IMAGE_ATTACKS
UPLOAD_SIZES = [(512, 512), (1024, 1024), (2448, 1632)]


@torch.no_grad()
def decode_targets(objective: WatermarkObjective, files: list[Path], size: int, output: Path) -> None:
    autoencoder = objective.watermarked_autoencoder
    for index, file in enumerate(files):
        if (output / f"{index}-marked.png").exists():
            continue
        image = load_image(ImageOps.fit(Image.open(file).convert("RGB"), (size, size))).pixels
        latents = autoencoder.encode(image.to(get_default_device()))
        marked = objective.embed_watermark(latents, [f"c{index}"], 1.0).latents
        for name, x in (("plain", latents), ("marked", marked)):
            if not (path := output / f"{index}-{name}.png").exists():
                DecodedImage(autoencoder.decode(x).clamp(0, 1).cpu()).to_pil().save(path)


def time_uploads(registry: Registry, images: list[Image.Image], path: Path) -> str:
    """Return the median and the maximum CPU time of attributing a file, including reading it."""
    seconds = []
    for image in images:
        image.save(path, quality=90)
        start_time = time.process_time()
        registry.attribute(path)
        seconds.append(time.process_time() - start_time)
    return f"{median(seconds):.3f} s, at most {max(seconds):.3f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--vae", default="stabilityai/sd-vae-ft-mse")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--count", type=int, default=50)
    arguments = parser.parse_args()
    (output := arguments.output).mkdir(exist_ok=True)
    registry = create_registry("image", 1000, seed=1)
    vae = AutoencoderKL.from_pretrained(arguments.vae).to(get_default_device(), memory_format=torch.channels_last)
    objective = WatermarkObjective(registry, vae=vae, scheduler=DDPMScheduler())
    files = list_media_files(arguments.photos, "image")
    files = files[2 :: len(files) // arguments.count][: arguments.count]
    decode_targets(objective, files, arguments.size, output)

    plain, marked = ([Image.open(output / f"{i}-{x}.png") for i in range(len(files))] for x in ("plain", "marked"))
    psnr = [float(compute_psnr(load_image(x).pixels, load_image(y).pixels)) for x, y in zip(plain, marked, strict=True)]
    print(f"PSNR against the plain reconstruction: median {median(psnr):.1f} dB, lowest {min(psnr):.1f} dB")
    results = {name: registry.attribute([attack(image) for image in marked]) for name, attack in ATTACKS.items()}
    results |= {"unmarked": registry.attribute(plain), "wrong key": registry.with_random_key().attribute(marked)}
    labels = [f"c{index}" for index in range(len(files))]
    counts = {name: AttributionCounts.from_outcomes(zip(labels, x, strict=True)) for name, x in results.items()}
    print(format_counts("At the default fpr", "attack", counts))
    for size in UPLOAD_SIZES:
        for name, images, suffix in [("marked", marked, "jpg"), ("unmarked", plain, "jpg"), ("unmarked", plain, "png")]:
            uploads = [ImageOps.fit(image, size) for image in images[:6]]
            print(f"{size[0]} x {size[1]}, {name} {suffix}: {time_uploads(registry, uploads, output / f'x.{suffix}')}")
    registry.save_pretrained(output / "registry")
    print(f"The registry has {sum(file.stat().st_size for file in (output / 'registry').iterdir()):,} bytes.")


if __name__ == "__main__":
    main()
