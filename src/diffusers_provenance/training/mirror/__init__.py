"""Mirror Diffusion: train a diffusion model in the dual space of a convex set.

Run it with `accelerate launch -m diffusers_provenance.training.mirror`.
"""

from collections.abc import Sequence
from typing import Any

from ...core.cpu_contention import limit_spin_waiting
from ..arguments import run_script
from ..publishing import publish_result
from ..trainer import create_accelerator
from .config import MirrorConfig
from .frames import train_table_pipeline
from .images import train_on_images
from .tables import train_on_table

__all__ = ["MirrorConfig", "main", "train_mirror", "train_table_pipeline"]


@publish_result
@limit_spin_waiting()
def train_mirror(config: MirrorConfig) -> dict[str, Any] | None:
    """Train a model whose samples satisfy a constraint, and save it with a report in `config.output_dir`.

    Args:
        config: The run's options. With a base model the data are images, and otherwise a table.

    Returns:
        The contents of `report/report.json`, or `None` in every process but the main one.

    Raises:
        ProvenanceError: The input is invalid, a row violates the constraint, or the loss diverged.
        OSError: A file could not be written or uploaded.

    Example:
        ```python
        report = train_mirror(MirrorConfig(train_data="soils.csv", constraint="simplex", output_dir="model"))
        assert report["violations"] == 0
        ```
    """
    train = train_on_images if config.pretrained_model_name_or_path else train_on_table
    return train(config, create_accelerator(config))


def main(argv: Sequence[str] | None = None) -> int:
    """Run `train_mirror` as a command.

    Args:
        argv: The flags, one for each field of `MirrorConfig` (default: `sys.argv[1:]`).

    Returns:
        The exit status: 0 on success, 1 if a write failed, 2 for invalid input and 130 after Ctrl-C.

    Raises:
        SystemExit: `argv` is invalid, or asks for help.

    Example:
        ```python
        exit_status = main(["--train_data=soils.csv", "--constraint=simplex", "--output_dir=model"])
        ```
    """
    return run_script(train_mirror, MirrorConfig, argv)
