"""Generates samples from any model, including an unwatermarked one, which `provenance generate` rejects.

python benchmarks/draw.py MODEL OUTPUT_DIRECTORY COUNT
"""

import argparse
import warnings
from pathlib import Path

import torch

from diffusers_provenance.evaluation.sampling import build_requests, generate_samples
from diffusers_provenance.pipelines.auto import load_pipeline
from diffusers_provenance.runtime import get_default_device, has_native_bf16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype = torch.bfloat16 if has_native_bf16(get_default_device()) else torch.float32
    pipeline = load_pipeline(arguments.model, dtype=dtype).to(get_default_device())
    requests = build_requests(pipeline, arguments.count)
    generate_samples(pipeline, arguments.output_directory, requests, steps=20, seed=1000)


if __name__ == "__main__":
    main()
