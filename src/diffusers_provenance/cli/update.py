"""`provenance update`."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from ..core import ConceptUpdate, ProvenanceError
from ..reporting.tables import format_table
from .arguments import load_local_registry

_OPTIONS = ("display_name", "owner", "licence", "url", "merge_into", "revoke")


def _format_history(entries: Iterable[ConceptUpdate]) -> str:
    rows = ([f"{entry.time:%Y-%m-%d %H:%M:%S}", entry.field, entry.old, entry.new] for entry in entries)
    return format_table(["time (UTC)", "field", "old", "new"], (["" if x is None else x for x in row] for row in rows))


def run_command(arguments: Namespace) -> int:
    """Change a concept, and print its history."""
    changes = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    if not (changes or arguments.history):
        raise ProvenanceError("pass a change, such as --owner, --merge-into or --revoke, or else --history")
    registry = load_local_registry(directory := Path(arguments.registry))
    name, known_count = registry.codebook.get_concept(arguments.name).name, len(registry.codebook.history)
    registry.update(name, **changes)
    if updates := registry.codebook.history[known_count:]:
        registry.save_pretrained(directory)
    if entries := [x for x in (registry.codebook.history if arguments.history else updates) if x.concept == name]:
        print(_format_history(entries))
    if updates:
        print(f"Updated {name!r} in {directory}. Run `provenance publish` again to update any published copies.")
    elif changes or not entries:
        print(f"{name!r} already has these values." if changes else f"{name!r} has never been updated.")
    if (credited := registry.codebook.resolve_concept(name).name) != name:
        print(f"Its watermark is credited to {credited!r}, with that concept's details.")
    return 0
