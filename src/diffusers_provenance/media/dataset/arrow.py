"""Reads a Hub data set, parquet files or a saved data set through `datasets`, which the `train` extra installs."""

from functools import partial
from pathlib import Path
from typing import Any

lazy import datasets

from ...core import ProvenanceError, UnreadableFile, format_items, require_extra
from ..tables.text import find_column
from .annotations import Annotations, ColumnSelection, parse_caption


def load_training_split(source: str, files: list[Path], name: str | None, cache_dir: str | None) -> datasets.Dataset:
    """Load the configuration `name` of `source`, a Hub id or a path that contains `files`."""
    path = Path(source)
    is_saved = any((path / file_name).is_file() for file_name in ("state.json", "dataset_dict.json"))
    if path.exists() and not is_saved and not any(file.suffix.lower() == ".parquet" for file in files):
        raise ProvenanceError(f"{source} contains no media files of the expected modality, metadata or parquet")
    require_extra("train", "datasets", "pyarrow")
    try:
        if is_saved:
            return saved["train"] if isinstance(saved := datasets.load_from_disk(source), dict) else saved
        if path.is_file():
            return datasets.Dataset.from_parquet(source, cache_dir=cache_dir)
        return datasets.load_dataset(source, name, split="train", cache_dir=cache_dir)
    except Exception as error:  # the exceptions of `datasets` have no common base class
        raise ProvenanceError(f"cannot open the data set {source}: {error.__cause__ or error}") from error


def _locate_row(column: datasets.Dataset, source: str, row: int) -> tuple[Path | bytes, str]:
    (cell,) = column[row].values()
    name = f"row {row} of {source}"
    if isinstance(cell, dict):
        name += f" ({cell['path']})" if cell.get("path") else ""
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str):
        return Path(source).parent / cell if Path(source).is_file() else Path(cell), name
    if not isinstance(cell, bytes):
        raise UnreadableFile(f"cannot read {name}: it contains no file")
    return cell, name


def _decode_class_label(cell: Any, names: list[str]) -> Any:
    """Convert a `ClassLabel` index, or a list of indices, to names."""
    if isinstance(cell, list):
        return [_decode_class_label(item, names) for item in cell]
    return names[cell] if cell in range(len(names)) else None


def read_annotations(dataset: datasets.Dataset, source: str, modality: str, selection: ColumnSelection) -> Annotations:
    """Read the labels and captions of `dataset`. Its media column is read on demand, without `datasets`' decoders."""
    feature_class, columns = getattr(datasets, modality.title()), dataset.column_names
    media_columns = [name for name, feature in dataset.features.items() if isinstance(feature, feature_class)]
    choices = [selection.file_column] if selection.file_column else media_columns or [modality]
    file_column = find_column(columns, choices, source, f"--{modality}_column")
    if not (concept_columns := selection.find_concept_columns(columns, source)) and selection.requires_concepts:
        remedy = "Choose one with --concept_column, or pass --concept NAME if all the data has one concept"
        raise ProvenanceError(f"{source} has no column 'concept'; its columns are {format_items(columns)}. {remedy}")
    declared_concepts, cells = [], []
    for name in concept_columns:
        feature, values = dataset.features[name], dataset[name][:]
        declared_concepts += (class_names := list(getattr(getattr(feature, "feature", feature), "names", [])))
        cells.append(_decode_class_label(values, class_names) if class_names else values)
        if not class_names:
            selection.check_concept_cells(values, name, source)
    rows = enumerate(zip(*cells, strict=True))
    labels = [selection.parse_label(row, f"row {index} of {source}") for index, row in rows] or [()] * len(dataset)
    caption_column = selection.find_caption_column(columns, source)
    captions = list(map(parse_caption, dataset[caption_column][:])) if caption_column else None
    files = dataset.select_columns([file_column])
    if file_column in media_columns:
        files = files.cast_column(file_column, feature_class(decode=False))
    return Annotations(labels, declared_concepts, partial(_locate_row, files, source), captions)
