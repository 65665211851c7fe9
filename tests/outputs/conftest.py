import pytest

from diffusers_provenance import OutputLog


@pytest.fixture
def output_log(tmp_path):
    return OutputLog(tmp_path / "outputs.sqlite")
