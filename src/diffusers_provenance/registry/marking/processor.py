"""The part of a marking job that runs on every rank."""

from collections.abc import Sequence

from ...credentials import Signer
from ...jobs import Input, Result
from ...media.inputs import open_input
from ..file_marking import mark_files
from ..registry import Registry


def _find_read_error(item: Input) -> OSError | None:
    """A broken link is reported as such, although its concept may be unknown too."""
    try:
        open_input(item.path).close()
    except OSError as error:
        return error
    return None


def mark_inputs(registry: Registry, signer: Signer | None, inputs: Sequence[Input]) -> list[Result]:
    """Write each input's `output_path` with the `concepts` in its options, and return its `warnings` or `error`."""
    jobs = [(item.path, str(item.output_path), item.options["concepts"]) for item in inputs]
    results = []
    for item, result in zip(inputs, mark_files(registry, jobs, signer), strict=True):
        if isinstance(result, Exception):
            message = item.describe_error(_find_read_error(item) or result)
            results.append(Result({"error": message.replace(str(item.output_path), item.options["target"])}))
        else:
            results.append(Result({"warnings": result}))
    return results
