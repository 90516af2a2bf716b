"""Parquet output: a folder of parts, each of which appears whole or not at all."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from logitd.batch.records import Layout, Mark, Values, to_json, to_text
from logitd.batch.writing.resume import damaged, foreign

_PART_BYTES, _PART_ROWS = 64 << 20, 8192
_PART_NAME = re.compile(r"part-\d{12}\.parquet")
_UNFINISHED = ".unfinished"  # Parquet readers skip names that start with a dot.
_MARK_ROWS = 256  # Read at a time.


class ParquetWriter:
    cut_at = None  # A part is never left half written.

    def __init__(self, folder: Path, layout: Layout, part_seconds: float) -> None:
        self._folder, self._layout = folder, layout
        self._part_seconds = part_seconds
        self._rows: list[Values] = []
        self._bytes = 0
        self._began = time.monotonic()

    @staticmethod
    def encode(layout: Layout, results: list[Values]) -> list[Values]:
        return results

    def marks(self) -> Iterator[Mark]:
        names = sorted(path.name for path in self._folder.iterdir() if not path.name.startswith((".", "_")))
        if not all(map(_PART_NAME.fullmatch, names)):
            raise foreign(self._folder)
        for name in names:
            marks = self._marks_in(name)
            first = next(marks, None)
            # Under any other name, a later part could replace it.
            if not first or _part_name(first.number) != name:
                fault = f"it does not begin with the {self._layout.unit} that it is named for"
                raise damaged(self._folder, name, fault)
            yield first
            yield from marks
        self._began = time.monotonic()

    def write(self, encoded: list[Values]) -> None:
        self._rows += encoded
        self._bytes += sum(_size(value) for row in encoded for value in row.values())
        full = self._bytes >= _PART_BYTES or len(self._rows) >= _PART_ROWS
        if full or time.monotonic() - self._began >= self._part_seconds:
            self.close()

    def close(self) -> None:
        """Finish the current part."""
        rows, self._rows, self._bytes, self._began = self._rows, [], 0, time.monotonic()
        if not rows:
            return
        types, names = self._layout.types, self._layout.names
        columns = [_column([row.get(name) for row in rows], kind) for name, kind in types.items()]
        with (self._folder / _UNFINISHED).open("wb") as file:
            # Floats hardly repeat, and looking for repeats would take most of the time.
            repeating = [*self._layout.own, names["system_fingerprint"], "tokens.list.element"]
            pq.write_table(pa.table(columns, schema=pa.schema(types)), file, use_dictionary=repeating)
            file.flush()
            os.fsync(file.fileno())
        (self._folder / _UNFINISHED).rename(self._folder / _part_name(rows[0][names[self._layout.unit]]))

    def _marks_in(self, name: str) -> Iterator[Mark]:
        """A request has a row per continuation. The first makes its mark, and the others must follow in order."""
        successors: tuple[object, ...] = ()
        for stored in self._rows_in(name):
            mark = self._layout.mark(stored, name)
            head, item, continuation = mark[:3], stored.get("item", 0), stored.get("continuation", 0)
            if None not in head and (mark.failed or item == continuation == 0):
                yield mark
            elif (head, item, continuation) not in successors:
                fault = f"rows of {self._layout.unit} {mark.number} are missing, doubled or out of order"
                raise damaged(self._folder, name, fault)
            successors = () if mark.failed else ((head, item, continuation + 1), (head, item + 1, 0))

    def _rows_in(self, name: str) -> Iterator[Values]:
        layout = self._layout
        more = ("item", "continuation") if layout.requests else layout.summed
        wanted = (layout.unit, "digest", "system_fingerprint", "error", *more)
        schema = pa.schema({layout.names[column]: layout.added[column] for column in wanted})
        try:
            with pq.ParquetFile(self._folder / name) as part:
                for batch in part.iter_batches(_MARK_ROWS, columns=schema.names):
                    yield from batch.select(schema.names).cast(schema).to_pylist()
        except (pa.ArrowException, KeyError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # The system's refusal says nothing about the part.
                raise
            raise damaged(self._folder, name, "it cannot be read as this command's scores") from None


def _part_name(first_number: int) -> str:
    return f"part-{first_number:012d}.parquet"


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, list | dict):
        return len(to_json(value))
    return len(value) if isinstance(value, str | bytes) else 0


def _column(values: list[Any], kind: Any) -> Any:
    """Lists are built from the joined arrays and their lengths. An empty array, as with k = 0, is null."""
    if kind == pa.string():
        return pa.array(map(to_text, values), kind)
    if not any(isinstance(value, np.ndarray) for value in values):
        return pa.array(values, kind)
    missing = [value is None or not value.size for value in values]
    arrays: list[NDArray[Any]] = [value for value, absent in zip(values, missing, strict=True) if not absent]
    if not arrays:
        return pa.nulls(len(values), kind)
    flat = np.concatenate([array.ravel() for array in arrays])
    if arrays[0].ndim == 1:
        inner = pa.array(flat, kind.value_type)
    else:
        lengths, widths = np.array([array.shape for array in arrays]).T
        inner = pa.ListArray.from_arrays(_offsets(np.repeat(widths, lengths)), pa.array(flat))
    sizes = [0 if absent else len(value) for value, absent in zip(values, missing, strict=True)]
    return pa.ListArray.from_arrays(_offsets(sizes), inner, mask=pa.array(missing))


def _offsets(sizes: Any) -> Any:
    return pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
