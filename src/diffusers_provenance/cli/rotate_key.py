"""`provenance rotate-key`."""

from argparse import Namespace
from pathlib import Path

from ..core import Codebook
from ..reporting.tables import format_table
from .arguments import load_local_registry


def _format_keys(codebook: Codebook) -> str:
    def get_status(fingerprint: str) -> str:
        if fingerprint == codebook.key_fingerprint:
            return "embeds and detects"
        return "detects; compromised" if fingerprint in codebook.compromised_keys else "detects"

    return format_table(["key", "status"], [[x, get_status(x)] for x in codebook.key_fingerprints])


def run_command(arguments: Namespace) -> int:
    """Add a key or mark one as compromised, and print the registry's keys."""
    registry = load_local_registry(directory := Path(arguments.registry))
    if arguments.mark_compromised is not None:
        registry.mark_key_compromised(arguments.mark_compromised)
    elif not arguments.list:
        registry.rotate_key(compromised=arguments.compromised)
    if not arguments.list:
        registry.save_pretrained(directory)
    print(_format_keys(registry.codebook))
    if not arguments.list:
        print(f"Back up {directory} again, and run `provenance publish` to update any published copy.")
        print("Trained models keep their key's watermarks. Running processes keep their key until they reload.")
    return 0
