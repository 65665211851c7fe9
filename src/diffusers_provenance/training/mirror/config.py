"""The options of Mirror Diffusion training."""

import csv
import io
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

from ...core import ProvenanceError
from ..config import ConceptConfig, option, runtime_option


@dataclass(kw_only=True)
class MirrorConfig(ConceptConfig):
    """Train a diffusion model whose samples never leave a convex set, on a table or on images.

    Each field is a keyword argument, and a flag of `train_mirror.py`, whose `--help` describes it. Required are
    `train_data`, `constraint` and `output_dir`, and for images `pretrained_model_name_or_path`.

    Raises:
        ProvenanceError: A value is out of range, or the options contradict each other.

    Example:
        ```python
        config = MirrorConfig(
            train_data="soils.csv",
            constraint="simplex@sand,silt,clay; cube:0,14@ph",
            condition_columns="site,depth",
            output_dir="model",
        )
        ```
    """

    train_data: str = runtime_option(MISSING, "a CSV, parquet or .npy table; or images, as for ProMark")
    constraint: str = option(
        MISSING,
        "for a table, as in 'simplex@sand,silt,clay; positive@mass; clay <= sand'; for images, watermark or cube",
    )
    condition_columns: str | None = option(None, "numeric and categorical columns to condition on, as in site,depth")
    label_column: str | None = option(None, "condition the model on this column's classes, which prompts then select")
    mask_probability: float = option(
        0.5, "fraction of a table's examples with observed cells; 0 disables filling in", minimum=0, maximum=0.95
    )
    width: int | None = option(None, "hidden size of a table's model (default: depends on the table)", minimum=1)
    blocks: int = option(3, "residual blocks of a table's model", minimum=1)
    pretrained_model_name_or_path: str | None = runtime_option(None, "for images: a pixel UNet2DModel to fine-tune")
    conditioning: Literal["none", "class", "jpeg"] = option("none", "for images: on the concept, or a JPEG to restore")
    jpeg_quality: int = option(10, "quality of the JPEG images to restore", minimum=1)
    num_samples: int | None = runtime_option(None, "in the report (default: 10,000 rows or 32 images)", minimum=1)
    train_batch_size: int = runtime_option(0, "per process and pass (default: 512 rows or 4 images)", minimum=0)

    def __post_init__(self) -> None:
        self.train_batch_size = self.train_batch_size or (4 if self.pretrained_model_name_or_path else 512)
        if not isinstance(self.condition_columns, str | None):
            self.condition_columns = _join_names(self.condition_columns)
        super().__post_init__()
        if self.pretrained_model_name_or_path:
            if self.condition_columns:
                raise ProvenanceError("--condition_columns is for a table; --conditioning conditions an image model")
            if self.constraint not in ("watermark", "cube"):
                raise ProvenanceError(f"for images, --constraint is watermark or cube, got {self.constraint!r}")
            self.check_directories(self.train_data, self.pretrained_model_name_or_path)
        elif self.constraint == "watermark" or self.conditioning != "none" or Path(self.train_data).is_dir():
            raise ProvenanceError("images need a base model: pass --pretrained_model_name_or_path")
        elif self.concept is not None:
            raise ProvenanceError("--concept is for images; --label_column names the classes of a table")

    def list_condition_columns(self) -> list[str]:
        """Return the names in `condition_columns`, which is one row of CSV."""
        names = next(csv.reader([self.condition_columns or ""], skipinitialspace=True), [])
        return [name for name in names if name.strip()]


def _join_names(names: Sequence[object]) -> str | None:
    csv.writer(buffer := io.StringIO(), lineterminator="").writerow(names)
    return buffer.getvalue() or None
