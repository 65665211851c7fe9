"""The reaction to contention, on a scripted sequence of polls. `benchmarks/busy_cores.py` measures its effect."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from diffusers_provenance.core import cpu_contention
from diffusers_provenance.core.cpu_contention import limit_spin_waiting

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def unset_openmp_variables(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)


def list_thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.usefixtures("two_threads")
def test_a_sleeping_team_exists_only_during_contention(monkeypatch):
    initial_ids, delays = list_thread_ids(), {"thread": 0}
    is_contended = threading.Event()

    def read_run_delays():
        delays["thread"] += 10**9 * is_contended.is_set()
        return dict(delays)

    def count_new_threads():
        return len(list_thread_ids() - initial_ids)

    monkeypatch.setattr(cpu_contention, "_read_run_delays", read_run_delays)
    monkeypatch.setattr(cpu_contention, "_POLL_SECONDS", 0.002)
    with limit_spin_waiting():
        for _ in range(2):
            is_contended.clear()
            wait_until(lambda: count_new_threads() == 1)  # the monitor
            is_contended.set()
            wait_until(lambda: count_new_threads() - 1 > len(os.sched_getaffinity(0)))
        assert torch.get_num_threads() == 2
    wait_until(lambda: count_new_threads() == 0)


def test_each_thread_has_a_run_delay():
    assert str(threading.get_native_id()) in cpu_contention._read_run_delays()


@pytest.mark.parametrize(("name", "value"), [("OMP_WAIT_POLICY", "ACTIVE"), ("GOMP_SPINCOUNT", "1000")])
def test_a_users_wait_policy_is_kept(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    initial_ids = list_thread_ids()
    with limit_spin_waiting():
        assert list_thread_ids() <= initial_ids
