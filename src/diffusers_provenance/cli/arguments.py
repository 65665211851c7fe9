"""Converts the arguments that several subcommands share into objects. Each imports only what it uses."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

lazy import torch

from ..core import Codebook, ConceptLike, ProvenanceError
from ..registry import Registry
from ..registry.persistence import is_registry_directory
from ..runtime import get_default_device
lazy from ..credentials import Signer
lazy from ..jobs import Selection, Sources
lazy from ..media.tables.concept_lists import read_concepts
lazy from ..pipelines.auto import load_pipeline
lazy from ..pipelines.base import ProvenancePipeline
lazy from ..pipelines.mirror import MirrorDiffusionPipeline


def load_concepts(arguments: Namespace) -> Sequence[ConceptLike]:
    """Return the concepts of `--concepts` or `--concepts-file`, of which there must be at least one."""
    path = arguments.concepts_file
    concepts = read_concepts(path) if path else [name for name in arguments.concepts.split(",") if name.strip()]
    if not concepts:
        raise ProvenanceError(f"{path or '--concepts'} names no concept")
    return concepts


def load_local_registry(directory: Path) -> Registry:
    """Load a registry that a command will change, and that must therefore not be a Hub id."""
    if not directory.is_dir():
        raise ProvenanceError(f"{directory} is not a directory: change a local registry, and then publish it")
    return Registry.from_pretrained(directory)


def find_registry(model_directory: Path) -> Path | None:
    """Return the sibling `<model>-registry` that training writes, or else the quickstart's sibling `registry`."""
    sibling = Path(f"{model_directory.resolve()}-registry")
    return next(filter(is_registry_directory, (sibling, sibling.with_name("registry"))), None)


def load_current_codebook(model: str, codebook: Codebook | None, registry: Registry | None) -> Codebook | None:
    """Return a model's `codebook` with the updates of `registry`, or else of its own registry if that is beside it."""
    if codebook and registry:
        return codebook.with_updates_from(registry.codebook)
    if codebook and Path(model).is_dir() and (directory := find_registry(Path(model))):
        current = Codebook.load(directory)
        return codebook.with_updates_from(current) if codebook.key_fingerprint in current.key_fingerprints else codebook
    return codebook


def load_signer(arguments: Namespace) -> Signer | None:
    """Return the signer of `--certificate` and `--signing-key`, or `None` if neither was passed."""
    if bool(arguments.certificate) != bool(arguments.signing_key):
        raise ProvenanceError("--certificate and --signing-key must be passed together")
    return Signer(arguments.certificate, arguments.signing_key) if arguments.certificate else None


def list_sources(
    arguments: Namespace, locations: Sequence[str], modalities: Sequence[str], *, is_exclusive: bool = False
) -> Sources:
    """Return the files and shards of `locations`, as `--column`, `--config-name` and `--split` select them."""
    selection = Selection(modalities, arguments.column, is_exclusive)
    return Sources(locations, selection, arguments.config_name, arguments.split)


def load_model(name: str, dtype: str, registry: Registry | None) -> ProvenancePipeline:
    """Load a pipeline onto the default device. Only an MDM-dual pipeline receives `registry`."""
    with warnings.catch_warnings(action="ignore"):  # the subcommands report a missing watermark themselves
        pipeline = load_pipeline(name, dtype=getattr(torch, dtype))
    if isinstance(pipeline, MirrorDiffusionPipeline) and pipeline.constraint is None:
        pipeline.registry = registry
    return pipeline.to(get_default_device())
