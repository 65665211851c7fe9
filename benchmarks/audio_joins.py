"""Measures how often every concept and its spans are detected in a concatenation or a mix of watermarked clips.

python benchmarks/audio_joins.py MUSIC_DIRECTORY SPEECH_DIRECTORY

Parts are cut at random sample offsets. A span is correct if both ends are within `--tolerance` seconds.
"""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tools import SAMPLING_RATE, create_registry

from diffusers_provenance.media.audio.blocks import resample
from diffusers_provenance.media.audio.reading import Samples, load_audio

# Each letter is a concept, "-" is an unwatermarked part, and "+" mixes two clips at equal RMS.
LAYOUTS = ("AB", "A-B", "ABA", "ABC", "ABCDE", "A-B-CDA-EFGB-", "A+B")


class Clip(NamedTuple):
    name: str
    original: Samples
    watermarked: Samples


def create_trial(
    layout: str, load_clip: Callable[[int], Clip], clip_count: int, max_seconds: float, rng: np.random.Generator
) -> tuple[Samples, dict[str, list[tuple[float, float]]]]:
    """Return the samples, and the expected spans of each concept."""
    symbols = sorted(set(layout) - {"+"})
    clips = dict(zip(symbols, map(load_clip, rng.choice(clip_count, len(symbols), replace=False)), strict=True))
    parts, start = [], 0.0
    expected: dict[str, list[tuple[float, float]]] = {}
    max_seconds = min(max_seconds, *(len(clip.watermarked) / SAMPLING_RATE for clip in clips.values()))
    length = int(rng.uniform(4, max_seconds) * SAMPLING_RATE)
    for symbol in layout.replace("+", ""):
        samples = clips[symbol].original if symbol == "-" else clips[symbol].watermarked
        offset = rng.integers(len(samples) - length + 1)
        parts.append(samples[offset : offset + length])
        if symbol != "-":
            expected.setdefault(clips[symbol].name, []).append((start, start + length / SAMPLING_RATE))
        if "+" not in layout:
            start, length = start + length / SAMPLING_RATE, int(rng.uniform(4, max_seconds) * SAMPLING_RATE)
    if "+" in layout:
        return np.sum([0.03 * part / part.std() for part in parts], axis=0), expected
    return np.concatenate(parts), expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--max_seconds", type=float, default=7, help="parts last from 4 s to this")
    parser.add_argument("--tolerance", type=float, default=1.0)
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS)
    parser.add_argument("--seed", type=int, default=0, help="determines the key, the clips and the cuts")
    arguments = parser.parse_args()
    registry = create_registry("audio", 1000, arguments.seed)
    print("| Data | Layout | Trials | All concepts found | All spans correct | Concepts found | Wrong concepts |")
    print("|---|---|---|---|---|---|---|")
    for directory in arguments.directories:
        rng = np.random.default_rng(arguments.seed)
        paths = sorted(path for path in directory.rglob("*") if path.suffix in (".ogg", ".flac", ".wav"))
        paths = [paths[index] for index in rng.permutation(len(paths))]

        @cache
        def load_clip(index: int, paths: list[Path] = paths) -> Clip:
            stream = load_audio(paths[index])
            samples = resample(stream.read_all().mean(axis=0), stream.rate, SAMPLING_RATE)
            return Clip(f"c{index}", samples, registry.mark(samples, f"c{index}", sampling_rate=SAMPLING_RATE))

        for layout in arguments.layouts:
            complete_count = located_count = incorrect_count = detected_count = expected_count = 0
            for _ in range(arguments.trials):
                samples, expected = create_trial(layout, load_clip, len(paths), arguments.max_seconds, rng)
                result = registry.attribute(samples, sampling_rate=SAMPLING_RATE)
                actual = {match.name: match.spans for match in result.concepts}
                complete_count += actual.keys() >= expected.keys()
                located_count += all(
                    len(actual.get(name, ())) == len(spans) and np.allclose(actual[name], spans, 0, arguments.tolerance)
                    for name, spans in expected.items()
                )
                incorrect_count += len(actual.keys() - expected.keys())
                detected_count += len(actual.keys() & expected.keys())
                expected_count += len(expected)
            cells = [directory.name, layout, arguments.trials, complete_count, located_count]
            cells += [f"{detected_count} of {expected_count}", incorrect_count]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
