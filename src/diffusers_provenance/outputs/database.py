"""The SQLite schema of the output log, and every statement that runs on it."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..core import ProvenanceError
from .descriptors import Descriptors, Integers

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"DPol")
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
CREATE TABLE outputs (
    row INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, time TEXT NOT NULL, model TEXT NOT NULL,
    concepts TEXT NOT NULL, media_type TEXT NOT NULL, digest BLOB NOT NULL
) STRICT;
CREATE INDEX output_digests ON outputs (digest);
CREATE TABLE concepts (
    row INTEGER PRIMARY KEY, model TEXT NOT NULL, modality TEXT NOT NULL, code TEXT NOT NULL,
    UNIQUE (model, modality, code)
) STRICT;
CREATE TABLE thumbnails (
    row INTEGER PRIMARY KEY, output_row INTEGER NOT NULL REFERENCES outputs, height INTEGER NOT NULL,
    pixels BLOB NOT NULL
) STRICT;
CREATE TABLE postings (
    concept_row INTEGER REFERENCES concepts, key INTEGER, posting BLOB, PRIMARY KEY (concept_row, key, posting)
) STRICT, WITHOUT ROWID;
"""
# Big-endian, so that the postings of one key are in order of insertion.
_POSTING = np.dtype([("thumbnail_row", ">u4"), ("offset", ">u2", 2), ("signature", "<i8")])
# SQLite concatenates the postings of each key, which is several times faster than a Python tuple for each.
_SELECT_POSTINGS = """
SELECT (
    SELECT CAST(coalesce(group_concat(posting, ''), '') AS BLOB)
    FROM (SELECT posting FROM postings WHERE concept_row = ? AND key BETWEEN keys.value AND keys.value + ? LIMIT ?)
) FROM json_each(?) AS keys ORDER BY keys.rowid
"""

type ConceptKey = tuple[str, str, str]  # model id, modality, concept code
type OutputFields = tuple[str, str, str, str, str]  # id, time, model id, concepts as JSON, media type
type Fingerprint = Sequence[tuple[NDArray[np.uint8], Descriptors]]


def _compute_digest(concepts: Sequence[ConceptKey], fingerprint: Fingerprint) -> bytes:
    parts = [json.dumps(sorted(concepts)).encode(), *(thumbnail.tobytes() for thumbnail, _ in fingerprint)]
    return hashlib.sha256(b"".join(parts)).digest()[:16]


