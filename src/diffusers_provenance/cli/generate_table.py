"""`provenance generate`, for a tabular mirror model."""

import logging
from argparse import Namespace
from itertools import cycle, islice
from pathlib import Path

import torch
lazy import pandas as pd

from ..core import ProvenanceError, format_items
from ..media.tables.numeric import read_table
from ..pipelines.mirror import MirrorDiffusionPipeline
from ..pipelines.mirror.frames import build_frame, match_columns, parse_cells
from ..reporting.table_samples import TABLE_FILE, save_table_samples

logger = logging.getLogger(__name__)


def _complete_file(
    pipeline: MirrorDiffusionPipeline, path: Path, step_count: int | None, generator: torch.Generator
) -> pd.DataFrame:
    """Return one row for each row of `path`: the columns that the model lacks, such as ids, and then the model's."""
    encoder = (sampler := pipeline.create_row_sampler()).encoder
    table = read_table(path, encoder.column_names)
    if not (columns := match_columns(encoder, table, require_all=False)):
        raise ProvenanceError(f"{path} contains none of the columns {format_items(encoder.column_names)}")
    if others := {name: cells for name, cells in table.columns.items() if name not in columns.values()}:
        logger.warning(f"warning: the model has no columns {format_items(list(others))}; they are copied")
    rows = build_frame(encoder, sampler.fill_cells(parse_cells(encoder, table, columns), step_count, generator))
    return pd.DataFrame(others, rows.index, dtype=object).join(rows)


def generate_table(arguments: Namespace, pipeline: MirrorDiffusionPipeline) -> int:
    """Write `samples.csv` and its plot, and return the exit status."""
    if arguments.certificate:
        raise ProvenanceError("C2PA has no manifest for a table")
    if arguments.output_log:
        raise ProvenanceError("an output log has no fingerprint for a table")
    if (path := arguments.output / TABLE_FILE).exists():
        raise ProvenanceError(f"{path} already exists: choose another directory")
    encoder, generator = pipeline.create_row_sampler().encoder, torch.Generator().manual_seed(arguments.seed)
    if arguments.conditions:
        if arguments.concept or arguments.num_images:
            raise ProvenanceError("--conditions sets the rows and their classes: omit --concept and --num-samples")
        rows = _complete_file(pipeline, arguments.conditions, arguments.steps, generator)
    else:
        count, names = arguments.num_images or 1000, arguments.concept or pipeline.labels
        labels = [pipeline.labels[pipeline.get_label_index(name)] for name in names]
        conditions = {encoder.categorical_columns[0].name: list(islice(cycle(labels), count))} if labels else None
        rows = pipeline.sample_table(
            count, conditions=conditions, num_inference_steps=arguments.steps, generator=generator
        )
    save_table_samples(rows, encoder.space.columns, arguments.output)
    print(f"Wrote {len(rows):,} rows into {path}")
    return 0
