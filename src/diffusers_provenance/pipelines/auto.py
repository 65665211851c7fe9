"""Loads a model with the public pipeline class that it needs."""

from typing import Any

from ..core import PathLike
from .base import ProvenancePipeline
from .families import get_public_class
from .single_file import open_repository


def load_pipeline(name: PathLike, **options: Any) -> ProvenancePipeline:
    """Load an image, audio or mirror model. The arguments are those of `ProvenancePipeline.from_pretrained`."""
    repository = open_repository(name, options)
    return get_public_class(repository.public_class_name).from_repository(repository, **options)
