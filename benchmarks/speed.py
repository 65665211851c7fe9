"""Times each feature through Python, the command line and the app, on small and large inputs, and times the peers.

python benchmarks/speed.py PHOTOS MUSIC [--only image,latent,animation,audio,generate,commands,large,app]

Registries have 65,536 concepts. A command's memory is its peak, start-up included. The peers are those of `tools.py`.
"""

import argparse
import itertools
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from PIL import Image
from tools import (
    CONCEPT,
    MODALITIES,
    SAMPLING_RATE,
    THIS_PACKAGE,
    Modality,
    Tool,
    add_tile_decoder,
    create_registry,
    create_registry_tool,
    create_tools,
    load_inputs,
    simulate_latent_sample,
)

from diffusers_provenance.evaluation.attacks.image import IMAGE_ATTACKS
from diffusers_provenance.media.audio.blocks import resample
from diffusers_provenance.media.audio.reading import AudioStream
from diffusers_provenance.media.audio.writing import FORMATS, write_audio
from diffusers_provenance.media.image.reading import load_frames
from diffusers_provenance.reporting.tables import format_table

COMMAND = [sys.executable, "-m", "diffusers_provenance"]
# A child's peak memory includes its parent's, so a small intermediate process starts each command.
PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
ROUND_COUNT, FRAME_COUNT = 5, 200
FILE_SECTIONS = {"commands", "large", "app"}

type Rows = Iterator[list[str]]
type Inputs = dict[Modality, list[Any]]


def measure_seconds(function: Callable[[], Any]) -> float:
    """Return the wall-clock duration of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def compare_calls(title: str, calls_by_tool: dict[str, list[Callable[[], Any]]], round_count: int) -> list[str]:
    """Return a table row with this package's median and mean time, and each peer's median."""
    # Each tool's calls are spread evenly over a round, so that a change in system load affects all of the tools.
    schedule = sorted((index / len(x), name, index) for name, x in calls_by_tool.items() for index in range(len(x)))
    seconds = {name: np.empty((round_count, len(calls))) for name, calls in calls_by_tool.items()}
    for round_index, (_, name, index) in itertools.product(range(round_count), schedule):
        seconds[name][round_index, index] = measure_seconds(calls_by_tool[name][index])
    milliseconds = {name: 1000 * np.median(x, axis=0) for name, x in seconds.items()}
    baseline = median(own := milliseconds.pop(THIS_PACKAGE))
    peers = (f"{name} {median(x):.0f} ms ({median(x) / baseline:.1f}x)" for name, x in milliseconds.items())
    return [title, f"{baseline:.1f} ms (mean {mean(own):.1f})", "; ".join(peers)]


def measure_tools(tools: dict[str, Tool], inputs: list[Any], description: str, round_count: int) -> Rows:
    calls_by_operation: dict[str, dict[str, list[Callable[[], Any]]]] = defaultdict(dict)
    for name, tool in tools.items():
        originals = inputs if name == THIS_PACKAGE else inputs[:5]  # a peer's time does not depend on the content
        watermarked = list(map(tool.embed_watermark, originals))  # also a warm-up
        tool.detect_watermark(originals[0])
        operands = {"mark": originals, "attribute": watermarked, "search, unwatermarked,": originals}
        if isinstance(originals[0], Image.Image):
            operands["search, cropped,"] = list(map(IMAGE_ATTACKS["crop to half the area"], watermarked))
        for operation, items in operands.items():
            function = tool.embed_watermark if operation == "mark" else tool.detect_watermark
            calls_by_operation[operation][name] = [partial(function, item) for item in items]
    for operation, calls_by_tool in calls_by_operation.items():
        yield compare_calls(f"{operation} {description}", calls_by_tool, round_count)


def measure_modality(modality: Modality, inputs: Inputs, round_count: int) -> Rows:
    description = "a 512 px image" if modality == "image" else "10 s of audio"
    yield from measure_tools(create_tools(modality), inputs[modality], description, round_count)


def measure_latent_registry(photos: list[Image.Image], round_count: int) -> Rows:
    """Time the registry of a trained latent model, which has the tile's decoder beside its codec."""
    tool = create_registry_tool(registry := add_tile_decoder(create_registry("image")))
    peers = {name: x for name, x in create_tools("image").items() if name != THIS_PACKAGE}
    samples = [simulate_latent_sample(registry, photo) for photo in photos]
    operands = {
        "attribute a 512 px sample": samples,
        "attribute a marked 512 px image": list(map(tool.embed_watermark, photos)),
        "search, unwatermarked, a 512 px image": photos,
        "search, cropped, a 512 px sample": list(map(IMAGE_ATTACKS["crop to half the area"], samples)),
    }
    for title, items in operands.items():
        calls = {name: [partial(x.detect_watermark, item) for item in items[:5]] for name, x in peers.items()}
        calls[THIS_PACKAGE] = [partial(tool.detect_watermark, item) for item in items]
        detected_count = sum(map(tool.detect_watermark, items))
        yield compare_calls(f"{title} ({detected_count} of {len(items)} attributed)", calls, round_count)


