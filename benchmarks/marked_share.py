"""Writes a third party's training set, in which a fraction of the images carry one concept's watermark.

python benchmarks/marked_share.py REGISTRY SOURCE OUTPUT_DIRECTORY --concept ana --share 0.1

SOURCE is any image dataset that training accepts. An image that cannot carry the watermark is written unchanged.
"""

import argparse
from contextlib import suppress
from pathlib import Path

from diffusers_provenance import CannotCarryMark, Registry
from diffusers_provenance.core.progress import track_progress
from diffusers_provenance.media.dataset.loading import load_concept_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("registry")
    parser.add_argument("source")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--concept", required=True)
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--count", type=int, default=2000)
    arguments = parser.parse_args()

    registry, dataset = Registry.from_pretrained(arguments.registry), load_concept_dataset(arguments.source)
    (directory := arguments.output_directory / "found").mkdir(parents=True)
    watermarked_count = 0
    for file_index, sample_index in enumerate(track_progress(dataset.sample_stratified(arguments.count), "Marking")):
        image = dataset.load_sample(sample_index).to_pil()
        if file_index < arguments.share * arguments.count:
            with suppress(CannotCarryMark):
                image = registry.mark(image, arguments.concept)
                watermarked_count += 1
        image.save(directory / f"{file_index:05d}.png")
    print(f"{watermarked_count:,} of {arguments.count:,} files are watermarked.")


if __name__ == "__main__":
    main()
