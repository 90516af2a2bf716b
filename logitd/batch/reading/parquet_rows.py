"""Rows from Parquet."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from logitd.batch.records import Row, Types

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20  # Without one, a whole row group is read at once.


def parquet_types(parts: list[Any]) -> Types:
    schema = pa.unify_schemas([pq.read_schema(part) for part in parts])
    return dict(zip(schema.names, schema.types, strict=True))


def parquet_rows(parts: list[Any]) -> Iterator[Row]:
    for part in parts:
        with pq.ParquetFile(part, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                names = batch.schema.names
                columns = [column.to_pylist() if _is_plain(column.type) else list(column) for column in batch.columns]
                yield from (Row(0, dict(zip(names, values, strict=True))) for values in zip(*columns, strict=True))


def _is_plain(kind: Any) -> bool:
    """Whether its values come back whole from Python's own."""
    if kind.num_fields:
        return all(_is_plain(kind.field(index).type) for index in range(kind.num_fields))
    return not pa.types.is_temporal(kind)
