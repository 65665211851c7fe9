import pytest

from ..helpers.images import create_photo


@pytest.fixture(scope="session")
def small_photo():
    """Large enough to carry a watermark, and small enough for the slow encoders."""
    return create_photo(0, (160, 128))
