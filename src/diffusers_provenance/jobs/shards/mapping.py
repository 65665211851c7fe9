"""Selects the class of a shard by its file name."""

from .base import Shard
from .parquet import ParquetShard
from .webdataset import WebDatasetShard

_SHARD_CLASSES = {".parquet": ParquetShard} | dict.fromkeys((".tar", ".tar.gz", ".tgz"), WebDatasetShard)
SHARD_SUFFIXES = tuple(_SHARD_CLASSES)


def get_shard_class(name: str) -> type[Shard] | None:
    """Return the class that reads the file `name`, or `None` if it is not a shard."""
    return next((cls for suffix, cls in _SHARD_CLASSES.items() if name.lower().endswith(suffix)), None)
