"""The `provenance` command.

Each subcommand is the function `run_command` in the module of its name. The module is imported only when the
subcommand runs, so `--help` is instant. Results are printed on standard output; the log goes to standard error.
"""

import atexit
import gc
import io
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from importlib import import_module

lazy from tqdm import tqdm

from ..core.garbage_collection import pause_garbage_collection
from ..core.interrupts import INTERRUPTED_STATUS, exit_immediately
from .status import run_reporting_errors
lazy from ..core.cpu_contention import limit_spin_waiting
lazy from ..reporting.console import log_to_console
lazy from .parser import build_parser

# These create servers, worker processes or system temporary directories, which a `KeyboardInterrupt` must release.
_UNWINDING_COMMANDS = {"evaluate", "publish", "quickstart", "serve"}


def _set_interrupt_handler(handler: Callable[..., object]) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # a shell starts background jobs with SIGINT ignored
        signal.signal(signal.SIGINT, handler)


def _configure_process(command: str) -> None:
    """Apply the process-wide settings that follow the import of `command`'s module."""
    gc.freeze()  # later collections need not scan the objects that the imports created
    # Skip the collection at exit too, unless Triton is loaded: it would print a long report of leaked objects.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())
    # tqdm's default lock is a semaphore, which multiprocessing reports as leaked after an immediate exit.
    tqdm.set_lock(threading.RLock())
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name that the locale cannot encode must not abort a batch
        sys.stdout.reconfigure(errors="backslashreplace")
    if command in _UNWINDING_COMMANDS:
        _set_interrupt_handler(signal.default_int_handler)


def _run_command(argv: Sequence[str] | None) -> int:
    arguments = build_parser().parse_args(argv)
    with pause_garbage_collection():
        module = import_module(f".{arguments.command.replace('-', '_')}", __name__)
        if argv is None:
            _configure_process(arguments.command)
    with log_to_console(info_stream=sys.stderr), limit_spin_waiting():
        return module.run_command(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand.

    Args:
        argv: The arguments. By default they come from `sys.argv`, and process-wide state such as the SIGINT handler
            is configured too.

    Returns:
        The exit status: 0 if every file was processed, 1 if some file was not, 2 for invalid usage, 130 after Ctrl-C.
    """
    if argv is None:
        _set_interrupt_handler(exit_immediately)
    try:
        return run_reporting_errors(lambda: _run_command(argv))
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    finally:
        if argv is None:
            _set_interrupt_handler(exit_immediately)
