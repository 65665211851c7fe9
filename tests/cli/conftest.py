import pytest

from ..helpers.images import create_photo
from ..helpers.safety_checker import save_model_with_safety_checker


@pytest.fixture
def art(tmp_path):
    """A directory of three images, in the subdirectories of two concepts."""
    for seed, name in enumerate(["ana/one.png", "ana/deep/é two.JPG", "bo/three.webp"]):
        (tmp_path / "art" / name).parent.mkdir(parents=True, exist_ok=True)
        create_photo(seed, (256, 200)).save(tmp_path / "art" / name)
    (tmp_path / "art" / ".DS_Store").write_text("ignored")
    return tmp_path / "art"


@pytest.fixture(scope="session")
def text_model_directory(tmp_path_factory):
    return save_model_with_safety_checker(tmp_path_factory.mktemp("text-model"))
