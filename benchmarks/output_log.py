"""Measures the output log: edited genuine outputs that it matches, copied watermarks that it flags, and look-up time.

python benchmarks/output_log.py image PHOTOS --tables cifar10.parquet styles.parquet
python benchmarks/output_log.py audio MUSIC

One concept owns every record. Each data set is split by index, and music by track: the even half, on which the
thresholds were chosen, gives the filler records, and the odd half gives the genuine outputs and the targets of copies.
The filler is that half's table images, and then random rotated crops of its photographs; or splices of its music at
random speeds. Genuine outputs are recorded last, which is the worst case for the index.

Every edit is looked up, whether or not the watermark survives it. A video is a pan across a photograph, without a
watermark. The time is the process CPU time of `identify_outputs`, from decoded pixels or samples, or from a video file.
"""

import argparse
import io
import itertools
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from forgery import forge_and_remove
from PIL import Image, ImageOps
from tools import create_registry, list_media_files

from diffusers_provenance import Attribution, Match, OutputLog, Registry
from diffusers_provenance.evaluation.attacks.audio import AUDIO_ATTACKS
from diffusers_provenance.evaluation.attacks.image import IMAGE_ATTACKS, crop_area
from diffusers_provenance.media.audio.blocks import compute_stream_log_mel
from diffusers_provenance.media.audio.reading import AudioStream, load_audio
from diffusers_provenance.media.image.reading import DecodedImage, load_image
from diffusers_provenance.media.video.writing import write_video
from diffusers_provenance.outputs import thumbnails
from diffusers_provenance.outputs.database import open_transaction
from diffusers_provenance.outputs.descriptors import describe_indexed_windows
from diffusers_provenance.reporting.tables import format_table

CONCEPT, COPY = "c0", "copied watermark"
STATUSES = ("matched", "matched to another", "partial", "unmatched", "inconclusive")


class Trials:
    """Records outputs, looks up queries, and counts the outcomes by data set and edit."""

    def __init__(self, registry: Registry, output_log: OutputLog) -> None:
        self.codebook, self.output_log = registry.codebook, output_log
        self.outcomes, self.milliseconds = defaultdict(Counter), defaultdict(list)

    def record_output(self, output: Any) -> str:
        return self.output_log.record_output(output, self.codebook, CONCEPT, deduplicate=True).id

    def run_query(self, data_set: str, edit: str, source: Any, expected_id: str | None = None) -> None:
        result, start = Attribution("attributed", None, 0, [Match(CONCEPT, 0)]), time.process_time()
        (output,) = self.output_log.identify_outputs(source, result, self.codebook).concepts[0].outputs
        self.milliseconds[data_set].append(1000 * (time.process_time() - start))
        is_wrong = output.status == "matched" and output.id != expected_id
        self.outcomes[data_set, edit]["matched to another" if is_wrong else output.status] += 1

    def print_tables(self) -> None:
        rows, totals = defaultdict(dict), defaultdict(Counter)
        for (data_set, edit), counts in self.outcomes.items():
            totals[data_set, COPY if edit == COPY else "genuine, edited"] += counts
            if edit != COPY:
                rows[edit][data_set] = f"{counts['matched']}/{counts.total()}"
        cells = [[edit, *(row.get(name, "") for name in self.milliseconds)] for edit, row in rows.items()]
        print(format_table(["edit", *self.milliseconds], cells, "Matched to the right output"))
        cells = [[*key, counts.total(), *(counts[status] for status in STATUSES)] for key, counts in totals.items()]
        print(format_table(["data", "queries", "count", *STATUSES], cells))
        cells = [[name, *np.percentile(times, [50, 95, 99]).round(1)] for name, times in self.milliseconds.items()]
        print(format_table(["data", "median, ms", "95th percentile", "99th percentile"], cells))
        print(f"{self.output_log.count_records():,} records in {self.output_log.path.stat().st_size / 1e6:.0f} MB")


def insert_filler(trials: Trials, fingerprints: Iterator[list[thumbnails.Thumbnail]], record_count: int) -> None:
    """Fill the log up to `record_count` in one transaction, without decoding any media."""
    codebook, missing_count = trials.codebook, max(record_count - trials.output_log.count_records(), 0)
    keys = [(codebook.model_id, codebook.modality, codebook.get_concept(CONCEPT).code)]
    fields = datetime.now(UTC).isoformat(), codebook.model_id, f'["{CONCEPT}"]', codebook.modality
    with open_transaction(trials.output_log.path, "write") as database:
        database.connection.execute("PRAGMA cache_size = -500000")
        for planes in itertools.islice(fingerprints, missing_count):
            fingerprint = [(plane, describe_indexed_windows(plane)) for plane in planes]
            database.insert_output((str(uuid.uuid7()), *fields), keys, fingerprint)


def iter_image_filler(photos: list[Image.Image], images: list[Image.Image]) -> Iterator[list[thumbnails.Thumbnail]]:
    random, reduced = np.random.default_rng(0), [ImageOps.fit(photo.convert("L"), (160, 160)) for photo in photos]

    def crop_randomly(photo: Image.Image) -> Image.Image:
        scale, angle = random.uniform(0.6, 1.8), random.normal(0, 0.2) + np.pi / 2 * random.integers(4)
        matrix = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        margin = 30 * np.abs(matrix[0]).sum()
        shift = random.uniform(margin, 160 - margin, 2) - matrix @ [30, 30]
        coefficients = np.column_stack([matrix, shift]).ravel().tolist()
        return photo.transform((60, 60), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)

    for image in itertools.chain(images, map(crop_randomly, itertools.cycle(reduced))):
        yield [thumbnails.create_image_thumbnail(np.asarray(image.convert("L"), np.float32))]