def measure_animation(photo: Image.Image) -> Rows:
    """Time a GIF of 32 px that pans across `photo`."""
    registry, scene = create_registry("image"), photo.resize((FRAME_COUNT + 32,) * 2)
    frames = [scene.crop((index, index, index + 32, index + 32)) for index in range(FRAME_COUNT)]
    frames[0].save("in.gif", save_all=True, append_images=frames[1:])
    registry.attribute(frames[0])
    seconds = median(measure_seconds(partial(registry.mark_file, "in.gif", "out.gif", CONCEPT)) for _ in range(3))
    yield [f"mark a GIF of {FRAME_COUNT} frames", f"{1000 * seconds / FRAME_COUNT:.1f} ms a frame", ""]
    yield ["attribute it", f"{1000 * measure_seconds(partial(registry.attribute, 'out.gif')):.1f} ms", ""]
    for title, items in (("attribute each frame", load_frames("out.gif")), ("search each unwatermarked frame", frames)):
        yield [title, f"{1000 * measure_seconds(partial(registry.attribute, items)) / len(items):.1f} ms a frame", ""]


def measure_generation() -> Rows:
    from diffusers import DDIMPipeline, DDIMScheduler

    from diffusers_provenance import WatermarkedLDMPipeline

    pipeline = WatermarkedLDMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
    pipelines = [pipeline, DDIMPipeline(pipeline.unet, pipeline.scheduler)]
    for candidate in pipelines:
        candidate.set_progress_bar_config(disable=True)
    # Both make the same calls to one UNet, whose time varies far more than they differ, so it is also subtracted.
    signed_timestamps: list[float] = []
    pipeline.unet.register_forward_pre_hook(lambda *_: signed_timestamps.append(-time.perf_counter()))
    pipeline.unet.register_forward_hook(lambda *_: signed_timestamps.append(time.perf_counter()))

    def measure_pipeline(candidate: Callable[..., Any]) -> tuple[float, float]:
        """Return the total seconds, and those outside the UNet."""
        signed_timestamps.clear()
        seconds = measure_seconds(partial(candidate, batch_size=1, num_inference_steps=20))
        return seconds, seconds - sum(signed_timestamps)

    pairs = [list(map(measure_pipeline, pipelines[::order]))[::order] for order in (1, -1) * 2 * ROUND_COUNT]
    (total, overhead), (stock_total, stock_overhead) = np.median(pairs, axis=0)
    comparison = f"the stock pipeline {stock_total:.3f} s ({total / stock_total - 1:+.1%})"
    yield ["generate one CIFAR-10 sample", f"{total:.3f} s", comparison]
    comparison = f"{1000 * stock_overhead:.0f} ms ({(overhead - stock_overhead) / stock_total:+.1%} of a sample)"
    yield ["of which outside the UNet", f"{1000 * overhead:.0f} ms", comparison]


def measure_command(title: str, *arguments: object) -> list[str]:
    """Return a table row with the duration and the peak memory of one `provenance` command."""
    start_time = time.perf_counter()
    peak_kib = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *COMMAND, *map(str, arguments)])
    return [title, f"{time.perf_counter() - start_time:.1f} s", f"{int(peak_kib) / 2**20:.2f} GB"]


def measure_round_trip(description: str, registry: str, source: str) -> Rows:
    """Measure `mark`, which writes `marked-SOURCE`, and then `attribute` on its output."""
    target = f"marked-{source}"
    yield measure_command(f"mark {description}", "mark", registry, source, target, "--concept", CONCEPT, "--overwrite")
    yield measure_command(f"attribute {description}", "attribute", registry, target)


