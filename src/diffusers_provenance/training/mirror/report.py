"""Saves a trained tabular model, with samples and their comparison with the data."""

import logging
from pathlib import Path
from typing import Any

import torch

from ...evaluation.vectors import compare_rows
from ...pipelines.mirror import MirrorDiffusionPipeline
from ...reporting.table_samples import save_table_samples
from ..outputs import save_report, translate_write_errors
from .config import MirrorConfig
from .data import TableData

logger = logging.getLogger(__name__)


def save_results(config: MirrorConfig, pipeline: MirrorDiffusionPipeline, data: TableData) -> dict[str, Any]:
    """Save `pipeline` and its report in `config.output_dir`, and return the report."""
    generator, directory = torch.Generator().manual_seed(config.seed), Path(config.output_dir)
    with translate_write_errors(directory):
        pipeline.save_pretrained(directory)
    count, columns, conditions = config.num_samples or 10_000, list(pipeline.space.columns), None
    if pipeline.labels and not pipeline.unet.config.class_counts:  # without a classifier, the classes would be uniform
        indices = data.cells.classes[torch.randint(len(data.cells.classes), (count,), generator=generator), 0]
        conditions = {pipeline.space.label_column or "": list(map(pipeline.labels.__getitem__, indices.tolist()))}
    samples = pipeline.sample_table(count, conditions=conditions, generator=generator)
    rows, data_rows = torch.from_numpy(samples[columns].to_numpy().copy()), data.cells.values[:, : len(columns)]
    save_table_samples(samples, columns, directory / "report", data_rows.numpy())

    metrics: dict[str, float] = {"samples": count, "violations": int((~data.constraint.contains(rows)).sum())}
    logger.info(f"{metrics['violations']} of {count:,} samples lie outside the set.")
    if comparison := compare_rows(rows, data_rows[~data_rows.isnan().any(dim=1)], generator):
        distance, floor, ratio = comparison
        logger.info(f"Sliced Wasserstein distance to the data: {distance:.3g}; between two parts of it, {floor:.3g}.")
        logger.info(f"Nearest-neighbour ratio: {ratio:.2f}. It is about 1 for new rows, and 0 for copies of the data.")
        metrics |= comparison._asdict()
    pipeline.card_metadata = pipeline.card_metadata.with_metrics(metrics)
    pipeline.card_metadata.save(directory)
    save_report(directory / "report", report := {"format_version": 1, **metrics})
    logger.info(f"Samples: {directory / 'report' / 'samples.csv'} and samples.png. The model is in {directory}.")
    return report
