"""The package's exceptions, and functions that format their messages."""

from collections.abc import Callable, Sequence
from typing import NoReturn


class ProvenanceError(ValueError):
    """An argument, file or stored document is invalid. The message names the cause.

    Example:
        ```python
        try:
            registry.attribute("upload.jpg")
        except ProvenanceError as error:
            print(f"not checked: {error}")
        ```
    """


class UnreadableFile(ProvenanceError):
    """An input file is missing, corrupt, too large or in an unsupported format."""


class CannotCarryMark(ProvenanceError):
    """The watermark could not be decoded from the marked result, so nothing was returned or written.

    The input is typically too small, too short or silent, or already carries another concept's watermark.

    Example:
        ```python
        try:
            registry.mark_file("icon.png", "marked/icon.png", "ana")
        except CannotCarryMark as error:
            print(f"left unmarked: {error}")
        ```
    """


class MarksNotLearned(RuntimeError):
    """Training finished and saved its result, but too few validation samples carry their watermarks.

    Example:
        ```python
        from diffusers_provenance.training.promark import train_promark

        try:
            train_promark(config)
        except MarksNotLearned as error:
            print(f"do not publish {config.output_dir}: {error}")
        ```
    """


# Takes the index of a batch's item that failed. If it returns, the other items are still processed.
type ErrorHandler = Callable[[int, ProvenanceError], object]


def raise_item_error(index: int, error: ProvenanceError) -> NoReturn:
    """Raise `error` with the prefix `item INDEX: `."""
    raise type(error)(f"item {index}: {error}") from None


def raise_error(index: int, error: ProvenanceError) -> NoReturn:
    """Raise `error` unchanged, for a batch that stands for a single input."""
    raise error


def format_items(items: Sequence[object], limit: int = 10) -> str:
    """Quote the first `limit` items for an error message, and count the others."""
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(repr(str(item)) for item in items[:limit]) + suffix


def prefix_path(path: object, message: object) -> str:
    """Return `message`, preceded by `path` unless it already contains it."""
    return str(message) if str(path) in str(message) else f"{path}: {message}"
