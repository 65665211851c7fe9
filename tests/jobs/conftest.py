import pytest


@pytest.fixture(autouse=True)
def working_directory(registry_dir, monkeypatch):
    """It contains `registry`."""
    monkeypatch.chdir(registry_dir.parent)
