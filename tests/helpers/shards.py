"""Parquet files and WebDataset shards, as their usual writers create them."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from .cli import run_cli
from .images import create_photo

FILE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def encode_photo(seed, format="PNG"):
    create_photo(seed % 3, (71 + seed // 3, 67)).save(buffer := io.BytesIO(), format, quality=95)
    return buffer.getvalue()


def write_parquet(path, columns, features, **options):
    """`features` are those that `datasets` stores in the schema."""
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def write_labelled_parquet(path, contents, **options):
    """The labels alternate between ana and bo."""
    cells = pa.array([content and {"bytes": content, "path": None} for content in contents], FILE_TYPE)
    columns = {"id": range(len(contents)), "image": cells, "label": [index % 2 for index in range(len(contents))]}
    features = {"id": {"_type": "Value", "dtype": "int64"}, "image": {"_type": "Image"}}
    return write_parquet(
        path, columns, features | {"label": {"_type": "ClassLabel", "names": ["ana", "bo"]}}, **options
    )


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def read_tar(path):
    with tarfile.open(path) as archive:
        return {info.name: archive.extractfile(info).read() for info in archive}


def attribute_rows(capsys, *arguments):
    """Returns the status, and each input's name with its first concept or else its verdict."""
    capsys.readouterr()
    status = run_cli("attribute", *arguments, "--json")
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    return status, [(x["file"], x["concepts"][0]["name"] if x["concepts"] else x["verdict"]) for x in lines]
