"""The command line of the training scripts: parsing, and the exit status."""

import logging
from argparse import Action, BooleanOptionalAction, HelpFormatter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from transformers.hf_argparser import HfArgumentParser, string_to_bool

from ..core import MarksNotLearned, ProvenanceError
from ..core.model_files import is_model_directory
from ..reporting.console import log_to_console
from .checkpoints import list_checkpoints
from .config import TrainerConfig
from .distributed import RankFailed

logger = logging.getLogger(__name__)


class _OptionParser(HfArgumentParser):
    def add_argument(self, *flags: str, **options: Any) -> Action:
        """Drop the metadata that is not for argparse, and give every boolean a `--no-` form."""
        if options.pop("must_match_on_resume", None) is not None:
            flags = flags[:1]  # without the hyphenated alias
            options = {name: value for name, value in options.items() if name not in ("minimum", "maximum")}
        if options.get("type") is string_to_bool:
            options = {"action": BooleanOptionalAction, "default": options.get("default"), "help": options["help"]}
        return super().add_argument(*flags, **options)


def build_parser(config_class: type[TrainerConfig], prog: str | None = None) -> HfArgumentParser:
    """Return the parser with one flag for each field of `config_class`, described by its docstring's summary."""
    description = (config_class.__doc__ or "").partition("\n")[0]
    return _OptionParser(config_class, prog=prog, description=description, formatter_class=HelpFormatter)


def parse_arguments[C: TrainerConfig](config_class: type[C], argv: Sequence[str] | None = None) -> C:
    """Return the config that `argv` describes, or exit with status 2 if it is invalid."""
    parser = build_parser(config_class)
    try:
        return config_class(**vars(parser.parse_args(argv)))
    except ProvenanceError as error:
        raise parser.error(str(error)) from None


@log_to_console()
def run_script[C: TrainerConfig](train: Callable[[C], Any], config_class: type[C], argv: Sequence[str] | None) -> int:
    """Run `train` on the parsed `argv`, and return the exit status.

    It is 1 if the watermarks were not learned or a write failed, 2 for invalid input and 130 after Ctrl-C.
    """
    config = parse_arguments(config_class, argv)
    try:
        train(config)
    except (ProvenanceError, MarksNotLearned, RankFailed, OSError) as error:
        logger.error(f"error: {error}")
        return 2 if isinstance(error, ProvenanceError) else 1
    except KeyboardInterrupt:
        logger.warning(f"Interrupted. {_describe_resuming(Path(config.output_dir), config.checkpointing_steps)}")
        return 130
    return 0


def _describe_resuming(output_directory: Path, checkpointing_steps: int) -> str:
    if checkpoints := list_checkpoints(output_directory):
        return f"To resume from {checkpoints[-1]}, run the same command with --resume_from_checkpoint latest."
    overwrite = " with --overwrite_output_dir" if is_model_directory(output_directory) else ""
    finding = f"{output_directory} has no checkpoint for --resume_from_checkpoint"
    return f"{finding} (one is written every {checkpointing_steps:,} steps): run the same command again{overwrite}."
