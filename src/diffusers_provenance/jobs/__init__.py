"""Runs a function on many files or rows: in chunks, on any number of ranks, with a journal from which it resumes.

Rank 0 lists the inputs, receives the results in input order, and writes every output. The other ranks only compute,
so neither a result nor a journal depends on their number.
"""

from .cluster import Cluster, RankFailed, join_cluster
from .index import DiskIndex
from .inputs import Input, Processor, Result, get_file_id
from .journal import Journal
from .runner import Outcome, Runner
from .shards import Row, Selection, Shard
from .sources import Sources
