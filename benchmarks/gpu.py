"""Times marking and attribution on a CUDA GPU and on the same machine's CPU, and sampling against the stock pipeline.

python benchmarks/gpu.py PHOTOS MUSIC [--only batch,files,generate] [--profile]

`batch` compares one call for 256 images with a loop over them. `--profile` adds each such call's costliest parts.
"""

import argparse
import cProfile
import pstats
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from speed import ROUND_COUNT, Rows, measure_seconds
from tools import (
    CONCEPT,
    MODALITIES,
    SAMPLING_RATE,
    Modality,
    add_tile_decoder,
    create_registry,
    load_inputs,
    simulate_latent_sample,
)
lazy from full_size_model import create_full_size_pipeline

from diffusers_provenance import Registry, WatermarkedLDMPipeline
from diffusers_provenance.reporting.tables import format_table

PROFILE_ROW_COUNT = 14


def measure_interleaved(calls: list[Callable[[], Any]]) -> list[float]:
    """Return each call's median seconds, after a warm-up. A call copies its result to the CPU, which synchronizes."""
    rounds = [list(map(measure_seconds, calls)) for _ in range(1 + ROUND_COUNT)][1:]
    return [median(durations) for durations in zip(*rounds, strict=True)]


def format_peak_memory() -> str:
    return f"{torch.cuda.max_memory_allocated() / 1e9:.2f}"


def print_profile(title: str, call: Callable[[], Any]) -> None:
    """Print the operators with the most GPU time, and this package's functions with the most host time."""
    with torch.profiler.profile() as profile:
        call()
    events = [event for event in profile.key_averages() if event.key.startswith("aten::")]
    events.sort(key=lambda event: -event.self_device_time_total)
    print(f"{title}: {sum(event.self_device_time_total for event in events) / 1000:.0f} ms on the GPU")
    print(
        ", ".join(f"{x.key} {x.self_device_time_total / 1000:.1f} ms ({x.count})" for x in events[:PROFILE_ROW_COUNT])
    )
    with cProfile.Profile() as host_profile:
        call()
    functions = pstats.Stats(host_profile).get_stats_profile().func_profiles
    ranked = sorted(functions.items(), key=lambda item: -item[1].cumtime)
    own = [f"{name} {1000 * x.cumtime:.0f} ms" for name, x in ranked if "diffusers_provenance" in x.file_name]
    print(", ".join(own[: 3 * PROFILE_ROW_COUNT]), flush=True)


def measure_batches(directory: Path, count: int, is_profiled: bool) -> Rows:
    """Time `count` distinct images. A loop over slow items is timed on a part of them, and scaled."""
    photos = load_inputs(directory, "image", count)
    photos = [*photos, *map(ImageOps.mirror, photos)][:count]
    plain = create_registry("image", seed=0).to("cuda")
    latent = add_tile_decoder(Registry.from_bytes(plain.to_bytes())).to("cuda")
    marked, samples = plain.mark(photos, CONCEPT), [simulate_latent_sample(latent, photo) for photo in photos]
    marked_tensor, photo_tensor = (torch.from_numpy(np.stack(x)).cuda().permute(0, 3, 1, 2) for x in (marked, photos))
    attribute, mark = Registry.attribute, partial(Registry.mark, concept=CONCEPT)
    workloads: list[tuple[str, Callable[..., Any], Registry, Any, list[Image.Image], int]] = [
        ("attribute, PIL images", attribute, plain, marked, marked, 1),
        ("attribute, a GPU tensor", attribute, plain, marked_tensor, marked, 1),
        ("search, unwatermarked", attribute, plain, photos, photos, 5),
        ("attribute a latent model's samples", attribute, latent, samples, samples, 3),
        ("mark, PIL images", mark, plain, photos, photos, 11),
        ("mark, a GPU tensor", mark, plain, photo_tensor, photos, 11),
    ]
    loop_seconds: dict[tuple[int, int], list[float]] = {}
    for title, function, registry, batch, items, stride in workloads:
        torch.cuda.reset_peak_memory_stats()
        call = partial(function, registry, batch)
        seconds, peak = min(measure_seconds(call) for _ in range(3)), format_peak_memory()
        if (key := (id(function), id(items))) not in loop_seconds:
            loop_seconds[key] = []
            for device in ("cpu", "cuda"):
                function(registry.to(device), items[0])
                durations = [measure_seconds(partial(function, registry, item)) for item in items[::stride]]
                loop_seconds[key].append(len(items) * float(np.mean(durations)))
        loops = [f"{1000 * x:.0f} ms ({x / seconds:.1f}x)" for x in loop_seconds[key]]
        yield [title, f"{1000 * seconds:.0f} ms", *loops, peak]
        if is_profiled:
            print_profile(title, call)


