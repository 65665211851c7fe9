"""`provenance quickstart`."""

from argparse import Namespace

from ..core import MarksNotLearned
from ..evaluation.criteria import MIN_OVERALL_RATE
from ..evaluation.sampling import SAMPLE_FPR
from ..quickstart.run import ALL_CONCEPTS, run_quickstart
from ..reporting.counts import format_counts


def run_command(arguments: Namespace) -> int:
    """Run the quickstart, and print how many of its samples were attributed."""
    counts = run_quickstart(arguments.output, arguments.data, arguments.steps, arguments.modality)
    registry, samples = arguments.output / "registry", arguments.output / "samples"
    print(format_counts(f"{samples}, at fpr {SAMPLE_FPR:g}", "concept", counts))
    if (rate := counts[ALL_CONCEPTS].attribution_rate) < MIN_OVERALL_RATE:
        raise MarksNotLearned(f"Only {rate:.0%} of the samples were attributed: raise --steps.")
    print(f"Open {samples}.png, then try: provenance attribute {registry} {samples}")
    return 0