@dataclass(frozen=True)
class Database:
    """The statements of one transaction."""

    connection: sqlite3.Connection

    def find_concept_row(self, concept: ConceptKey) -> int | None:
        """Return the row of `concept`, which exists once it has an output."""
        statement = "SELECT row FROM concepts WHERE (model, modality, code) = (?, ?, ?)"
        return next((row for (row,) in self.connection.execute(statement, concept)), None)

    def find_duplicate(self, concepts: Sequence[ConceptKey], fingerprint: Fingerprint) -> OutputFields | None:
        """Return the first output with exactly these `concepts` and this `fingerprint`."""
        statement, digest = "SELECT min(row) FROM outputs WHERE digest = ?", _compute_digest(concepts, fingerprint)
        (row,) = self.connection.execute(statement, (digest,)).fetchone()
        return self.fetch_output(row) if row else None

    def insert_output(self, fields: OutputFields, concepts: Sequence[ConceptKey], fingerprint: Fingerprint) -> None:
        """Insert an output, and index each thumbnail of its `fingerprint` under each of `concepts`."""
        execute, digest = self.connection.execute, _compute_digest(concepts, fingerprint)
        output_row = execute("INSERT INTO outputs VALUES (NULL, ?, ?, ?, ?, ?, ?)", (*fields, digest)).lastrowid
        self.connection.executemany("INSERT OR IGNORE INTO concepts VALUES (NULL, ?, ?, ?)", concepts)
        concept_rows = set(map(self.find_concept_row, concepts))
        for thumbnail, (offsets, keys, signatures) in fingerprint:
            values = output_row, len(thumbnail), thumbnail.tobytes()
            row = execute("INSERT INTO thumbnails VALUES (NULL, ?, ?, ?)", values).lastrowid
            postings = np.empty(len(keys), _POSTING)
            postings["thumbnail_row"], postings["offset"], postings["signature"] = row, offsets, signatures[:, 0]
            entries = list(zip(keys[:, 0, 0].tolist(), postings.view(f"V{_POSTING.itemsize}").tolist(), strict=True))
            rows = ((concept_row, *entry) for concept_row in concept_rows for entry in entries)
            self.connection.executemany("INSERT INTO postings VALUES (?, ?, ?)", rows)

    def fetch_postings(
        self, concept_row: int, first_keys: list[int], key_count: int, limit: int
    ) -> tuple[Integers, Integers]:
        """Fetch up to `limit` postings of each range of `key_count` keys.

        Returns:
            The `(thumbnail row, top, left, signature)` of each posting, and the number of postings of each range.
        """
        parameters = concept_row, key_count - 1, limit, json.dumps(first_keys)
        groups = [data for (data,) in self.connection.execute(_SELECT_POSTINGS, parameters)]
        postings, sizes = np.frombuffer(b"".join(groups), _POSTING), np.fromiter(map(len, groups), np.int64)
        columns = postings["thumbnail_row"], postings["offset"], postings["signature"]
        return np.column_stack([column.astype(np.int64) for column in columns]), sizes // _POSTING.itemsize

    def fetch_thumbnail(self, row: int) -> tuple[int, NDArray[np.uint8]]:
        """Return the row of a thumbnail's output, and its pixels."""
        statement = "SELECT output_row, height, pixels FROM thumbnails WHERE row = ?"
        output_row, height, pixels = self.connection.execute(statement, (row,)).fetchone()
        return output_row, np.frombuffer(pixels, np.uint8).reshape(height, -1)

    def fetch_output(self, key: int | str) -> OutputFields | None:
        """Return the output whose row, or whose id, is `key`."""
        column = "id" if isinstance(key, str) else "row"
        statement = f"SELECT id, time, model, concepts, media_type FROM outputs WHERE {column} = ?"
        return self.connection.execute(statement, (key,)).fetchone()

    def count_outputs(self) -> int:
        """Return the number of outputs."""
        return self.connection.execute("SELECT count(*) FROM outputs").fetchone()[0]


@contextmanager
def open_transaction(path: Path, mode: Literal["read", "write", "create"] = "read") -> Iterator[Database]:
    """Yield a transaction on a connection of its own, so that threads and processes share only SQLite's file locks.

    The journal is SQLite's default and not a write-ahead log, so the log is one file, and may be write-protected.

    Args:
        path: The log's absolute path.
        mode: With `"create"`, a missing or empty file becomes an empty log.

    Raises:
        ProvenanceError: If the file is not a log of this schema version, or if a statement fails.
    """
    uri = f"{path.as_uri()}?mode={'rwc' if mode == 'create' else 'rw'}"
    try:
        with closing(sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, uri=True, autocommit=True)) as connection:
            connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
            if mode == "create" and not path.stat().st_size:
                path.chmod(0o600)
                connection.executescript(_SCHEMA)
            statement = "SELECT * FROM pragma_application_id, pragma_user_version"
            application_id, version = connection.execute(statement).fetchone()
            if application_id != _APPLICATION_ID:
                raise ProvenanceError(f"{path} is not an output log")
            if version != SCHEMA_VERSION:
                raise ProvenanceError(f"{path} has the unknown schema version {version}: upgrade diffusers-provenance")
            yield Database(connection)
            connection.execute("COMMIT")  # otherwise, closing the connection rolls back
    except sqlite3.Error as error:
        raise ProvenanceError(f"cannot {mode} the output log {path}: {error}") from None
