"""Loads images or audio labelled by concept, from directories, a metadata file, parquet or a `datasets` id."""

import logging
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ...core import ProvenanceError, compute_concept_code, format_items, get_concept_names, normalize_name
from ...core.extras import require_extra
from ..files import list_files
from ..media_types import MEDIA_TYPES, MediaType
from . import arrow
from .annotations import Annotations, ColumnSelection
from .audiofolder import download_audiofolder
from .concept_dataset import ConceptDataset
from .directories import locate_file, read_directory
from .layouts import DirectoryLayout

logger = logging.getLogger(__name__)


def _select_tables(files: list[Path]) -> list[Path]:
    return [file for file in files if file.name.lower() in ("metadata.csv", "metadata.tsv", "metadata.jsonl")]


def _scan_source(path: Path, media_type: MediaType) -> tuple[list[Path], list[Path], bool]:
    """Return the files at `path`, the metadata tables among them, and whether they are read without `datasets`."""
    if not path.is_dir():
        files = [path] if path.exists() else []
        tables = files if path.suffix.lower() in (".csv", ".tsv", ".jsonl") else []
        return files, tables, bool(tables)
    tables = _select_tables(files := list_files(path))
    return files, tables, bool(tables) or (any(map(media_type.matches, files)) and not (path / "state.json").exists())


def check_dataset_dependencies(source: str, modality: str) -> None:
    """Raise `ProvenanceError` if loading `source` needs the `train` extra, and that is not installed."""
    if not find_spec("datasets") and not _scan_source(Path(source), MEDIA_TYPES[modality])[2]:
        require_extra("train", "datasets", "pyarrow")


def load_concept_dataset(
    source: str,
    modality: str = "image",
    *,
    config_name: str | None = None,
    column: str | None = None,
    concept_column: str | None = None,
    caption_column: str | None = None,
    with_captions: bool = False,
    only: Sequence[str] | None = None,
    cache_dir: str | None = None,
    concept: str | None = None,
    default_concept: str | None = None,
    literal_directory_names: bool = False,
) -> ConceptDataset:
    """Load the labels and captions of a data set. Its samples are decoded on demand.

    Args:
        source: A directory, a metadata table, a parquet file, a saved data set or a Hub id.
        modality: A key of `MEDIA_TYPES`.
        config_name: The configuration of a Hub data set.
        column: The column that contains or names each file.
        concept_column: The columns that name the concepts, separated by commas.
        caption_column: The column of captions.
        with_captions: Also read a caption column with a conventional name, and caption files.
        only: Select the samples that have any of these concepts.
        cache_dir: The cache directory of `datasets`.
        concept: The label of every sample.
        default_concept: The label of the samples for which the data names no concept.
        literal_directory_names: Do not interpret directory names as splits, containers or repeat counts.

    Raises:
        ProvenanceError: If the layout or the labels are missing, invalid or ambiguous.
    """
    if concept is not None and (concept_column or only):
        raise ProvenanceError("--concept labels all the data, so it excludes --concepts and a concept column option")
    path, media_type, overrides = Path(source), MEDIA_TYPES[modality], concept is not None
    requires_concepts = not overrides and default_concept is None
    selection = ColumnSelection(column, concept_column, caption_column, with_captions, overrides, requires_concepts)
    is_remote = not path.exists()
    if is_remote and (path.is_absolute() or source.startswith(".") or path.suffix.lower() == ".parquet"):
        raise ProvenanceError(f"{source} does not exist")
    files, tables, is_plain = _scan_source(path, media_type)
    if is_plain:
        layout = DirectoryLayout(path if path.is_dir() else path.parent, literal_directory_names)
        annotations = read_directory(layout, tables, files, media_type, selection)
    elif modality == "audio" and is_remote and (split := download_audiofolder(source, config_name, cache_dir)):
        layout, files = DirectoryLayout(split[0], literal_directory_names), split[1]
        annotations = read_directory(layout, _select_tables(files), files, media_type, selection)
        annotations = annotations._replace(declared_concepts=[])  # the cache may have directories of other splits
    else:
        dataset = arrow.load_training_split(source, files, config_name, cache_dir)
        annotations = arrow.read_annotations(dataset, source, modality, selection)
    if concept is not None:
        annotations = _assign_concept(source, annotations, normalize_name(concept))
    elif default_concept is not None:
        annotations = annotations._replace(labels=[label or (default_concept,) for label in annotations.labels])
    return _build_dataset(source, modality, annotations, only)


def _assign_concept(source: str, annotations: Annotations, concept: str) -> Annotations:
    names = get_concept_names(annotations.labels)
    replaced = [name for name in names if name.strip().casefold() != concept.casefold()]
    if replaced and len(replaced) < len(names):
        cause = f"--concept {concept!r} would also be credited with the files of {format_items(replaced)} in {source}"
        raise ProvenanceError(f"{cause}: to train on the files of {concept!r} only, pass --concepts")
    if replaced:
        logger.warning(f"--concept {concept!r} replaces the labels {format_items(replaced)} of {source}.")
    return annotations._replace(labels=[(concept,)] * len(annotations.labels), declared_concepts=[])


def _build_dataset(source: str, modality: str, annotations: Annotations, only: Sequence[str] | None) -> ConceptDataset:
    """Merge the spellings of each concept and the orderings of each label, and select the samples of `only`."""
    media_type, distinct_labels = MEDIA_TYPES[modality], sorted(set(annotations.labels))
    names = dict.fromkeys([*annotations.declared_concepts, *(name for label in distinct_labels for name in label)])
    codes, concepts = {name: compute_concept_code(normalize_name(name)) for name in names}, dict[str, str]()
    for name, code in codes.items():
        concepts.setdefault(code, normalize_name(name))
    requested = concepts if only is None else {compute_concept_code(normalize_name(name)): name for name in only}
    if unknown := [name for code, name in requested.items() if code not in concepts]:
        available = format_items(list(concepts.values()))
        raise ProvenanceError(f"unknown concept {format_items(unknown)}: {source} has {available}")
    # A selected sample keeps all its concepts: dropping one would remove its attribution.
    keys = {label: tuple(dict.fromkeys(codes[name] for name in label)) for label in distinct_labels}
    rank = {code: index for index, code in enumerate(concepts)}
    selected: dict[frozenset[str], tuple[str, ...]] = {}
    for key in sorted(keys.values(), key=lambda key: [rank[code] for code in key]):
        if any(code in requested for code in key):
            selected.setdefault(frozenset(key), key)
    used_codes = frozenset[str]().union(*selected)
    if empty := [concepts[code] for code in requested if code not in used_codes]:
        raise ProvenanceError(f"{source} has no {media_type.plural} for the concept {format_items(empty)}")
    if not selected:
        raise ProvenanceError(f"{source} contains no {media_type.plural}")
    indices = {key: index for index, key in enumerate(selected)}
    labels = np.array([indices.get(frozenset(keys[label]), -1) for label in annotations.labels], dtype=np.int64)
    rows = np.flatnonzero(labels >= 0)
    combinations = [tuple(concepts[code] for code in key) for key in selected.values()]
    return media_type.dataset_class(combinations, labels[rows], rows, annotations.locate, annotations.captions)


def create_unlabelled_dataset(files: list[Path], modality: str = "image") -> ConceptDataset:
    """Return a data set in which each of `files` has the empty label."""
    rows = np.arange(len(files))
    return MEDIA_TYPES[modality].dataset_class([()], np.zeros_like(rows), rows, partial(locate_file, files))
