"""Parquet files, WebDataset shards and Hub data sets as the inputs and outputs of commands."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from diffusers_provenance.jobs import Selection, Sources
from diffusers_provenance.jobs.shards import webdataset

from ..helpers.audio import create_audio_registry, create_music, save_audio
from ..helpers.cli import run_cli
from ..helpers.fake_hub import Repo
from ..helpers.images import read_tree
from ..helpers.shards import (
    FILE_TYPE,
    attribute_rows,
    encode_photo,
    read_tar,
    write_labelled_parquet,
    write_parquet,
    write_tar,
)


def read_inputs(*locations):
    """Returns each input's name, with its content or else `None` for an error."""
    inputs = Sources(list(map(str, locations)), Selection(["image"])).iter_inputs()
    return {item.name: None if item.error else item.content for item in inputs}


def test_a_marked_table_keeps_its_schema_and_omits_bad_rows(capsys):
    contents = [encode_photo(0), b"junk", None, encode_photo(1, "JPEG"), encode_photo(2)]
    source = write_labelled_parquet(Path("data/train.parquet"), contents, row_group_size=3)
    assert [run_cli("mark", "registry", "data", "out") for _ in range(2)] == [1, 1]
    output = capsys.readouterr()
    assert output.out.count("Marked 3 of 5") == 2
    assert "data/train.parquet#1 was not marked: cannot" in output.err
    assert list(read_tree(Path("out"))) == [Path("train.parquet")]
    table = pq.read_table("out/train.parquet")
    assert table.schema.equals(pq.read_schema(source), check_metadata=True)
    assert table["id"].to_pylist() == [0, 3, 4]
    assert table["image"][1]["bytes"].as_py().startswith(b"\xff\xd8")
    expected = [(f"out/train.parquet#{index}", name) for index, name in enumerate(["ana", "bo", "ana"])]
    assert attribute_rows(capsys, "registry", "out") == (0, expected)
    marked = read_tree(Path("out"))
    assert run_cli("mark", "registry", source, "out", "--concept=cy") == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert run_cli("mark", "registry", source, source, "--overwrite") == 2
    assert read_tree(Path("out")) == marked


def test_only_the_chosen_column_is_marked_and_no_path_leads_to_an_original(capsys):
    Path("one.png").write_bytes(encode_photo(0))
    views = [[{"path": str(Path("one.png").absolute())}, {"bytes": encode_photo(1)}]]
    columns = {"views": pa.array(views, pa.list_(FILE_TYPE)), "mask": pa.array([{"bytes": b"m"}], FILE_TYPE)}
    features = {"views": {"_type": "List", "feature": {"_type": "Image"}}, "mask": {"_type": "Image"}}
    command = "mark", "registry", write_parquet(Path("a.parquet"), columns | {"by": ["cy"]}, features), "b.parquet"
    for options, message in (["--concept=cy"], "--column"), (["--column=views"], "--concept-column"):
        assert run_cli(*command, *options) == 2
        assert message in capsys.readouterr().err
    assert run_cli(*command, "--column=views", "--concept-column=by") == 0
    assert [cell["path"] for cell in pq.read_table("b.parquet")["views"][0].as_py()] == ["one.png", None]
    names = [f"b.parquet#0/{name}" for name in ("views/0/one.png", "views/1", "mask")]
    assert attribute_rows(capsys, "registry", "b.parquet") == (1, list(zip(names, ["cy", "cy", "error"], strict=True)))


def test_a_marked_archive_keeps_the_other_members(capsys):
    members = {"LICENSE": b"text", "s/0.png": encode_photo(0), "s/0.json": b'{"artist": "bo"}', "s/0.txt": b"a fox"}
    members |= {"s/1.json": b'{"artist": "eve"}', "s/1.png": encode_photo(1)}
    members |= {"s/2.jpg": encode_photo(2, "JPEG"), "s/2.concept": b"ana\n"}
    members |= {"s/3.png": encode_photo(3), "s/3.mask.png": encode_photo(4), "s/3.concept": b"ana"}
    write_tar(Path("data/0.tar.gz"), members)
    write_parquet(Path("data/0.parquet"), {"url": ["metadata"]}, {})
    assert run_cli("mark", "registry", "data", "out") == 1
    errors = capsys.readouterr().err
    assert ["'eve'" in errors, "--column" in errors] == [True, True]
    marked = read_tar("out/0.tar.gz")
    assert list(marked) == [name for name in members if not name.startswith(("s/1", "s/3"))]
    assert [name for name in marked if marked[name] != members[name]] == ["s/0.png", "s/2.jpg"]
    expected = [("out/0.tar.gz#0/s/0.png", "bo"), ("out/0.tar.gz#1/s/2.jpg", "ana")]
    assert attribute_rows(capsys, "registry", "out") == (0, expected)
    Path("sales.csv").write_text("file,revenue\n0.png,3\nout/0.tar.gz#1/s/2.jpg,4\n")
    assert run_cli("ledger", "registry", "out", Path("out/0.tar.gz").absolute(), "--weights=sales.csv") == 0
    statement = json.loads(Path("ledger/ledger.json").read_text())
    assert statement["repeated_paths"] == 2
    assert {row["name"]: row["weight"] for row in statement["contributors"]} == {"ana": 4, "bo": 3, "cy": 0}


