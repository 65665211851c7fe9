"""Train the papers' learned codec for an autoencoder.

Run it with `accelerate launch -m diffusers_provenance.training.codec`.
"""

from collections.abc import Sequence

from ..arguments import run_script
from .config import CodecConfig
from .run import train_codec

__all__ = ["CodecConfig", "main", "train_codec"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `train_codec` as a command.

    Args:
        argv: The flags, one for each field of `CodecConfig` (default: `sys.argv[1:]`).

    Returns:
        The exit status: 0 on success, 1 if training or a write failed, 2 for invalid input and 130 after Ctrl-C.

    Raises:
        SystemExit: `argv` is invalid, or asks for help.

    Example:
        ```python
        exit_status = main(["--vae=stabilityai/sd-vae-ft-mse", "--train_data_dir=photos", "--output_dir=codec"])
        ```
    """
    return run_script(train_codec, CodecConfig, argv)
