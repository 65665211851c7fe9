"""The output directory of a report, in which a run never destroys the results of another."""

import io
import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Literal

from ..core import ProvenanceError, Record, hash_file, read_record, stage_directory, stage_files, write_file

logger = logging.getLogger(__name__)

CHECKSUMS_FILE = ".provenance-checksums.json"


class _Checksums(Record):
    """The SHA-256 digests that were saved under each file name. Any of them identifies an unedited file."""

    format_version: Literal[1] = 1
    sha256: dict[str, list[str]] = {}  # noqa: RUF012


@dataclass(frozen=True)
class ReportDirectory:
    """A directory for the reports of the registries whose keys have the `key_fingerprints`."""

    path: Path
    names: Sequence[str]  # the report's files; the first is a JSON document with a `key_fingerprint`
    key_fingerprints: Sequence[str]

    def read_document(self) -> dict[str, Any] | None:
        """Return the earlier report's JSON document, if there is one."""
        try:
            document = json.loads((self.path / self.names[0]).read_bytes())
        except OSError, ValueError:
            return None
        is_report = isinstance(document, dict) and document.keys() >= {"format_version", "key_fingerprint", "fpr"}
        return document if is_report else None

    def check_key(self, fingerprint: object) -> None:
        """Raise `ProvenanceError` if stored results belong to another registry."""
        if fingerprint not in self.key_fingerprints:
            raise ProvenanceError(f"{self.path} belongs to another registry ({fingerprint}); choose another --output")

    def check_writable(self) -> None:
        """Raise if saving would replace another registry's report, or a file that is not part of a report."""
        if document := self.read_document():
            self.check_key(document["key_fingerprint"])
        ancestor = next(filter(os.path.lexists, [self.path, *self.path.absolute().parents]))
        if not ancestor.is_dir():
            raise ProvenanceError(f"{ancestor} is not a directory; choose another --output")
        if self._has_unverified_report():
            return
        checksums, remedy = self._read_checksums(), "move it, or choose another --output"
        for path in filter(os.path.lexists, map(self.path.joinpath, self.names)):
            if not (path.is_file() and hash_file(path) in checksums.get(path.name, ())):
                raise ProvenanceError(f"{path} was not written by this command, or was edited since; {remedy}")

    def save(self, contents: Mapping[str, bytes | BinaryIO], *, includes_earlier_inputs: bool) -> None:
        """Replace the report. The earlier report is first copied to `previous-N`, unless `includes_earlier_inputs`.

        A file of `names` that `contents` lacks is removed, since it would describe the earlier results.
        """
        self.check_writable()
        if self._has_unverified_report() or (not includes_earlier_inputs and self.read_document()):
            backup = next(path for number in count(1) if not (path := self.path / f"previous-{number}").exists())
            with stage_directory(backup) as staging_directory:
                for path in filter(Path.is_file, map(self.path.joinpath, {*self.names, *contents})):
                    shutil.copyfile(path, staging_directory / path.name)
            logger.warning(f"The earlier results in {self.path} are kept in {backup}")
        checksums = self._read_checksums()
        with stage_files(self.path, last=self.names[0]) as staging_directory:
            for name, data in contents.items():
                (source := io.BytesIO(data) if isinstance(data, bytes) else data).seek(0)
                with (staging_directory / name).open("wb") as target:
                    shutil.copyfileobj(source, target)
                # The current file's checksum stays valid, in case the process is killed before the file is replaced.
                current = [hash_file(path)] if (path := self.path / name).is_file() else []
                checksums[name] = sorted({*current, hash_file(staging_directory / name)})
            write_file(self.path / CHECKSUMS_FILE, _Checksums(sha256=checksums).model_dump_json(indent=1).encode())
        for name in self.names - contents.keys():
            (self.path / name).unlink(missing_ok=True)

    def _read_checksums(self) -> dict[str, list[str]]:
        return read_record(_Checksums, path).sha256 if (path := self.path / CHECKSUMS_FILE).exists() else {}

    def _has_unverified_report(self) -> bool:
        """Return whether the earlier report has no checksums, so that an edit of its files cannot be ruled out."""
        return self.names[0] not in self._read_checksums() and self.read_document() is not None
