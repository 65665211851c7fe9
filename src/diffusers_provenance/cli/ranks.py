"""Runs `mark`, `attribute`, `audit` or `ledger` in one process, or on the ranks of `accelerate launch`."""

import signal
import threading
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

from .. import __version__
from ..core import ProvenanceError
from ..core.interrupts import exit_immediately
from ..jobs import Cluster, Processor, Runner, join_cluster
from ..jobs.chunks import handle_chunk
from ..jobs.cluster import Message
from ..registry import Registries, Registry
from .status import run_reporting_errors

type CreateProcessor = Callable[[Namespace, Registries], Processor]
type RunJob = Callable[[Namespace, Registries, Runner], int]


def _describe_call(arguments: Namespace) -> dict[str, str]:
    return {"version": __version__} | {name: str(value) for name, value in vars(arguments).items()}


def _collect_registries(members: list[Registry], cluster: Cluster) -> Registries:
    return Registries(registry.to(cluster.device) if cluster.device else registry for registry in members)


@dataclass
class _Worker:
    """A rank other than 0. Its first request has rank 0's call and registries, and all others have a chunk."""

    arguments: Namespace
    create_processor: CreateProcessor
    cluster: Cluster
    process: Processor | None = None

    def handle_request(self, request: Message) -> Message:
        if self.process:
            return handle_chunk(self.process, request)
        for name, value in _describe_call(self.arguments).items():
            if (expected := request.header.get(name)) != value:
                rule = "every rank needs the same command line and version"
                raise ProvenanceError(f"its {name} is {value}, but that of rank 0 is {expected}; {rule}")
        registries = _collect_registries(list(map(Registry.from_bytes, request.blobs)), self.cluster)
        self.process = self.create_processor(self.arguments, registries)
        return Message({})


def run_on_ranks(arguments: Namespace, create_processor: CreateProcessor, run_job: RunJob) -> int:
    """Return the status of `run_job`, on every rank.

    Args:
        arguments: The command line.
        create_processor: Runs on every rank. The registries are those that rank 0 has loaded.
        run_job: Runs on rank 0, with a runner that distributes inputs to the processors.
    """
    cluster = join_cluster()
    if cluster.channels and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, exit_immediately)  # which the launcher sends after another rank has died
    if cluster.rank:
        return cluster.serve_requests(_Worker(arguments, create_processor, cluster).handle_request)

    def coordinate_job() -> int:
        names = [arguments.registry, *getattr(arguments, "also", ())]
        registries = _collect_registries(list(map(Registry.from_pretrained, names)), cluster)
        process = create_processor(arguments, registries)
        if cluster.channels:
            cluster.broadcast_request(Message(_describe_call(arguments), [x.to_bytes() for x in registries.members]))
        with Runner(process, cluster.channels) as runner:
            return run_job(arguments, registries, runner)

    status = 1
    try:  # the error is printed first, because a launcher kills all ranks when one exits with a non-zero status
        status = run_reporting_errors(coordinate_job)
    finally:
        cluster.stop_workers(status)
    return status
