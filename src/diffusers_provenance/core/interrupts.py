"""Ctrl-C handling: removal of temporary files, and sections that must not be interrupted."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from shutil import rmtree

INTERRUPTED_STATUS = 130

_temporary_paths: set[os.PathLike[str]] = set()
_temporary_paths_lock = threading.RLock()


def _remove_path(path: os.PathLike[str]) -> None:
    rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)  # noqa: PTH108


@contextmanager
def remove_afterwards[P: os.PathLike[str]](path: P) -> Iterator[P]:
    """Remove the file or directory `path` when the block ends, or when `exit_immediately` ends the process."""
    with _temporary_paths_lock:
        _temporary_paths.add(path)
    try:
        yield path
    finally:
        _remove_path(path)
        _temporary_paths.discard(path)


def exit_immediately(signal_number: int, *_: object) -> None:
    """Handle a signal without raising: extension modules may discard a `KeyboardInterrupt`, or abort on it."""
    with _temporary_paths_lock:
        for path in list(_temporary_paths):
            _remove_path(path)
        os._exit(128 + signal_number)


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Deliver a SIGINT only after the block. Python runs signal handlers on the main thread alone."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)
