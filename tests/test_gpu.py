"""Runs `on_gpu.py` in a child process, since the simulated CUDA device cannot be uninstalled."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="even a simulated GPU needs a CUDA build of torch")
def test_the_gpu_paths():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.fake_gpu", "tests/on_gpu.py"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
