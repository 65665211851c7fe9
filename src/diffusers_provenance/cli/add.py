"""`provenance add`."""

from argparse import Namespace
from pathlib import Path

from ..registry import Registry
from ..registry.persistence import is_incomplete, load_incomplete, load_registry
from .arguments import load_concepts


def run_command(arguments: Namespace) -> int:
    """Append concepts to a registry, which may lack its codebook."""
    directory = Path(arguments.registry)
    registry = Registry(*(load_incomplete if is_incomplete(directory) else load_registry)(directory))
    previous_count = len(registry.codebook.concepts)
    registry.add(load_concepts(arguments))
    registry.save_pretrained(directory)
    count = len(registry.codebook.concepts)
    print(f"Added {count - previous_count:,} new concepts to {directory}; it now has {count:,}.")
    return 0
