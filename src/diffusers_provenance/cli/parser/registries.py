"""The arguments of the commands that create or change a registry."""

from argparse import ArgumentParser

from .options import add_modality, add_option


def _add_local_registry(parser: ArgumentParser) -> None:
    add_option(parser, "registry REGISTRY", "the directory of the secret registry")


def add_concepts(parser: ArgumentParser) -> None:
    """Append concepts to a registry.

    The key and the existing concepts are unchanged, so files that were watermarked earlier are still attributed.
    """
    _add_local_registry(parser)
    group = parser.add_mutually_exclusive_group(required=True)
    add_option(group, "--concepts A,B", "concept names, separated by commas")
    add_option(group, "--concepts-file FILE", "one name per line, or CSV or JSON with name, owner, licence and url")


def add_init_arguments(parser: ArgumentParser) -> None:
    """Create a registry with a new random key.

    A registry contains a model's concepts and the secret key of its watermarks. An existing one is never replaced.
    """
    add_concepts(parser)
    add_modality(parser)
    add_option(parser, "--model-id ID", "the model name that verdicts report, such as acme/v1", required=True)
    add_option(parser, "--codec NAME", "polytope, or a learned codec's directory (default: echo, or ripple for audio)")
    add_option(parser, "--vae MODEL", "an autoencoder whose round trip the watermark must survive")


def add_update_arguments(parser: ArgumentParser) -> None:
    """Change a concept's details, merge it into another, or revoke it.

    No watermark changes, and the registry keeps the history. An empty value clears a field.
    """
    _add_local_registry(parser)
    add_option(parser, "name NAME", "the name of the concept")
    add_option(parser, "--display-name TEXT", "the public name that results, statements and cards show")
    add_option(parser, "--owner TEXT", "the rights holder")
    add_option(parser, "--licence --license TEXT", "the terms under which the data may be used")
    add_option(parser, "--url URL", "a link to the data or its owner")
    add_option(parser, "--merge-into OTHER", "credit this concept's watermark to OTHER")
    group = parser.add_mutually_exclusive_group()
    add_option(group, "--revoke", "refuse new watermarks of this concept, and flag its results", default=None)
    add_option(group, "--reinstate", "undo an earlier --revoke", action="store_false", dest="revoke", default=None)
    add_option(parser, "--history", "print all updates of this concept")


def add_rotate_key_arguments(parser: ArgumentParser) -> None:
    """Add a key for new watermarks, and keep the earlier keys for detection.

    All keys share one false-positive rate, and each result names its key.
    """
    _add_local_registry(parser)
    group = parser.add_mutually_exclusive_group()
    add_option(group, "--compromised", "also mark all earlier keys as compromised, permanently")
    add_option(
        group, "--mark-compromised FINGERPRINT", "mark this key as compromised, and rotate only if it is the newest"
    )
    add_option(group, "--list", "print the keys' fingerprints, and change nothing")
