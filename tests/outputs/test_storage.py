"""The output log's file: its format, its errors and concurrent use."""

import pickle
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from diffusers_provenance import OutputLog, ProvenanceError
from diffusers_provenance.outputs import database

from ..helpers.images import create_photo
from .test_lookup import AUDIO_CODEBOOK, IMAGE_CODEBOOK, find_outputs

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_log_of_schema_version_1_still_identifies_and_records(tmp_path):
    output_log = OutputLog(shutil.copy(FIXTURES / "output-log1/outputs.sqlite", tmp_path), create=False)
    image = Image.open(FIXTURES / "format1/large.jpg")
    for source, codebook, media_type in (
        (image.transpose(Image.Transpose.ROTATE_90), IMAGE_CODEBOOK, "image"),
        (FIXTURES / "format1/sound.ogg", AUDIO_CODEBOOK, "audio"),
    ):
        ((status, output_id),) = find_outputs(output_log, source, codebook)
        record = output_log.get_record(output_id)
        assert (status, record.model, record.concepts, record.media_type) == (
            "matched",
            "acme/v1",
            ("ana",),
            media_type,
        )
    output_log.record_output(create_photo(1), IMAGE_CODEBOOK, "ana")
    assert output_log.count_records() == 3


def test_concurrent_connections_create_write_and_read_one_log(tmp_path):
    """Each transaction has its own connection, so threads take the same SQLite locks as processes do."""

    def record_and_find(seed):
        output_log = pickle.loads(pickle.dumps(OutputLog(tmp_path / "new #1?/log.sqlite")))
        image = np.random.default_rng(seed).integers(256, size=(24, 24), dtype=np.uint8)
        record = output_log.record_output(image, IMAGE_CODEBOOK, "ana")
        assert find_outputs(output_log, image) == [("matched", record.id)]
        return record

    with ThreadPoolExecutor(8) as pool:
        records = list(pool.map(record_and_find, range(16)))
    output_log = OutputLog(tmp_path / "new #1?/log.sqlite")
    assert [output_log.get_record(record.id) for record in records] == records
    assert (output_log.count_records(), output_log.path.stat().st_mode & 0o777) == (16, 0o600)


def test_a_failed_batch_records_nothing(output_log, photo, monkeypatch):
    for outputs, concepts in (([photo, b"text"], ["ana"] * 2), ([photo], ["unknown"]), ([photo], []), ([[]], ["ana"])):
        with pytest.raises(ProvenanceError):
            output_log.record_outputs(outputs, IMAGE_CODEBOOK, concepts)
    monkeypatch.setattr("uuid.uuid7", lambda: "repeated")
    with pytest.raises(ProvenanceError, match="cannot write the output log"):
        output_log.record_outputs([photo, photo], IMAGE_CODEBOOK, ["ana", "bo"])
    assert output_log.count_records() == 0


def test_a_lock_that_outlasts_the_timeout_is_an_error(output_log, photo, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_SECONDS", 0)
    with database.open_transaction(output_log.path, "write"), pytest.raises(ProvenanceError, match="locked"):
        output_log.record_output(photo, IMAGE_CODEBOOK, "ana")


def test_other_files_are_refused_and_left_unchanged(output_log, tmp_path):
    (tmp_path / "notes.txt").write_text("not a database\n" * 20)
    for path, statement in ((output_log.path, "PRAGMA user_version = 2"), (tmp_path / "x.db", "CREATE TABLE x (y)")):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)
    for name, message in {
        "notes.txt": "not a database",
        "x.db": "not an output log",
        "outputs.sqlite": "upgrade",
    }.items():
        content = (tmp_path / name).read_bytes()
        with pytest.raises(ProvenanceError, match=message):
            OutputLog(tmp_path / name)
        assert (tmp_path / name).read_bytes() == content
    with pytest.raises(ProvenanceError, match="does not exist"):
        OutputLog(tmp_path / "missing.sqlite", create=False)


def test_a_deleted_log_is_not_recreated_by_a_write(output_log, photo):
    output_log.path.unlink()
    with pytest.raises(ProvenanceError, match="cannot write"):
        output_log.record_output(photo, IMAGE_CODEBOOK, "ana")
