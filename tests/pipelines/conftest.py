from functools import cache

import pytest

from ..helpers.latent_models import create_stock_pipeline
from ..helpers.transformer_models import TRANSFORMER_FAMILIES, create_transformer_pipeline


@pytest.fixture(scope="package")
def get_base_directory(tmp_path_factory):
    """Saves each family's stock pipeline once. A test must not modify the directory."""

    @cache
    def save_stock_pipeline(family):
        create_pipeline = create_transformer_pipeline if family in TRANSFORMER_FAMILIES else create_stock_pipeline
        create_pipeline(family).save_pretrained(directory := tmp_path_factory.mktemp(family))
        return directory

    return save_stock_pipeline
