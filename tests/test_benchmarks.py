"""Each benchmark imports and builds its argument parser, without the peer libraries."""

import importlib
import sys

import pytest

from .helpers.docs import REPOSITORY_ROOT

BENCHMARK_DIRECTORY = REPOSITORY_ROOT / "benchmarks"
MODULE_NAMES = {path.stem for path in BENCHMARK_DIRECTORY.glob("*.py")}
SHARED_MODULE_NAMES = {"composites", "full_size_model", "mirror_sets", "tools"}


@pytest.mark.parametrize("name", sorted(MODULE_NAMES - SHARED_MODULE_NAMES))
def test_a_benchmark_prints_its_help(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    monkeypatch.setattr(sys, "argv", [f"{name}.py", "--help"])
    try:
        with pytest.raises(SystemExit, check=lambda error: error.code == 0):
            importlib.import_module(name).main()
    finally:
        for module_name in MODULE_NAMES:  # names such as `tools` must not shadow other modules in later tests
            sys.modules.pop(module_name, None)
    assert capsys.readouterr().out.startswith("usage:")
