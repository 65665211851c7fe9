"""Measures the ledger's time, memory and share estimates, on a directory of images with known shares.

python benchmarks/ledger_shares.py REGISTRY SAMPLES UNMARKED --files 100000

SAMPLES has a directory of a model's samples for each concept. Half of them calibrate recall. The others are mixed with
10% of unwatermarked images from UNMARKED. Each file's first pixel encodes its index, so that the ledger counts none as
a duplicate. The first run is killed after 20 s, and the second resumes it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
from PIL import Image


def write_dataset(samples: Path, unmarked: Path, file_count: int) -> dict[str, float]:
    """Write the directories `calibration` and `mixed`, and return each concept's share. `""` is unwatermarked."""
    pools = {path.name: sorted(path.iterdir()) for path in sorted(samples.iterdir()) if path.is_dir()}
    weights = 0.5 ** np.arange(len(pools))
    fractions = dict(zip(pools, 0.9 * weights / weights.sum(), strict=True)) | {"": 0.1}
    for name, files in pools.items():
        Path("calibration", name).mkdir(parents=True)
        for file in files[::2]:
            Path("calibration", name, file.name).symlink_to(file)
    pools = {name: files[1::2] for name, files in pools.items()} | {"": sorted(unmarked.rglob("*.png"))}
    rng = np.random.default_rng(0)
    for index, name in enumerate(rng.choice(list(fractions), file_count, p=list(fractions.values()))):
        (path := Path(f"mixed/{index // 1000:03d}/{index:06d}.png")).parent.mkdir(parents=True, exist_ok=True)
        image = Image.open(pools[name][rng.integers(len(pools[name]))]).convert("RGB")
        image.putpixel((0, 0), tuple(index.to_bytes(3)))
        image.save(path, compress_level=1)
    return fractions


def run_ledger(registry: Path) -> tuple[float, float]:
    """Run and resume the ledger. Return the total seconds, and the second run's peak memory in GB."""
    command = [sys.executable, "-m", "diffusers_provenance", "ledger", str(registry), "mixed"]
    command += ["--calibration", "calibration"]
    start_time = time.perf_counter()
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(command, timeout=20, stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if exit_status := os.waitstatus_to_exitcode(wait_status):
        raise subprocess.CalledProcessError(exit_status, command)
    return time.perf_counter() - start_time, usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("registry", "samples", "unmarked"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--files", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        fractions = write_dataset(arguments.samples, arguments.unmarked, arguments.files)
        seconds, gigabytes = run_ledger(arguments.registry)
        statement = json.loads(Path("ledger/ledger.json").read_text())
    print(f"{arguments.files:,} files in {seconds:.0f} s and {gigabytes:.2f} GB")
    for contributor in statement["contributors"]:
        for row in contributor["concepts"]:
            if row["name"] in fractions:
                corrected = "{corrected_share:.3f} ({corrected_low:.3f} to {corrected_high:.3f})".format(**row)
                print(
                    f"{row['name']}: true {fractions[row['name']]:.3f}, observed {row['share']:.3f}, "
                    f"recall {row['recall']:.2f}, corrected {corrected}"
                )


if __name__ == "__main__":
    main()
