"""Converts the outcome of a command into an exit status."""

import os
import sys
from collections.abc import Callable

from ..core import MarksNotLearned, ProvenanceError


def run_reporting_errors(command: Callable[[], int]) -> int:
    """Return the status of `command`, or that of its error, which is printed. Standard output is flushed by then."""
    try:
        status = int(command())
        sys.stdout.flush()  # raises here, not at exit, if the pipe is closed
        return status
    except BrokenPipeError:  # as in `provenance attribute ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ProvenanceError, MarksNotLearned, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 2 if isinstance(error, ProvenanceError) else 1)
