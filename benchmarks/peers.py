"""Compares robustness with the peers of `tools.py`, on the same inputs, in memory.

python benchmarks/peers.py image PHOTOS --count 20
python benchmarks/peers.py audio MUSIC --count 20
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from tools import MODALITIES, THIS_PACKAGE, Tool, create_tools, load_inputs

from diffusers_provenance.core.progress import track_progress
from diffusers_provenance.evaluation.handlers import EVALUATION_HANDLERS, EvaluationHandler
from diffusers_provenance.reporting.tables import format_table


def measure_tool(tool: Tool, inputs: list[Any], handler: EvaluationHandler) -> dict[str, str]:
    """Return the median distortions, and the detection counts of the originals and after each attack."""
    detection_counts: Counter[str] = Counter()
    distortions = defaultdict(list)
    for original in track_progress(inputs, "Measuring"):
        watermarked = tool.embed_watermark(original)
        for name, value in handler.compute_file_distortion(original, watermarked).items():
            distortions[f"{name}, dB"].append(value)
        detection_counts["false positives"] += tool.detect_watermark(original)
        detection_counts["unedited"] += tool.detect_watermark(watermarked)
        for name, attack in handler.attacks.items():
            detection_counts[name] += tool.detect_watermark(attack(watermarked))
    medians = {name: f"{median(values):.1f}" for name, values in distortions.items()}
    return medians | {name: f"{count}/{len(inputs)}" for name, count in detection_counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modality", choices=MODALITIES)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=20)
    arguments = parser.parse_args()
    inputs = load_inputs(arguments.directory, arguments.modality, arguments.count)
    handler = EVALUATION_HANDLERS[arguments.modality]
    columns = {name: measure_tool(tool, inputs, handler) for name, tool in create_tools(arguments.modality).items()}
    rows = [[metric, *(column[metric] for column in columns.values())] for metric in columns[THIS_PACKAGE]]
    print(format_table(["", *columns], rows))


if __name__ == "__main__":
    main()
