"""Parquet output: a folder of parts, with one row per continuation or failed line."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from logitd.batch.records import Mark
from logitd.batch.resume import damaged
from logitd.errors import LogitdError, StartupError
from logitd.frontend.scoring import Scoring
from logitd.tokenization.tokenizer import Tokenizer

Row = dict[str, Any]

_PART_BYTES = 64 << 20
_ROW_BYTES = 2048  # About what a waiting row costs besides its arrays' data.
_PART_NAME = re.compile(r"part-\d{12}\.parquet")
_UNFINISHED = ".unfinished"  # Parquet readers skip names that start with a dot.
_MARK_COLUMNS = ["line", "digest", "system_fingerprint", "error", "item", "continuation"]
_MARK_ROWS = 4096  # Read at a time.

_INTS, _FLOATS = pa.list_(pa.int32()), pa.list_(pa.float32())
_SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "digest": pa.string(),
        "system_fingerprint": pa.string(),
        "id": pa.string(),
        "error": pa.string(),
        "item": pa.int32(),
        "continuation": pa.int32(),
        "context_tokens": pa.int32(),
        "logprob": pa.float64(),
        "probability": pa.float64(),
        "is_greedy": pa.bool_(),
        "tokens": pa.list_(pa.string()),
        "token_ids": _INTS,
        "logprobs": _FLOATS,
        "ranks": _INTS,
        "entropy": _FLOATS,
        "top_token_ids": pa.list_(_INTS),
        "top_logprobs": pa.list_(_FLOATS),
        "selected_logprobs": pa.list_(_FLOATS),
    }
)


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._strings = np.array(tokenizer.token_strings, object)

    def result(self, head: Row, scoring: Scoring) -> list[Row]:
        params, head = scoring.params, _with_text_id(head)
        return [
            head
            | {
                "item": item_index,
                "continuation": index,
                "context_tokens": item.context_tokens,
                "logprob": result.logprob,
                "probability": result.probability,
                "is_greedy": result.is_greedy,
                "tokens": self._strings[result.rows["token_id"]] if params.include_logprobs_decode_token else None,
                "token_ids": result.rows["token_id"],
                "logprobs": result.rows["logprob"],
                "ranks": result.rows["rank"],
                "entropy": result.rows["entropy"] if params.return_entropy else None,
                "top_token_ids": result.rows["top_ids"],
                "top_logprobs": result.rows["top_logprobs"],
                "selected_logprobs": result.rows["selected_logprobs"],
            }
            for item_index, item in enumerate(scoring.read())
            for index, result in enumerate(item.results)
        ]

    def error(self, head: Row, error: LogitdError) -> list[Row]:
        return [_with_text_id(head) | {"error": str(error)}]


class Writer:
    cut_at = None  # A part is never left half written.

    def __init__(self, folder: Path, part_seconds: float) -> None:
        self._folder = folder
        self._part_seconds = part_seconds
        self._rows: list[Row] = []
        self._bytes = 0
        self._began = time.monotonic()

    def marks(self) -> Iterator[Mark]:
        names = sorted(path.name for path in self._folder.iterdir() if not path.name.startswith((".", "_")))
        if not all(map(_PART_NAME.fullmatch, names)):
            raise StartupError(
                f"{self._folder} holds something other than scores; remove it or choose another --output"
            )
        for name in names:
            marks = self._marks_in(name)
            first = next(marks, None)
            # Under any other name, a later part could replace it.
            if not first or _part_name(first.number) != name:
                raise damaged(self._folder, name, "it does not begin with the line that it is named for")
            yield first
            yield from marks
        self._began = time.monotonic()

    def write(self, encoded: list[Row]) -> None:
        self._rows += encoded
        arrays = [value for row in encoded for value in row.values() if isinstance(value, np.ndarray)]
        self._bytes += len(encoded) * _ROW_BYTES + sum(array.nbytes for array in arrays)
        if self._bytes >= _PART_BYTES or time.monotonic() - self._began >= self._part_seconds:
            self.close()

    def close(self) -> None:
        """Finish the current part. It appears whole or not at all."""
        rows, self._rows, self._bytes, self._began = self._rows, [], 0, time.monotonic()
        if not rows:
            return
        table = pa.table([_column([row.get(f.name) for row in rows], f.type) for f in _SCHEMA], schema=_SCHEMA)
        with (self._folder / _UNFINISHED).open("wb") as file:
            # Floats hardly repeat, and looking for repeats would take most of the time.
            pq.write_table(table, file, use_dictionary=["system_fingerprint", "tokens.list.element"])
            file.flush()
            os.fsync(file.fileno())
        (self._folder / _UNFINISHED).rename(self._folder / _part_name(rows[0]["line"]))

    def _marks_in(self, name: str) -> Iterator[Mark]:
        """One for each line, from its first row. Its other rows must follow in order."""
        successors: tuple[object, ...] = ()
        for line, digest, fingerprint, error, item, continuation in self._rows_in(name):
            head, failed = (line, digest, fingerprint), error is not None
            if None not in head and (failed or item == continuation == 0):
                yield Mark(line, digest, fingerprint, failed, name)
            elif (head, item, continuation) not in successors:
                raise damaged(self._folder, name, f"rows of line {line} are missing, doubled or out of order")
            successors = () if failed else ((head, item, continuation + 1), (head, item + 1, 0))

    def _rows_in(self, name: str) -> Iterator[tuple[Any, ...]]:
        try:
            with pq.ParquetFile(self._folder / name) as part:
                for batch in part.iter_batches(_MARK_ROWS, columns=_MARK_COLUMNS):
                    columns = (batch[column].cast(_SCHEMA.field(column).type) for column in _MARK_COLUMNS)
                    yield from zip(*(column.to_pylist() for column in columns), strict=True)
        except (pa.ArrowException, KeyError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # The system's refusal says nothing about the part.
                raise
            raise damaged(self._folder, name, "it cannot be read as scores") from None


def _part_name(first_line: int) -> str:
    return f"part-{first_line:012d}.parquet"


def _with_text_id(head: Row) -> Row:
    return head if isinstance(head["id"], str | None) else head | {"id": orjson.dumps(head["id"]).decode()}


def _column(values: list[Any], kind: Any) -> Any:
    """Lists are built from the joined arrays and their lengths. An empty array, as with k = 0, is null."""
    if not pa.types.is_list(kind):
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
