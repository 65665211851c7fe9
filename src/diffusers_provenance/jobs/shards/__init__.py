"""Files that contain many images or sounds: parquet files, WebDataset archives, and those of a Hub data set."""

from .base import Row, Selection, Shard
from .hub import is_dataset_id, list_dataset_shards
from .mapping import SHARD_SUFFIXES, get_shard_class
