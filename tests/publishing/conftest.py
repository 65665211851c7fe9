import shutil
from pathlib import Path

import pytest

from diffusers_provenance import Concept

from ..helpers.images import create_image_registry


@pytest.fixture
def model_directory(tmp_path):
    """A model as 0.4.0 saved it, with details in its codebook, and its registry beside it."""
    directory = tmp_path / "v1"
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format1/promark-model", directory)
    registry = create_image_registry(
        [Concept("hills", "Ana Silva Ltd", "contract 4471", "intranet.example"), "planets", "towers"]
    )
    registry.codebook.save(directory)
    registry.save_pretrained(tmp_path / "v1-registry")
    return directory
