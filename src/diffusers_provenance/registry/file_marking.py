"""Writes watermarked copies of files, and signs them."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..core import PathLike, ProvenanceError
from ..core.storage import create_temporary_path
from ..credentials import Signer, read_credentials
from ..runtime import map_ordered
from .handlers.base import FileJob, FileResult, capture_error
lazy from .registry import Names, Registry


def mark_files(
    registry: Registry, jobs: Sequence[tuple[PathLike, PathLike, Names]], signer: Signer | None = None
) -> list[FileResult]:
    """Return the warnings or the error of `Registry.mark_file` for each source, target and concept in `jobs`.

    Images of one shape are marked in batches.
    """

    def prepare_job(source: Path, target: Path, concept: Names) -> FileJob:
        if source.exists() and target.exists() and target.samefile(source):
            raise ProvenanceError(f"{target} is the input itself; choose another output")
        names = registry.resolve_names(concept)
        path = target if signer is None else temporary_paths.enter_context(create_temporary_path(target, target.suffix))
        return FileJob(source, path, names)

    def finish_job(index: int, messages: FileResult) -> FileResult:
        if isinstance(messages, Exception):
            return messages
        source, path, names = prepared[index]
        if signer is not None:
            signer.sign(path, Path(jobs[index][1]), registry.codebook, names, source)
        elif read_credentials(source):
            return [*messages, "not kept: its Content Credentials, which only a signed copy carries"]
        return messages

    results, prepared = dict[int, FileResult](), dict[int, FileJob]()
    with ExitStack() as temporary_paths:
        for index, (source, target, concept) in enumerate(jobs):
            job = capture_error(partial(prepare_job, Path(source), Path(target), concept))
            if isinstance(job, FileJob):
                prepared[index] = job
            else:
                results[index] = job
        marked = zip(prepared, registry.handler.mark_files(list(prepared.values())), strict=True)
        finishers = [partial(finish_job, index, messages) for index, messages in marked]
        results.update(zip(prepared, map_ordered(capture_error, finishers), strict=True))
    return [results[index] for index in range(len(jobs))]
