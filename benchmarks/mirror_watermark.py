"""Measures the detection rate and KID of MDM-proj and MDM-dual on a real model, and MDM-proj's time overhead.

python benchmarks/mirror_watermark.py REGISTRY DUAL_MODEL DATA --base google/ddpm-cifar10-32

Both methods and the base model start from the same noise, take 20 DDIM steps, and are attributed from encoded PNGs.
"""

import argparse
import time

import torch
from diffusers import DDIMScheduler
from PIL import Image

from diffusers_provenance import MirrorDiffusionPipeline, Registry, WatermarkedLDMPipeline
from diffusers_provenance.evaluation.quality import FeatureExtractor, compute_kid, compute_psnr, compute_standard_error
from diffusers_provenance.media.dataset.loading import load_concept_dataset
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.media.image.writing import encode_pil_image
from diffusers_provenance.reporting.tables import format_table
from diffusers_provenance.runtime import get_default_device

BATCH_SIZE = 20


def generate_images(
    base: WatermarkedLDMPipeline, dual: MirrorDiffusionPipeline, registry: Registry, count: int
) -> tuple[dict[str, list[Image.Image]], float]:
    """Return each method's images, and MDM-proj's projection time as a fraction of the sampling time."""
    concept = registry.codebook.names[0]
    images: dict[str, list[Image.Image]] = {"unwatermarked": [], "MDM-proj": [], "MDM-dual": []}
    sampling_seconds = projection_seconds = 0.0
    for start in range(0, count, BATCH_SIZE):
        noise = torch.randn(min(BATCH_SIZE, count - start), 3, *base.sample_shape, generator=torch.manual_seed(start))
        start_time = time.perf_counter()
        images["unwatermarked"] += (batch := base(latents=noise).images)
        sampling_seconds += time.perf_counter() - start_time
        start_time = time.perf_counter()
        images["MDM-proj"] += registry.mark(batch, concept)  # the only work that the wrapper adds to a call
        projection_seconds += time.perf_counter() - start_time
        images["MDM-dual"] += dual(latents=noise, concept=concept).images
    return images, projection_seconds / sampling_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("registry", "dual", "data"):
        parser.add_argument(name)
    parser.add_argument("--base", default="google/ddpm-cifar10-32")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--reference-count", type=int, default=1000, help="the number of real images for KID")
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()

    registry = Registry.from_pretrained(arguments.registry)
    dtype, device = getattr(torch, arguments.dtype), get_default_device()
    base = WatermarkedLDMPipeline.from_pretrained(arguments.base, dtype=dtype).to(device)
    base.scheduler = DDIMScheduler.from_config(base.scheduler.config)
    dual = MirrorDiffusionPipeline.from_pretrained(arguments.dual, registry=registry, dtype=dtype).to(device)
    for pipeline in (base, dual):
        pipeline.set_progress_bar_config(disable=True)
    images_by_method, overhead = generate_images(base, dual, registry, arguments.count)

    extract_features, dataset = FeatureExtractor("facebook/dinov2-small", device), load_concept_dataset(arguments.data)
    indices = dataset.sample_stratified(arguments.reference_count)
    reference = extract_features(list(dataset.load_batch(indices, base.sample_shape)))
    rows, pixels = [], {}
    for name, images in images_by_method.items():
        files = [encode_pil_image(image) for image in images]
        pixels[name] = torch.cat([load_image(file).pixels for file in files])
        kid, leave_one_out = compute_kid(extract_features(list(pixels[name])), reference)
        detected_count = sum(bool(result.concepts) for result in registry.attribute(files))
        rows.append(
            [name, f"{detected_count}/{len(files)}", f"{kid:.2f} +- {compute_standard_error(leave_one_out):.2f}"]
        )
    print(format_table(["samples", "detected", "KID"], rows))
    psnr = compute_psnr(pixels["unwatermarked"], pixels["MDM-proj"]).median()
    print(f"MDM-proj: {psnr:.1f} dB, and {overhead:.2%} more time")


if __name__ == "__main__":
    main()
