"""Stores each upload under a unique path and within the size limits, and deletes it after its check."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, override

from gradio.route_utils import GradioMultiPartParser

from ..core import ProvenanceError
from .checking import MAX_FILE_BYTES

MAX_FILES = 20


class UploadParser(GradioMultiPartParser):
    """Replaces Gradio's parser, which fails an entire request for one large file and gives equal files the same path.

    A file is truncated one byte past `MAX_FILE_BYTES`, so that its check reports it. Files after the first `MAX_FILES`
    are stored empty, since their batch is refused.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"max_file_size": MAX_FILE_BYTES + 1})
        self._remaining_bytes = 0

    @override
    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        file = self._current_part.file
        self._remaining_bytes = MAX_FILE_BYTES + 1 if file and self._current_files <= MAX_FILES else 0
        if file:
            file.sha.update(secrets.token_bytes(16))  # the digest names the upload's directory

    @override
    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if byte_count := min(end - start, self._remaining_bytes):
            self._remaining_bytes -= byte_count
            super().on_part_data(data, start, start + byte_count)

    @override
    async def parse(self) -> Any:
        try:
            return await super().parse()
        except BaseException:  # Gradio keeps the partial files of a client that disconnects
            for file in self._files_to_close_on_error:
                file.close()
                Path(file.name).unlink(missing_ok=True)
            raise


@contextmanager
def consume_uploads(names: Sequence[str], upload_directory: Path) -> Iterator[list[Path]]:
    """Yield the paths of one request's uploads, and delete them afterwards, also if the batch is refused."""
    paths = [Path(name).resolve() for name in names]
    uploads = [path for path in paths if path.parent.parent == upload_directory.resolve()]
    try:
        if uploads != paths:
            raise ProvenanceError("Only uploaded files are checked.")
        if not 0 < len(paths) <= MAX_FILES:
            raise ProvenanceError(f"Send 1 to {MAX_FILES} files at a time; got {len(paths)}.")
        yield paths
    finally:
        for path in uploads:
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()
