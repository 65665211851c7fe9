"""Serves many customers from several threads, and attributes every output after saving it.

python benchmarks/serving.py --call-count 16

The tiny pipelines are those of the tests, with random weights. `google/ddpm-cifar10-32` is a trained model, sampled
with DDIM. Each call generates two outputs, each for a random customer. Audio is saved as 16-bit WAV, and
images and frames as PNG. A video is correct if each of its frames is. If a call fails, both outputs count as refused.
"""

import argparse
import io
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from diffusers import DDIMPipeline
from tools import MODALITIES, SAMPLING_RATE, create_registry

from diffusers_provenance import CannotCarryMark, Registry, watermark_pipeline
from diffusers_provenance.reporting.tables import format_table
lazy from tests.helpers.serving import SERVED_FAMILIES, create_served_pipeline

TRAINED_MODEL = "google/ddpm-cifar10-32"
OUTCOMES = ("correct", "incorrect", "no concept", "refused")


def load_family(family: str, step_count: int) -> tuple[Any, dict[str, Any], str]:
    """Return a stock pipeline, the arguments of a call with two outputs, and the output's media field."""
    if family != TRAINED_MODEL:
        pipeline, kwargs, field_name = create_served_pipeline(family)
        return pipeline, kwargs | {"prompt": ["a fox", "a cat"]}, field_name
    pipeline = DDIMPipeline.from_pretrained(family, use_safetensors=True)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, {"batch_size": 2, "num_inference_steps": step_count}, "images"


def encode_item(item: Any, field_name: str) -> bytes:
    """Return the file of an image, a frame or an audio clip."""
    file = io.BytesIO()
    if field_name == "audios":
        soundfile.write(file, item, SAMPLING_RATE, "PCM_16", format="WAV")
    else:
        item.save(file, "PNG")
    return file.getvalue()


def measure_family(family: str, registries: dict[str, Registry], arguments: argparse.Namespace) -> Counter[str]:
    """Count the outcomes of concurrent calls of one watermarked pipeline."""
    stock, kwargs, field_name = load_family(family, arguments.step_count)
    registry = registries["audio" if field_name == "audios" else "image"]
    pipeline = watermark_pipeline(stock, registry)

    def serve_request(index: int) -> list[str]:
        customers = np.random.default_rng([index, *family.encode()]).integers(arguments.customer_count, size=2)
        concepts, generator = [f"c{customer}" for customer in customers], torch.Generator().manual_seed(index)
        try:
            items = getattr(pipeline(**kwargs, generator=generator, concepts=concepts), field_name)
        except CannotCarryMark:
            return ["refused"] * len(concepts)
        outcomes = []
        for item, concept in zip(items, concepts, strict=True):
            files = [encode_item(part, field_name) for part in (item if field_name == "frames" else [item])]
            names = [{match.name for match in result.concepts} for result in registry.attribute(files)]
            is_incorrect = any(group - {concept} for group in names)
            outcomes.append("incorrect" if is_incorrect else "correct" if all(names) else "no concept")
        return outcomes

    with ThreadPoolExecutor(arguments.thread_count) as pool:
        return Counter(x for outcomes in pool.map(serve_request, range(arguments.call_count)) for x in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", help="by default, every tiny family and the trained model")
    parser.add_argument("--customer-count", type=int, default=100_000)
    parser.add_argument("--thread-count", type=int, default=8)
    parser.add_argument("--call-count", type=int, default=16, help="for each family")
    parser.add_argument("--step-count", type=int, default=10, help="of the trained model")
    parser.add_argument("--seed", type=int, default=0, help="determines the keys")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1]))  # for `tests`
    registries = {name: create_registry(name, arguments.customer_count, arguments.seed) for name in MODALITIES}
    families = arguments.families or [*SERVED_FAMILIES, TRAINED_MODEL]
    counts = {family: measure_family(family, registries, arguments) for family in families}
    counts["all"] = sum(counts.values(), Counter())
    rows = [[family, count.total(), *(count[outcome] for outcome in OUTCOMES)] for family, count in counts.items()]
    print(format_table(["pipeline", "outputs", *OUTCOMES], rows))


if __name__ == "__main__":
    main()
