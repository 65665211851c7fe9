"""Attributes a text-to-image model's samples at another guidance scale or size, or for prompts that name no concept.

python benchmarks/latent_samples.py MODEL REGISTRY DATA OUTPUT --guidance-scale 3.5 --size 320 256 [--unnamed]

The prompts are captions of DATA. A Flux model without a guidance embedding gets classifier-free guidance.
"""

import argparse
from pathlib import Path
from typing import Any

from PIL import Image

from diffusers_provenance import Registry, WatermarkedLDMPipeline
from diffusers_provenance.core import DEFAULT_FPR
from diffusers_provenance.evaluation import sampling
from diffusers_provenance.evaluation.counts import AttributionCounts
from diffusers_provenance.media.dataset import load_concept_dataset
from diffusers_provenance.reporting.counts import format_counts
from diffusers_provenance.runtime import get_default_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "registry", "data", "output"):
        parser.add_argument(name)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--guidance-scale", type=float, default=1.0)
    parser.add_argument("--size", type=int, nargs=2, default=(256, 256), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--unnamed", action="store_true", help="use each caption as the entire prompt")
    arguments = parser.parse_args()
    pipeline = WatermarkedLDMPipeline.from_pretrained(arguments.model).to(get_default_device())
    registry, scale = Registry.from_pretrained(arguments.registry), arguments.guidance_scale
    texts = sampling.select_captions(load_concept_dataset(arguments.data, with_captions=True), arguments.count)
    requests = sampling.build_requests(pipeline, arguments.count, [] if arguments.unnamed else None, texts)
    options = {"width": arguments.size[0], "height": arguments.size[1], "num_inference_steps": 20}

    def get_inputs(indices: list[int]) -> dict[str, Any]:
        prompts = {"prompt": [requests[index].prompt for index in indices], "negative_prompt": [""] * len(indices)}
        return options | prompts | {"true_cfg_scale" if hasattr(pipeline, "transformer") else "guidance_scale": scale}

    def save_output(image: Image.Image, sample: sampling.Sample) -> None:
        sample.path.parent.mkdir(parents=True, exist_ok=True)
        image.save(sample.path)

    samples = sampling.plan_samples(Path(arguments.output), requests, "image", 1000)
    samples = sampling.run_pipeline(pipeline, samples, get_inputs, save_output, 5, False)
    paths, labels = [sample.path for sample in samples], [sample.label for sample in samples]
    results = {f"fpr {fpr:g}": registry.attribute(paths, fpr) for fpr in (sampling.SAMPLE_FPR, DEFAULT_FPR)}
    results["wrong key"] = registry.with_random_key().attribute(paths, sampling.SAMPLE_FPR)
    counts = {name: AttributionCounts.from_outcomes(zip(labels, x, strict=True)) for name, x in results.items()}
    print(format_counts("Samples from pure noise", "test", counts))
    for name, items in results.items():
        print(f"{name}: {sum(item.verdict != 'not-found' for item in items)} of {len(items)} show the model")


if __name__ == "__main__":
    main()
