"""`provenance attribute`."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import batched
from typing import Any

from ..core import Attribution, Match, ProvenanceError, check_fpr, hash_file, track_progress, write_file
from ..credentials import Credentials, Signer, read_anchors
from ..jobs import Input, Journal, Result, Runner, Sources
from ..jobs.journal import lock_journal, read_header
from ..registry import Registries
from ..reporting.tables import format_table
from ..runtime import map_ordered
from .arguments import list_sources, load_signer
from .ranks import run_on_ranks
lazy from ..outputs import OutputLog
lazy from ..signed_results import sign_result

_JOURNAL_VERSION, _ROWS_PER_TABLE = 1, 1000
_HEADER = ("file", "verdict", "model", "key", "concepts", "p-value", "output log", "Content Credentials")
_OPTIONAL_COLUMN_START = _HEADER.index("output log")
_ERROR_FIELDS: dict[str, Any] = {"verdict": "error", "model": None, "p_value": None, "concepts": []}
_ERROR_FIELDS |= {"key_fingerprint": None, "key_compromised": False}


def _format_concept(match: Match) -> str:
    notes = ["revoked"] * match.revoked + [f"{start:.1f} to {end:.1f} s" for start, end in match.spans]
    return (match.display_name or match.name) + (f" ({', '.join(notes)})" if notes else "")


def _format_outputs(matches: list[Match]) -> str:
    return "; ".join(f"{x.name}: " * (len(matches) > 1) + str(output) for x in matches for output in x.outputs)


def _iter_rows(name: str, best: Attribution, credentials: Credentials | None) -> Iterator[list[str]]:
    for result in (best, *best.others):
        key = f"{result.key_fingerprint}{' (compromised)' * result.key_compromised}" if result.model else ""
        row = [name, result.verdict, result.model or "", key, ", ".join(map(_format_concept, result.concepts))]
        summary = str(credentials) if credentials and result is best else ""
        yield [*row, f"{result.p_value:.2g}", _format_outputs(result.concepts), summary]


@dataclass(frozen=True)
class _Attributor:
    """Its records have the `fields` of a JSON line, the `rows` of the table, and a signed file's `sha256`."""

    registries: Registries
    fpr: float
    anchors: str | None
    output_log: OutputLog | None
    signer: Signer | None

    def __call__(self, inputs: Sequence[Input]) -> list[Result]:
        results = self.registries.iter_attributions([x.path for x in inputs], self.fpr, output_log=self.output_log)
        pairs = list(zip(inputs, results, strict=True))
        return list(map_ordered(lambda pair: Result(self._build_record(*pair)), pairs))

    def _build_record(self, item: Input, result: Attribution | ProvenanceError) -> dict[str, Any]:
        if isinstance(result, ProvenanceError):
            return {"error": item.describe_error(result)}
        fields, record = result.to_dict() | {"error": None}, {}
        try:
            if credentials := self.registries.read_credentials(item.path, result, self.anchors):
                fields["credentials"] = credentials.to_dict()
            if self.signer:
                fields["signed_result"] = sign_result(item.path, result, self.registries, self.signer, fpr=self.fpr)
                record["sha256"] = hash_file(item.path)
        except (ProvenanceError, OSError) as error:
            return {"error": item.describe_error(error)}
        return {"fields": fields, "rows": list(_iter_rows(item.name, result, credentials)), **record}


def _create_attributor(arguments: Namespace, registries: Registries) -> _Attributor:
    check_fpr(arguments.fpr)
    if arguments.signed_results and not arguments.certificate:
        raise ProvenanceError("--signed-results needs --certificate and --signing-key")
    if arguments.certificate and not (arguments.json or arguments.signed_results):
        raise ProvenanceError("--certificate needs --json or --signed-results, since the table has no signatures")
    output_log = OutputLog(arguments.output_log, create=False) if arguments.output_log else None
    anchors, signer = read_anchors(arguments.trust_anchors), load_signer(arguments)
    return _Attributor(registries, arguments.fpr, anchors, output_log, signer)


def _open_journal(arguments: Namespace, registries: Registries, stack: ExitStack) -> Journal:
    read_header(arguments.journal, ["attribute"], _JOURNAL_VERSION)
    stack.enter_context(lock_journal(arguments.journal))
    settings = {"registries": [registry.compute_digest() for registry in registries.members], "fpr": arguments.fpr}
    settings |= {name: hash_file(x) for name in ("trust_anchors", "certificate") if (x := getattr(arguments, name))}
    if path := arguments.output_log:
        settings["output_log"] = [str(path), OutputLog(path, create=False).count_records()]
    return stack.enter_context(Journal(arguments.journal, {"format_version": _JOURNAL_VERSION, "attribute": settings}))


def _iter_records(
    arguments: Namespace, sources: Sources, runner: Runner, journal: Journal | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each input's name and record, after storing its signed result."""
    outcomes = runner.process_inputs(sources.iter_inputs(), journal.find_record if journal else None)
    for item, record, _, is_new in track_progress(outcomes, "Attributing", sources.input_count):
        if journal and is_new:
            journal.append_record(item, record)
        try:
            if arguments.signed_results and "sha256" in record:
                token = record["fields"]["signed_result"]
                write_file(arguments.signed_results / f"{record['sha256']}.jws", token.encode())
        except OSError as error:
            record = {"error": str(error)}
        if error_message := record.get("error"):
            row = [item.name, "error", "", "", error_message, "", "", ""]
            record = {"fields": _ERROR_FIELDS | {"error": error_message}, "rows": [row]}
        yield item.name, record


def _print_table(records: Iterable[dict[str, Any]]) -> None:
    rows = [row for record in records for row in record["rows"]]
    columns = [x for x in range(len(_HEADER)) if x < _OPTIONAL_COLUMN_START or any(row[x] for row in rows)]
    print(format_table([_HEADER[x] for x in columns], [[row[x] for x in columns] for row in rows]))


def _run_job(arguments: Namespace, registries: Registries, runner: Runner) -> int:
    sources, verdicts = list_sources(arguments, arguments.paths, registries.input_modalities), Counter[str]()
    with ExitStack() as stack:
        journal = _open_journal(arguments, registries, stack) if arguments.journal else None
        records = _iter_records(arguments, sources, runner, journal)
        for page in batched(records, 1 if arguments.json else _ROWS_PER_TABLE, strict=False):
            verdicts.update(record["fields"]["verdict"] for _, record in page)
            if arguments.json:
                print(*(json.dumps({"file": name, **record["fields"]}) for name, record in page), flush=True)
            else:
                _print_table(record for _, record in page)
    if not arguments.json:
        print(*(f"{count:,} {verdict}," for verdict, count in verdicts.most_common()), f"at fpr {arguments.fpr:g}")
    return int("error" in verdicts)


def run_command(arguments: Namespace) -> int:
    """Print the attribution of each file, as a table or as JSON Lines."""
    return run_on_ranks(arguments, _create_attributor, _run_job)
