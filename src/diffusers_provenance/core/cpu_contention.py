"""Keeps PyTorch's OpenMP threads from spin-waiting while other processes compete for the cores.

GNU OpenMP spins for milliseconds at the end of each operator. If the thread that it waits for has been preempted, each
operator takes a time slice of the scheduler, and a small model becomes 20 times slower. The usual remedies do not suit
a library: `OMP_WAIT_POLICY` is read once, when torch is imported, and slows an idle machine, and fewer threads would
round differently, so that a result would depend on the load.

The runtime stops spinning while it manages more threads than there are CPUs (see `GOMP_SPINCOUNT` in its manual).
So a team of that many sleeping threads is kept for as long as the contention lasts.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

_POLL_SECONDS = 0.25
_MAX_DELAY_NANOSECONDS = 0.1 * _POLL_SECONDS * 1e9  # of any one thread, between two polls
_RECOVERY_POLL_COUNT = 8


def _read_run_delays() -> dict[str, int]:
    """Return the total nanoseconds for which each thread of this process has waited for a core."""
    delays = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has exited
            delays[path.parent.name] = int(path.read_text().split()[1])
    return delays


def _poll_contention(stopped: Event) -> Iterator[bool]:
    """Until `stopped` is set, yield after each interval whether a thread had to wait for a core."""
    previous = _read_run_delays()
    while not stopped.wait(_POLL_SECONDS):
        delays = _read_run_delays()
        yield any(delay - previous.get(name, 0) > _MAX_DELAY_NANOSECONDS for name, delay in delays.items())
        previous = delays


def _start_sleeping_team() -> None:
    """Run an empty parallel region in torch's OpenMP runtime. Its threads then sleep until the calling one exits."""
    runtime = ctypes.CDLL(sys.modules["torch._C"].__file__)
    runtime.GOMP_parallel(ctypes.CDLL(None).free, None, runtime.omp_get_num_procs() + 1, 0)


def _monitor_contention(stopped: Event) -> None:
    for is_contended in (polls := _poll_contention(stopped)):
        # This layer does not import torch, and some commands never do.
        if is_contended and getattr(sys.modules.get("torch._C"), "has_openmp", False):
            with ThreadPoolExecutor(1) as team_owner:
                team_owner.submit(_start_sleeping_team).result()
                idle_count = 0
                while idle_count < _RECOVERY_POLL_COUNT:
                    idle_count = 0 if next(polls, False) else idle_count + 1


@contextmanager
def limit_spin_waiting() -> Iterator[None]:
    """Within the block, or the decorated function, idle OpenMP threads sleep whenever the cores are contended.

    No result changes. It does nothing if `OMP_WAIT_POLICY` or `GOMP_SPINCOUNT` is set, or on a system other than Linux.
    """
    has_policy = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if sys.platform != "linux" or has_policy or os.environ.get("OMP_NUM_THREADS") == "1":
        yield
        return
    monitor = Thread(target=_monitor_contention, args=[stopped := Event()], name="cpu-contention", daemon=True)
    monitor.start()
    try:
        yield
    finally:
        stopped.set()
        monitor.join()
