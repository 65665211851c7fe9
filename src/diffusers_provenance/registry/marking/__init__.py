"""Marks a file, a directory, shards or a data set into an output of the same layout, and resumes after a failure."""

from .job import run_marking
from .plan import MarkingPlan
from .processor import mark_inputs
