"""`provenance init`."""

from argparse import Namespace
from pathlib import Path

from ..core import CODEBOOK_FILE, ProvenanceError
from ..registry import Registry
from ..registry.persistence import SECRET_FILE, is_incomplete, load_incomplete
from .arguments import load_concepts


def _complete_registry(directory: Path, requested: Registry) -> Registry:
    """Return the concepts of `requested` under the key in `directory`, which may already have watermarked files."""
    registry = Registry(*load_incomplete(directory))
    model_id, codec = registry.codebook.model_id, registry.codec.model_dump(exclude={"seed"})
    if (model_id, codec) != (requested.codebook.model_id, requested.codec.model_dump(exclude={"seed"})):
        cause = f"{directory} has no {CODEBOOK_FILE}, but contains a key for the model id {model_id!r}"
        remedy = "complete it with `provenance add`, or choose another directory"
        raise ProvenanceError(f"{cause} and the codec {codec}: {remedy}")
    registry.add(requested.codebook.concepts)
    print(f"{directory} had a key but no {CODEBOOK_FILE}; the key is kept.")
    return registry


def run_command(arguments: Namespace) -> int:
    """Create a registry, without ever replacing a key."""
    directory = Path(arguments.registry)
    if (directory / CODEBOOK_FILE).exists():
        if (directory / SECRET_FILE).exists():
            raise ProvenanceError(f"{directory} already contains a registry; use `provenance add` to extend it")
        remedy = "restore that file from a backup, or choose another directory"
        raise ProvenanceError(f"{directory} has a {CODEBOOK_FILE} but no {SECRET_FILE}: {remedy}")
    options = {name: getattr(arguments, name) for name in ("modality", "model_id", "codec", "vae")}
    registry = Registry.create(concepts=load_concepts(arguments), **options)
    if is_incomplete(directory):
        registry = _complete_registry(directory, registry)
    registry.save_pretrained(directory)
    concept_count, fingerprint = len(registry.codebook.concepts), registry.codebook.key_fingerprint
    print(f"Created {directory} for {registry.codebook.model_id}, with {concept_count:,} concepts (key {fingerprint}).")
    print("Keep it secret and back it up: it can detect, forge and remove watermarks; nothing else can detect them.")
    return 0
