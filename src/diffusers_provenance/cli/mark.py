"""`provenance mark`."""

from argparse import Namespace
from functools import partial

from ..core import hash_file
from ..jobs import Processor, Runner
from ..registry import Registries
from ..registry.marking import MarkingPlan, mark_inputs, run_marking
from .arguments import list_sources, load_signer
from .ranks import run_on_ranks
lazy from ..outputs import OutputLog


def _create_processor(arguments: Namespace, registries: Registries) -> Processor:
    return partial(mark_inputs, registries.members[0], load_signer(arguments))


def _run_job(arguments: Namespace, registries: Registries, runner: Runner) -> int:
    sources = list_sources(arguments, [arguments.input], registries.modalities, is_exclusive=True)
    plan = MarkingPlan(arguments.input, sources, arguments.output, arguments.concept or (), arguments.concept_column)
    plan.check((registry := registries.members[0]).codebook)
    output_log = OutputLog(arguments.output_log) if arguments.output_log else None
    settings = {"columns": arguments.column, "output_log": str(arguments.output_log)}
    settings["certificate"] = arguments.certificate and hash_file(arguments.certificate)
    counts = run_marking(
        plan, registry, runner, overwrite=arguments.overwrite, output_log=output_log, settings=settings
    )
    print(f"Marked {counts.marked:,} of {counts.marked + counts.failed:,} files into {arguments.output}")
    return int(bool(counts.failed))


def run_command(arguments: Namespace) -> int:
    """Write watermarked copies of the input. All checks of the arguments precede the first write."""
    return run_on_ranks(arguments, _create_processor, _run_job)