def measure_commands() -> Rows:
    yield measure_command("--help", "--help")
    yield from measure_round_trip("one image", "image", "one.png")
    yield from measure_round_trip("100 images", "image", "images")
    yield measure_command("audit 100 images", "audit", "image", "marked-images")
    yield measure_command("ledger of 100 images", "ledger", "image", "marked-images")
    yield from measure_round_trip("one audio clip", "audio", "one.wav")


def measure_large_inputs(inputs: Inputs) -> Rows:
    for megapixels in (12.5, 50):
        side = round(1000 * megapixels**0.5)
        inputs["image"][0].resize((side, side), Image.Resampling.BICUBIC).save("large.jpg", quality=92)
        yield from measure_round_trip(f"{megapixels} megapixels", "image", "large.jpg")
    clips = [resample(stream.read_all(), SAMPLING_RATE, 44_100).repeat(2, axis=0) for stream in inputs["audio"]]
    for minutes in (15, 60):
        count = round(minutes * 60 * 44_100 / clips[0].shape[1])
        stream = AudioStream(44_100, 2, partial(itertools.islice, itertools.cycle(clips), count), codec="flac", bits=16)
        write_audio(stream, Path("long.flac"), FORMATS[".flac"])
        yield from measure_round_trip(f"{minutes} minutes of stereo FLAC", "audio", "long.flac")
    for count in (250_000, 1_000_000):
        Path("names.txt").write_text("\n".join(f"c{index}" for index in range(count)))
        flags = ["--model-id", "many", "--concepts-file", "names.txt"]
        yield measure_command(f"init {count:,} concepts", "init", count, *flags)
        yield from measure_round_trip(f"one image among {count:,} concepts", str(count), "one.png")


def measure_app() -> Rows:
    from gradio_client import Client, handle_file

    subprocess.run(
        [*COMMAND, "mark", "image", "images", "uploads", "--concept", CONCEPT], check=True, capture_output=True
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*COMMAND, "serve", "image", "audio", "--port", str(port)], stdout=subprocess.DEVNULL) as app:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)) and app.poll() is None:
                time.sleep(0.2)
            time.sleep(1)
            client, files = Client(f"http://127.0.0.1:{port}", verbose=False), sorted(Path("uploads").iterdir())

            def measure_request(*paths: Path) -> float:
                return measure_seconds(lambda: client.predict(list(map(handle_file, paths)), api_name="/check"))

            yield ["the app, one image", f"{1000 * median(map(measure_request, files[:11])):.0f} ms", ""]
            yield ["the app, 20 images", f"{measure_request(*files[20:40]):.2f} s", ""]
            with ThreadPoolExecutor(8) as pool:
                yield ["the app, 8 concurrent requests", f"{max(pool.map(measure_request, files[40:48])):.2f} s", ""]
            yield ["the app, one unwatermarked audio clip", f"{1000 * measure_request(Path('one.wav')):.0f} ms", ""]
        finally:
            app.kill()


def write_files(photos: list[Image.Image], clip: AudioStream) -> None:
    """Write the inputs and the registries of the commands and the app to the working directory."""
    Path("images").mkdir()
    for index, photo in enumerate(photos):
        photo.save(f"images/{index:03d}.jpg", quality=92)
    photos[0].save("one.png")
    write_audio(clip, Path("one.wav"), FORMATS[".wav"])
    for modality in MODALITIES:
        create_registry(modality).save_pretrained(modality)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("music", type=Path)
    parser.add_argument("--only", default="image,latent,animation,audio,generate,commands,large,app")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    photos = load_inputs(arguments.photos, "image", 100)
    inputs: Inputs = {"image": photos[:: max(len(photos) // 20, 1)], "audio": load_inputs(arguments.music, "audio", 20)}
    sections = {
        "image": measure_modality("image", inputs, arguments.rounds),
        "latent": measure_latent_registry(inputs["image"], arguments.rounds),
        "animation": measure_animation(photos[0]),
        "audio": measure_modality("audio", inputs, arguments.rounds),
        "generate": measure_generation(),
        "commands": measure_commands(),
        "large": measure_large_inputs(inputs),
        "app": measure_app(),
    }
    if unknown := set(names := arguments.only.split(",")) - sections.keys():
        parser.error(f"--only has the unknown sections {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if FILE_SECTIONS.intersection(names):
            write_files(photos, inputs["audio"][0])
        for name in names:
            title = f"{name}, on {torch.get_num_threads()} threads"
            print(format_table(["operation", "time", "peers, or memory"], sections[name], title), flush=True)


if __name__ == "__main__":
    main()
