"""Shows the package's log on the console. Only entry points use this."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO, override


class _ConsoleHandler(logging.Handler):
    """Unlike `logging.StreamHandler`, it propagates a `BrokenPipeError`, and follows a redirected `sys.stdout`."""

    info_stream: TextIO | None = None

    @override
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else self.info_stream or sys.stdout
        stream.write(record.getMessage() + "\n")
        stream.flush()


@contextmanager
def log_to_console(info_stream: TextIO | None = None) -> Iterator[None]:
    """Write warnings and errors to standard error, and INFO records to `info_stream` (default: standard output)."""
    logger, handler = logging.getLogger("diffusers_provenance"), _ConsoleHandler()
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate, handler.info_stream = [handler], False, info_stream
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
