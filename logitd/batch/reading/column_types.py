"""Parquet types for the columns of JSON rows."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from logitd.batch.records import Row, Types

_BATCH_ROWS = 256
_MISFITS = (pa.ArrowException, OverflowError, TypeError)


def infer_types(rows: Callable[[], Iterator[Row]], names: list[str]) -> Types:
    """A column that no one type can hold unchanged becomes text. That takes two passes: to choose, and to check."""
    types = dict.fromkeys(names, pa.null())
    for name, values in _batches(rows(), names):
        try:
            schemas = [pa.schema({name: kind}) for kind in (types[name], pa.array(values).type)]
            types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except _MISFITS:
            types[name] = pa.string()
    for name, values in _batches(rows(), names):
        if not _holds(types[name], values):
            types[name] = pa.string()
    return types


def _batches(rows: Iterator[Row], names: list[str]) -> Iterator[tuple[str, list[Any]]]:
    while batch := list(islice(rows, _BATCH_ROWS)):
        yield from ((name, [row.values.get(name) for row in batch]) for name in names)


def _holds(kind: Any, values: list[Any]) -> bool:
    try:
        pa.array(values, kind)
    except _MISFITS:
        return False
    # Arrow would take true for 1.0, and Parquet has no empty object.
    return "struct<>" not in str(kind) and (kind == pa.bool_() or bool not in map(type, values))