def test_audio_without_a_name_keeps_its_format(capsys):
    create_audio_registry().save_pretrained("music")
    content = save_audio(Path("a.flac"), create_music(0, 3.1)).read_bytes()
    write_parquet(
        Path("a.parquet"), {"audio": pa.array([{"bytes": content}], FILE_TYPE)}, {"audio": {"_type": "Audio"}}
    )
    assert run_cli("mark", "registry", "a.parquet", "out", "--concept=ana") == 2
    assert run_cli("mark", "music", "a.parquet", "out", "--concept=ana") == 0
    assert pq.read_table("out/a.parquet")["audio"][0]["bytes"].as_py().startswith(b"fLaC")
    assert attribute_rows(capsys, "registry", "out", "--also=music") == (0, [("out/a.parquet#0", "ana")])


def test_a_damaged_row_group_loses_no_other():
    path = write_labelled_parquet(Path("a.parquet"), [b"%d" % index for index in range(7)], row_group_size=3)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(1).column(1).data_page_offset)
        file.write(b"\xff" * 12)
    Path("b.parquet").write_text("junk")
    expected = {f"a.parquet#{index}": b"%d" % index for index in (0, 1, 2, 6)}
    assert read_inputs(path, "b.parquet") == expected | {"a.parquet#3-5": None, "b.parquet": None}


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(1024, 1100, [b"0", b"2"]), (2048, None, [b"0", b"1"]), (2200, None, [b"0", b"1"]), (2560, None, [b"0", b"1"])],
    ids=["header overwritten", "cut between members", "cut in a header", "cut before content"],
)
def test_a_damaged_archive_is_reported(start, end, expected):
    data = (path := write_tar(Path("a.tar"), {f"{index}.png": b"%d" % index for index in range(3)})).read_bytes()
    assert list(read_inputs(path).values()) == [b"0", b"1", b"2"]
    path.write_bytes(data[:start] + (b"x" * (end - start) + data[end:] if end else b""))
    assert list(read_inputs(path).values()) == [*expected, None]


def test_an_oversized_sample_loses_no_other(monkeypatch):
    monkeypatch.setattr(webdataset, "MAX_CONTENT_BYTES", 3)
    path = write_tar(Path("a.tar"), {"0.png": b"0", "0.txt": b"long", "1.png": b"1"})
    assert read_inputs(path) == {"a.tar#0": None, "a.tar#1/1.png": b"1"}


def test_an_archive_beside_media_files_is_not_an_input():
    write_tar(Path("data/backup.tar"), {"0.png": b"0"})
    Path("data/0.png").touch()
    assert list(read_inputs("data")) == [os.path.normpath("data/0.png")]


def test_a_data_set_is_streamed_from_the_hub(hub, monkeypatch, tmp_path, capsys):
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_DATASETS_CACHE": tmp_path / "datasets"}
    settings["HUB_DATASETS_URL"] = hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
    # These two would contact other hosts than the Hub.
    for name, value in (settings | {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}).items():
        monkeypatch.setattr(f"datasets.config.{name}", value)
    write_labelled_parquet(Path("table/data/train-00000-of-00001.parquet"), [encode_photo(0), encode_photo(1)])
    Path("secret.png").write_bytes(encode_photo(2))
    cells = pa.array([{"path": str(tmp_path / "secret.png")}], FILE_TYPE)
    write_parquet(Path("table/data/test-00000-of-00001.parquet"), {"image": cells}, {})
    repositories = {"table": {path.as_posix(): data for path, data in read_tree(Path("table")).items()}}
    repositories["archive"] = {"0.tar": write_tar(Path("0.tar"), {"0.png": encode_photo(0)}).read_bytes()}
    repositories["files"] = {"train/bo/0.png": encode_photo(0)}
    repositories["sounds"] = {"0.wav": b"RIFF"}
    hub.repos |= {f"datasets/acme/{name}": Repo(True, [files]) for name, files in repositories.items()}

    assert run_cli("mark", "registry", "acme/table", "out", "--split=train") == 0
    assert run_cli("mark", "registry", "hf://datasets/acme/archive", "out/archive", "--concept=cy") == 0
    assert run_cli("mark", "registry", "acme/files", "files") == 0
    assert [name for _, name in attribute_rows(capsys, "registry", "out", "files")[1]] == ["cy", "ana", "bo", "bo"]
    name = f"hf://datasets/acme/table@{0:040}/data/test-00000-of-00001.parquet#0/secret.png"
    assert attribute_rows(capsys, "registry", "acme/table", "--split=test") == (1, [(name, "error")])
    assert [x.content for x in Sources(["acme/sounds"], Selection(["audio"])).iter_inputs()] == [b"RIFF"]
    assert run_cli("audit", "registry", "acme/table", "--split=dev") == run_cli("audit", "registry", "acme/no") == 2
