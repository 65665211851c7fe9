"""Runs one command on many small watermarked images, in one process and on two ranks, with one core for each.

python benchmarks/large_jobs.py PHOTOS --count 100000

It compares the outputs, and reports each rank's CPU time and its peak memory early and late in the run. It needs Linux.
"""

import argparse
import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image, ImageOps

CONCEPTS, SIDE, SAMPLE_SECONDS = [f"c{index}" for index in range(0, 65_536, 4096)], 32, 0.25
RANK_MODE = "run-rank"  # the first argument with which this script starts itself
EARLY_FRACTION = 0.1  # of the run, by when the chunks have their final size


def write_inputs(directory: Path, photos: Path, file_count: int) -> None:
    """Write the registry, and distinct files in one directory, which is the worst case for its listing."""
    from tools import create_registry, list_media_files

    (registry := create_registry("image", seed=0)).save_pretrained(directory / "registry")
    originals = [
        ImageOps.fit(Image.open(file).convert("RGB"), (SIDE, SIDE))
        for file in list_media_files(photos, "image")[: len(CONCEPTS)]
    ]
    marked = list(map(np.array, registry.mark_batch(originals, CONCEPTS[: len(originals)])))
    (directory / "inputs").mkdir()
    for index in range(file_count):
        pixels = marked[index % len(marked)]
        pixels[0, :, 0] = pixels[0, :, 0] & 254 | index >> np.arange(SIDE) & 1  # the index, in the lowest bits of a row
        Image.fromarray(pixels).save(directory / f"inputs/{index:07}.png", compress_level=1)


def run_rank(command: list[str]) -> int:
    """Run `provenance`, and write its times and its memory, from the end of its imports, to `rank-N.json`."""
    rank = int(os.environ.get("RANK", 0))
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    from diffusers_provenance.cli import main, ranks

    process, join_cluster, resident_bytes, start_times = psutil.Process(), ranks.join_cluster, [], []

    def sample_memory() -> None:
        while True:
            resident_bytes.append(process.memory_info().rss)
            time.sleep(SAMPLE_SECONDS)

    def start_measuring() -> Any:
        cluster = join_cluster()
        start_times.extend([time.perf_counter(), time.process_time()])
        threading.Thread(target=sample_memory, daemon=True).start()
        return cluster

    ranks.join_cluster, sys.argv[1:] = start_measuring, command
    status = main()
    report = {"wall": time.perf_counter() - start_times[0], "cpu": time.process_time() - start_times[1]}
    report["early"] = max(resident_bytes[: int(EARLY_FRACTION * len(resident_bytes)) + 1])
    Path(f"rank-{rank}.json").write_text(json.dumps(report | {"peak": max(resident_bytes)}))
    return status


def measure_run(directory: Path, command: str, rank_count: int) -> tuple[float, float, str]:
    """Print a row for each rank. Returns the seconds with and without the start-up, and a hash of the results."""
    launcher = []
    if rank_count > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = ["--main_process_ip=127.0.0.1", f"--main_process_port={server.getsockname()[1]}"]
        launcher = ["-m", "accelerate.commands.launch", "--quiet", "--multi_gpu", f"--num_processes={rank_count}"]
        launcher += address
    options = [f"--output=ledger-{rank_count}"] if command == "ledger" else ["--json"]
    arguments = [sys.executable, *launcher, str(Path(__file__).resolve()), RANK_MODE, command]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    start = time.perf_counter()
    with (result := directory / "stdout").open("wb") as output:
        arguments += ["registry", "inputs", *options]
        subprocess.run(arguments, cwd=directory, env=environment, stdout=output, check=True)
    seconds = time.perf_counter() - start
    reports = [json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(rank_count)]
    for rank, report in enumerate(reports):
        memory = f"{report['early'] / 1e6:.0f} | {report['peak'] / 1e6:.0f}"
        print(f"| {rank} of {rank_count} | {seconds:.1f} | {report['wall']:.1f} | {report['cpu']:.1f} | {memory} |")
    content = (directory / f"ledger-{rank_count}/files.jsonl" if command == "ledger" else result).read_bytes()
    print(f"{content.count(b'"verdict": "attributed"'):,} attributed", file=sys.stderr)
    return seconds, reports[0]["wall"], hashlib.sha256(content).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of photographs, of which 16 are reduced and marked")
    parser.add_argument("--count", type=int, default=100_000, help="the number of files")
    parser.add_argument("--command", choices=["attribute", "ledger", "audit"], default="attribute")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), arguments.photos, arguments.count)
        print("| Rank | Seconds | Without start-up | CPU seconds | Peak MB, first tenth | Peak MB |")
        print("|---|---|---|---|---|---|", flush=True)
        one, two = (measure_run(Path(directory), arguments.command, rank_count) for rank_count in (1, 2))
    print(f"Two ranks: {one[0] / two[0]:.2f}x the speed, and {one[1] / two[1]:.2f}x without the start-up")
    print("The results are identical" if one[2] == two[2] else "THE RESULTS DIFFER")


if __name__ == "__main__":
    if sys.argv[1:2] == [RANK_MODE]:
        sys.exit(run_rank(sys.argv[2:]))
    main()
