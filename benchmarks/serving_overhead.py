"""Compares the time that `watermark_pipeline` adds to a call with that of a 20-step sample at SD 1.5's size.

python benchmarks/serving_overhead.py PHOTOS

The sample's time is extrapolated: it is 20 times one UNet step with classifier-free guidance at 512 x 512 px, with
random weights. It omits the text encoder and the autoencoder, so the overhead is an upper bound. The watermarked call
is that of a pipeline which returns a 512 x 512 px photograph, since a random UNet's samples are noise.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import torch
from full_size_model import create_full_size_unet
from tools import create_registry, load_inputs

from diffusers_provenance import watermark_pipeline
from diffusers_provenance.reporting.tables import format_table
lazy from tests.helpers.serving import EchoPipeline

STEP_COUNT = 20


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the wall time of one call, including its queued GPU work."""
    start = perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter() - start


@torch.no_grad()
def measure_step(device: torch.device, repeat_count: int) -> float:
    """Return the minimum time of a UNet step, in float16 on a GPU and in float32 on a CPU."""
    options = {"device": device, "dtype": torch.float16 if device.type == "cuda" else torch.float32}
    unet = create_full_size_unet().to(**options).eval()
    latents, embeddings = torch.randn(2, 4, 64, 64, **options), torch.randn(2, 77, 768, **options)
    return min(measure_seconds(lambda: unet(latents, 500, embeddings), device) for _ in range(repeat_count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--repeat-count", type=int, default=3, help="of the UNet step")
    parser.add_argument("--customer-count", type=int, default=100_000)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1]))  # for `tests`
    registry = create_registry("image", arguments.customer_count, seed=0).to(arguments.device)
    photos = load_inputs(arguments.photos, "image", arguments.count)
    sample_seconds = STEP_COUNT * measure_step(arguments.device, arguments.repeat_count)

    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name, output_log in {"marking": None, "marking and logging": Path(directory, "outputs.sqlite")}.items():
            pipeline = watermark_pipeline(EchoPipeline(), registry, concept="c0", output_log=output_log)
            pipeline(photos[:1])  # derives the codewords
            seconds = [measure_seconds(partial(pipeline, [photo]), arguments.device) for photo in photos]
            milliseconds = [f"{1000 * summarize(seconds):.0f}" for summarize in (median, mean, max)]
            rows.append([name, *milliseconds, f"{mean(seconds) / sample_seconds:.3%}"])
    print(f"{STEP_COUNT} UNet steps, extrapolated from one: {sample_seconds:.2f} s on {arguments.device}")
    print(format_table(["added by", "median, ms", "mean, ms", "maximum, ms", "mean overhead"], rows))


if __name__ == "__main__":
    main()
