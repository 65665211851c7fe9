"""Reads and writes parquet files with PyArrow, so that no media is decoded and `datasets` is not imported."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, override

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from ...core import ProvenanceError, format_items, require_extra
from ..inputs import Input
from .base import Row, Shard

_BATCH_BYTES, _MAX_BATCH_ROWS, _BUFFER_BYTES = 16 << 20, 1000, 1 << 20


class NoMediaColumn(ProvenanceError):
    """A parquet file has no column of the selected media."""


def _get_item_feature(feature: Any) -> Mapping[str, Any]:
    """Return a `datasets` feature, or that of its items if it is a list."""
    feature = feature[0] if isinstance(feature, list) else feature
    return _get_item_feature(feature["feature"]) if "feature" in feature else feature


def _get_item_type(data_type: pa.DataType) -> pa.DataType:
    return _get_item_type(data_type.value_type) if hasattr(data_type, "value_field") else data_type


def _is_binary(data_type: pa.DataType) -> bool:
    return _get_item_type(data_type) in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_file_struct(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(item_type := _get_item_type(data_type)) and item_type.get_field_index("bytes") >= 0


def _iter_files(cell: Any) -> Iterator[tuple[bytes | None, str]]:
    """Yield the bytes and the path of each file in a cell."""
    if isinstance(cell, list):
        yield from (file for item in cell for file in _iter_files(item))
    elif cell is not None:
        yield (cell["bytes"], cell.get("path") or "") if isinstance(cell, dict) else (cell, "")


def _replace_files(cell: Any, contents: Iterator[bytes]) -> Any:
    """Invert `_iter_files`. A path keeps only its file name, since it would otherwise lead to the original."""
    if isinstance(cell, list):
        return [_replace_files(item, contents) for item in cell]
    if isinstance(cell, dict):
        return cell | {"bytes": next(contents), "path": cell.get("path") and PureWindowsPath(cell["path"]).name}
    return None if cell is None else next(contents)


@dataclass
class _ParquetRow(Row):
    batch: Any  # a `RecordBatch`; `dataclass` evaluates annotations, which would import PyArrow
    index: int
    media_cells: dict[str, Any]
    features: Mapping[str, Any]

    @override
    def list_columns(self) -> Sequence[str]:
        return self.batch.schema.names

    @override
    def get_cell(self, column: str) -> Any:
        cell = self.batch[column][self.index].as_py()
        if not (names := dict(enumerate(_get_item_feature(self.features.get(column, {})).get("names", ())))):
            return cell
        return list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell)


class ParquetShard(Shard):
    """A table whose media columns contain bytes, or the `{"bytes", "path"}` of `datasets`, or lists of either."""

    @override
    def check_columns(self) -> None:
        require_extra("train", "pyarrow")
        try:
            with self._open_file() as file:
                schema = pq.read_schema(file)
        except Exception:  # `iter_rows` reports it
            return
        self._select_columns(schema)

    @override
    def write_rows(self, path: Path, rows: Iterable[tuple[_ParquetRow, list[bytes]]]) -> None:
        # Each group still refers to its batch when the next is read, so their ids differ.
        tables = (_build_table(list(group)) for _, group in groupby(rows, key=lambda item: id(item[0].batch)))
        if (first := next(tables, None)) is not None:
            with pq.ParquetWriter(path, first.schema) as writer:
                writer.write_table(first)
                for table in tables:
                    writer.write_table(table)

    def _read_features(self, schema: pa.Schema) -> dict[str, Any]:
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        return {**info.get("features", {}), **self.features}

    def _select_columns(self, schema: pa.Schema) -> list[str]:
        selection, features = self.selection, self._read_features(schema)
        structs = [column.name for column in schema if _is_file_struct(column.type)]
        binaries = [column.name for column in schema if _is_binary(column.type)]
        available = f"its columns are {format_items(schema.names)}"
        if invalid := [name for name in selection.columns if name not in structs + binaries]:
            raise NoMediaColumn(f"{self.name} has no column {format_items(invalid)} of embedded files; {available}")
        if selection.columns:
            return list(dict.fromkeys(selection.columns))
        types = {name: _get_item_feature(features.get(name, {})).get("_type", "").lower() for name in structs}
        columns = [name for name in structs if types[name] in ("", *selection.modalities)]
        if not (columns := columns or (binaries if len(binaries) == 1 and not structs else [])):
            raise NoMediaColumn(f"{self.name} has no column of {selection.plural}; {available}. Choose with --column")
        if selection.is_exclusive and len(columns) > 1:
            problem = f"{self.name} has {selection.plural} in {format_items(columns)}"
            raise ProvenanceError(f"{problem}: pass --column for each one to mark")
        return columns

    @override
    def _read_rows(self, file: BinaryIO) -> Iterator[Row]:
        reader, end = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False), 0
        columns, features = self._select_columns(reader.schema_arrow), self._read_features(reader.schema_arrow)
        for group_index in range(reader.num_row_groups):
            group = reader.metadata.row_group(group_index)
            position, end = end, end + group.num_rows
            batch_size = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MAX_BATCH_ROWS)
            try:
                for batch in reader.iter_batches(batch_size, [group_index], use_threads=False):
                    for index, cells in enumerate(batch.select(columns).to_pylist()):
                        yield _ParquetRow(self._list_inputs(position, cells), batch, index, cells, features)
                        position += 1
            except (pa.ArrowException, OSError, UnicodeError) as error:  # the other row groups are independent
                yield self._create_error_row(f"#{position}-{end - 1}", " ".join(str(error).split()))

    def _list_inputs(self, position: int, cells: Mapping[str, Any]) -> list[Input]:
        inputs = []
        for column, cell in cells.items():
            for index, (content, path) in enumerate(_iter_files(cell)):
                parts = [f"#{position}", *[column] * (len(cells) > 1), *[str(index)] * isinstance(cell, list)]
                location = "/".join(filter(None, [*parts, PureWindowsPath(path).name]))
                inputs.append(self._load_file(location, content, path))
        return inputs or self._create_error_row(f"#{position}", "it contains no file").inputs

    def _load_file(self, location: str, content: bytes | None, path: str) -> Input:
        """A cell without bytes names a local file. A data set from the Hub must not make this machine read one."""
        if content is not None:
            return self._create_input(location, content, path)
        if self.is_remote or not path or "\0" in path:
            return self._create_error_row(location, "it contains no file").inputs[0]
        item = Input.from_file(Path(self.name).parent / path)
        return replace(item, name=self.name + location, file_id=self.file.file_id + location, shard=self.name)


def _build_table(rows: Sequence[tuple[_ParquetRow, list[bytes]]]) -> pa.Table:
    """Return rows of one batch, with their new media."""
    table = pa.Table.from_batches([row.batch.slice(row.index, 1) for row, _ in rows])
    columns: dict[str, list[Any]] = {name: [] for name in rows[0][0].media_cells}
    for row, contents in rows:
        remaining = iter(contents)
        for name, cell in row.media_cells.items():
            columns[name].append(_replace_files(cell, remaining))
    for name, cells in columns.items():
        column = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), column, pa.array(cells, column.type))
    return table
