"""`provenance audit`."""

import json
import logging
from argparse import Namespace
from functools import partial

from ..core import check_fpr, prefix_path
from ..jobs import Processor, Runner
from ..jobs.sources import check_locations_exist
from ..registry import Audit, Registries
from ..registry.audit.job import analyze_inputs, audit_sources
from ..reporting.audit_report import check_audit_directory, save_audit_report
from ..reporting.tables import format_table
from .arguments import list_sources
from .ranks import run_on_ranks

logger = logging.getLogger(__name__)

_CHECKPOINT_FILE = ".audit.unfinished.safetensors"


def _format_audit(audit: Audit) -> str:
    names = list(audit.p_values)[:5]
    rows = [[p.samples, *(f"{p.p_values.get(name, 1):.2g}" for name in names), f"{p.decoy:.2g}"] for p in audit.curve]
    table = format_table(["outputs", *names, f"best of {len(audit.decoys)} null keys"], rows, "p-values")
    matches = ", ".join(f"{x.name} ({'revoked, ' * x.revoked}p = {x.p_value:.2g})" for x in audit.concepts)
    verdict = f"{audit.verdict}: {matches}" if matches else audit.verdict
    source = f" Registry: {audit.model}." if audit.model else ""
    warning = " Its key is compromised, so anyone may have forged the watermark." * audit.key_compromised
    return f"{table}\n{verdict}, from {audit.samples:,} distinct outputs at fpr {audit.fpr:g}.{source}{warning}"


def _create_processor(arguments: Namespace, registries: Registries) -> Processor:
    check_fpr(arguments.fpr)
    return partial(analyze_inputs, registries, arguments.fpr)


def _run_job(arguments: Namespace, registries: Registries, runner: Runner) -> int:
    check_locations_exist(arguments.paths)
    sources = list_sources(arguments, arguments.paths, registries.modalities)
    fingerprints = [x for registry in registries.members for x in registry.codebook.key_fingerprints]
    if arguments.output:
        check_audit_directory(arguments.output, *fingerprints)
    checkpoint = arguments.journal or (arguments.output and arguments.output / _CHECKPOINT_FILE)
    audit = audit_sources(registries, sources, runner, arguments.fpr, checkpoint)
    errors = [prefix_path(record["file"], record["error"]) for record in audit.files if "error" in record]
    for error in errors:
        logger.error(f"error: {error}")
    if arguments.output:
        save_audit_report(audit, arguments.output, *fingerprints)
        (arguments.output / _CHECKPOINT_FILE).unlink(missing_ok=True)
        logger.info(f"Report: {arguments.output / 'audit.html'}")
    print(json.dumps(audit.to_dict()) if arguments.json else "\n\n".join(map(_format_audit, (audit, *audit.others))))
    return int(bool(errors))


def run_command(arguments: Namespace) -> int:
    """Pool the evidence of many files, and print the result."""
    return run_on_ranks(arguments, _create_processor, _run_job)
