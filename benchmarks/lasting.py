"""Measures a model's attribution rate under other samplers, step counts and precisions.

python benchmarks/lasting.py REGISTRY MODEL [MODEL...] --count 40

Further models, such as one that was fine-tuned on unwatermarked data, are sampled only with 20 DDIM steps in bfloat16.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from diffusers_provenance import Registry
from diffusers_provenance.evaluation.counts import AttributionCounts
from diffusers_provenance.evaluation.sampling import SAMPLE_FPR, build_requests, generate_samples
from diffusers_provenance.pipelines.auto import load_pipeline
from diffusers_provenance.reporting.counts import format_counts
from diffusers_provenance.runtime import get_default_device


class SamplerConfig(NamedTuple):
    scheduler: str = "DDIM"
    steps: int = 20
    dtype: str = "bfloat16"


SAMPLER_CONFIGS = [
    *(SamplerConfig(dtype=dtype) for dtype in ("float32", "bfloat16", "float16")),
    *(SamplerConfig(steps=steps) for steps in (5, 10, 50)),
    *map(SamplerConfig, ("DDPM", "EulerDiscrete", "EulerAncestralDiscrete", "DPMSolverMultistep")),
]


class Float32Accumulation(TorchFunctionMode):
    """Accumulates float16 products in float32, as a GPU does. The CPU's float16 kernels take minutes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func in (F.conv2d, F.linear, F.scaled_dot_product_attention)
        if is_product and args[0].is_cpu and args[0].dtype == torch.half:
            return func(*(a.float() if torch.is_tensor(a) else a for a in args), **kwargs or {}).half()
        return func(*args, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("registry")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--prompt", action="append", default=[])
    parser.add_argument("--guidance-scale", type=float)
    parser.add_argument("--dtype", help="sample the first model only in this precision")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    registry, counts_by_name = Registry.from_pretrained(arguments.registry), {}
    runs = [(arguments.models[0], config) for config in SAMPLER_CONFIGS if arguments.dtype in (None, config.dtype)]
    runs += [(model, SamplerConfig()) for model in arguments.models[1:]]
    for model, (scheduler, steps, dtype) in runs:
        pipeline = load_pipeline(model, dtype=getattr(torch, dtype)).to(get_default_device())
        pipeline.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(pipeline.scheduler.config)
        requests = build_requests(pipeline, arguments.count, texts=arguments.prompt)
        with tempfile.TemporaryDirectory() as directory:
            with Float32Accumulation():
                samples = generate_samples(
                    pipeline, Path(directory), requests, steps=steps, guidance_scale=arguments.guidance_scale
                )
            outcomes = [(sample.label, registry.attribute(sample.path, SAMPLE_FPR)) for sample in samples]
            p_value = registry.audit(sample.path for sample in samples if sample.label == samples[0].label).p_value
        name = f"{model}: {scheduler}, {steps} steps, {dtype}; one concept pooled, p = {p_value:.0e}"
        counts_by_name[name] = AttributionCounts.from_outcomes(outcomes)
    print(format_counts(f"At fpr {SAMPLE_FPR:g}", "samples", counts_by_name))


if __name__ == "__main__":
    main()
