"""Measures attribution of watermarked videos after H.264 compression at half size.

python benchmarks/video.py PHOTOS --count 100

Each clip pans and zooms over one photograph, at random offsets. `watermark_pipeline` marks its frames with a concept of
its own. They are resized, encoded by x264 with its default preset, and attributed as a file. The controls are the same
clips without a watermark, and the watermarked files under a wrong key.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from tools import create_registry, list_media_files

from diffusers_provenance import CannotCarryMark, watermark_pipeline
from diffusers_provenance.core.statistics import compute_binomial_interval
from diffusers_provenance.evaluation.quality import compute_psnr
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.media.video.writing import write_video
from diffusers_provenance.reporting.tables import format_table


class PanPipeline(DiffusionPipeline):
    """Takes the place of a video model: it moves a window between two random crops of a photograph."""

    def __init__(self) -> None:
        super().__init__()
        self.register_to_config()

    def __call__(self, path: Path, size: tuple[int, int], frame_count: int, seed: int) -> dict[str, list]:
        photo, random = load_image(path).to_pil().convert("RGB"), np.random.default_rng(seed)
        max_extent = np.multiply(size, np.divide(photo.size, size).min())
        boxes = []
        for zoom in random.uniform(0.7, 0.95, 2):
            corner = random.uniform(0, 1, 2) * (photo.size - zoom * max_extent)
            boxes.append([*corner, *(corner + zoom * max_extent)])
        path_boxes = np.linspace(*boxes, frame_count).tolist()
        return {"frames": [[photo.resize(size, Image.Resampling.LANCZOS, tuple(box)) for box in path_boxes]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--size", type=int, nargs=2, default=(832, 480), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--frame-count", type=int, default=33)
    parser.add_argument("--frame-rate", type=float, default=16)
    parser.add_argument("--crf", type=int, default=28)
    parser.add_argument("--scale", type=float, default=0.5)
    parser.add_argument("--concept-count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="determines the key and the pans")
    parser.add_argument("--output-directory", type=Path, help="keeps the encoded files")
    arguments = parser.parse_args()
    registry = create_registry("image", arguments.concept_count, arguments.seed)
    wrong_key_registry = create_registry("image", arguments.concept_count, arguments.seed + 1)
    stock = PanPipeline()
    pipeline, files = watermark_pipeline(stock, registry), list_media_files(arguments.photos, "image")
    files = files[:: max(len(files) // arguments.count, 1)][: arguments.count]
    encoded_size = tuple(round(side * arguments.scale) for side in arguments.size)

    outcomes, psnrs = defaultdict(list), []
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := arguments.output_directory or Path(temporary_directory)).mkdir(parents=True, exist_ok=True)

        def encode_clip(frames: list[Image.Image], name: str) -> Path:
            resized = (frame.resize(encoded_size, Image.Resampling.BICUBIC) for frame in frames)
            write_video(resized, directory / name, arguments.frame_rate, crf=arguments.crf)
            return directory / name

        for index, file in enumerate(files):
            concept = f"c{index % arguments.concept_count}"
            inputs = file, tuple(arguments.size), arguments.frame_count, arguments.seed * len(files) + index
            (original,) = stock(*inputs)["frames"]
            try:
                (marked,) = pipeline(*inputs, concepts=[concept])["frames"]
            except CannotCarryMark:
                outcomes["watermarked"].append("not found")
                continue
            pixels = [torch.cat([load_image(frame).pixels for frame in frames[::8]]) for frames in (marked, original)]
            psnrs.append(float(compute_psnr(*pixels).mean()))
            results = {"watermarked": registry.attribute(path := encode_clip(marked, f"{index}-marked.mp4"))}
            results["unwatermarked"] = registry.attribute(encode_clip(original, f"{index}-original.mp4"))
            results["wrong key"] = wrong_key_registry.attribute(path)
            for name, result in results.items():
                names = [match.name for match in result.concepts]
                outcomes[name].append("correct" if names == [concept] else "incorrect" if names else "not found")

    rows = []
    for name, values in outcomes.items():
        low, high = compute_binomial_interval(values.count("correct"), len(values))
        counts = [values.count(outcome) for outcome in ("correct", "incorrect", "not found")]
        rows.append([name, len(values), *counts, f"{low:.1%} to {high:.1%}"])
    print(format_table(["clips", "count", "correct", "incorrect", "no concept", "95% interval"], rows))
    print(f"PSNR before encoding: median {median(psnrs):.1f} dB, minimum {min(psnrs):.1f} dB")


if __name__ == "__main__":
    main()