def iter_audio_filler(clips: list[AudioStream]) -> Iterator[list[thumbnails.Thumbnail]]:
    random = np.random.default_rng(0)
    segments = [thumbnails.create_audio_thumbnails(compute_stream_log_mel(clip).numpy())[0] for clip in clips]
    levels = np.hstack(segments)
    while True:  # each record has 10 s, from four excerpts with their own speed and pitch
        starts, speeds = random.integers(levels.shape[1] - 64, size=4), random.uniform(0.7, 1.4, 4)
        excerpts = [levels[:, (x + speed * np.arange(32)).astype(int)] for x, speed in zip(starts, speeds, strict=True)]
        yield [np.hstack([np.roll(excerpt, random.integers(-3, 4), axis=0) for excerpt in excerpts])]


def load_table(path: Path) -> list[Image.Image]:
    return [Image.open(io.BytesIO(row["bytes"])) for row in pq.read_table(path, columns=["image"])["image"].to_pylist()]


def create_pan(photo: Image.Image) -> list[Image.Image]:
    return [photo.resize((256, 256), box=(3 * x, x, 3 * x + 384 - x, 384)) for x in range(32)]


def run_video_trials(trials: Trials, photos: list[Image.Image], targets: list[Image.Image], path: Path) -> None:
    edits = {
        "H.264, CRF 28, half size": lambda frames: [frame.resize((128, 128)) for frame in frames],
        "H.264, CRF 28, a third of the frames, cropped": lambda frames: [crop_area(x, 0.5) for x in frames[15:26]],
    }
    for frames in map(create_pan, photos):
        output_id = trials.record_output(frames)
        for name, edit in edits.items():
            write_video(edit(frames), path, 16, crf=28)
            trials.run_query("video", name, path, output_id)
    for target in targets:
        write_video([frame.resize((128, 128)) for frame in create_pan(target)[::4]], path, 4, crf=28)
        trials.run_query("video", COPY, path)


def run_image_trials(trials: Trials, registry: Registry, arguments: argparse.Namespace, directory: Path) -> None:
    files = list_media_files(arguments.data, "image")
    data_sets = {"photos": [ImageOps.fit(Image.open(file).convert("RGB"), (512, 512)) for file in files]}
    data_sets |= {path.stem: load_table(path) for path in arguments.tables}
    photos, *tables = (images[::2] for images in data_sets.values())
    insert_filler(trials, iter_image_filler(photos, list(itertools.chain(*tables))), arguments.records)
    count, payload = arguments.count, registry.get_payloads([CONCEPT])
    for name, images in data_sets.items():
        step = max(len(images) // 2 // (count + arguments.copies), 1)  # a table may be sorted by class
        held_out = [image.convert("RGB") for image in images[1 :: 2 * step]]
        stride = len(held_out) // count
        for image in held_out[::stride][:count]:
            output = DecodedImage(registry.codec.embed_payload(load_image(image).pixels, payload).clamp(0, 1)).to_pil()
            output_id = trials.record_output(output)
            for edit, attack in IMAGE_ATTACKS.items():
                trials.run_query(name, edit, attack(output), output_id)
        targets = [image for index, image in enumerate(held_out) if index % stride or index >= stride * count]
        for target in targets[: arguments.copies]:
            trials.run_query(name, COPY, forge_and_remove(output, target)[0])
        if name == "photos":
            video_photos = targets[: count // 4], targets[count // 4 : count]
    run_video_trials(trials, *video_photos, directory / "video.mp4")


def run_audio_trials(trials: Trials, registry: Registry, arguments: argparse.Namespace, directory: Path) -> None:
    """A copy is a clip of an unlogged track that is marked with the key, which is a perfect forgery."""
    files = list_media_files(arguments.data, "audio")
    tracks = [list(group) for _, group in itertools.groupby(files, lambda x: (x.parent, x.stem.rpartition("_")[0]))]
    filler = [load_audio(file) for track in tracks[::2] for file in track]
    insert_filler(trials, iter_audio_filler(filler), arguments.records)

    def mark_clip(file: Path) -> AudioStream:
        return AudioStream.from_samples(registry.mark(file, CONCEPT), load_audio(file).rate)

    for track in tracks[1::4][: arguments.count]:
        output_id = trials.record_output(output := mark_clip(track[0]))
        for edit, attack in AUDIO_ATTACKS.items():
            trials.run_query("music", edit, attack(output).load_into_memory(), output_id)
    for file in list(itertools.chain(*tracks[3::4]))[: arguments.copies]:
        trials.run_query("music", COPY, mark_clip(file))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modality", choices=["image", "audio"])
    parser.add_argument("data", type=Path, help="photographs, or clips named <track>_<start>")
    parser.add_argument("--tables", type=Path, nargs="*", default=[], help="Parquet files with an image column")
    parser.add_argument("--records", type=int, default=100_000, help="filler records")
    parser.add_argument("--count", type=int, default=30, help="genuine outputs of each data set")
    parser.add_argument("--copies", type=int, default=200, help="copies of each data set, at most")
    parser.add_argument("--output-log", type=Path, help="keep the log in this file, and reuse its filler")
    arguments = parser.parse_args()
    registry = create_registry(arguments.modality, concept_count=1, seed=0)
    with tempfile.TemporaryDirectory() as directory:
        trials = Trials(registry, OutputLog(arguments.output_log or Path(directory, "outputs.sqlite")))
        run_trials = {"image": run_image_trials, "audio": run_audio_trials}[arguments.modality]
        run_trials(trials, registry, arguments, Path(directory))
        trials.print_tables()


if __name__ == "__main__":
    main()