def list_workloads(photos: list[Image.Image], clips: list[np.ndarray]) -> list[tuple[Modality, str, Any]]:
    """Return the modality, the description and the input of each workload."""
    return [
        ("image", "a 512 px image", photos[0]),
        ("image", f"{len(photos)} images", photos),
        ("image", "12.5 megapixels", photos[0].resize((3536, 3536), Image.Resampling.BICUBIC)),
        ("audio", "10 s of audio", clips[0]),
        ("audio", f"{len(clips)} clips", clips),
        ("audio", f"{len(clips)} clips, concatenated", np.concatenate(clips, axis=1)),
    ]


def measure_files(photos: Path, music: Path) -> Rows:
    serialized = {modality: create_registry(modality).to_bytes() for modality in MODALITIES}
    registries = {
        modality: [Registry.from_bytes(data).to(device) for device in ("cuda", "cpu")]
        for modality, data in serialized.items()
    }
    clips = [stream.read_all() for stream in load_inputs(music, "audio", 32)]
    for modality, description, original in list_workloads(load_inputs(photos, "image", 32), clips):
        pair, options = registries[modality], {"sampling_rate": SAMPLING_RATE} if modality == "audio" else {}
        watermarked = pair[0].mark(original, CONCEPT, **options)
        calls_by_operation: dict[str, list[Callable[[], Any]]] = {
            "mark": [partial(registry.mark, original, CONCEPT, **options) for registry in pair],
            "attribute": [partial(registry.attribute, watermarked, **options) for registry in pair],
            "search, unwatermarked,": [partial(registry.attribute, original, **options) for registry in pair],
        }
        for operation, calls in calls_by_operation.items():
            torch.cuda.reset_peak_memory_stats()
            cells = [f"{1000 * seconds:.1f} ms" for seconds in measure_interleaved(calls)]
            yield [f"{operation} {description}", *cells, format_peak_memory()]


def measure_generation() -> Rows:
    with torch.device("cuda"):
        stock = create_full_size_pipeline(real_autoencoder=False)
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config)  # recreates its tensors on the CPU
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        pipelines = [WatermarkedLDMPipeline.from_pipe(stock).to(dtype=dtype), stock.to(dtype=dtype)]
        for pipeline in pipelines:
            pipeline.set_progress_bar_config(disable=True)
        torch.cuda.reset_peak_memory_stats()
        durations = measure_interleaved([partial(x, "", num_inference_steps=20, guidance_scale=7.5) for x in pipelines])
        yield [str(dtype), *(f"{seconds:.3f} s" for seconds in durations), format_peak_memory()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("music", type=Path)
    parser.add_argument("--only", default="batch,files,generate")
    parser.add_argument("--count", type=int, default=256)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    cpu_header = f"CPU, {torch.get_num_threads()} threads"
    batch_header = [f"{arguments.count} images", "one call on the GPU", f"a loop on the {cpu_header}", "on the GPU"]
    sections = {
        "batch": (batch_header, measure_batches(arguments.photos, arguments.count, arguments.profile)),
        "files": (["operation", "GPU", cpu_header], measure_files(arguments.photos, arguments.music)),
        "generate": (["512 px, 20 steps", "this package", "stock"], measure_generation()),
    }
    for name in arguments.only.split(","):
        header, rows = sections[name]
        print(format_table([*header, "peak GB on the GPU"], rows, torch.cuda.get_device_name()), flush=True)


if __name__ == "__main__":
    main()
