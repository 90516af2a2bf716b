"""What every file command has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from logitd.batch.models.base import Model
from logitd.batch.pipeline import Work
from logitd.batch.reading.source import Needs
from logitd.batch.records import Layout, Row, Types, Values, to_text
from logitd.errors import InvalidRequestError, LogitdError

INTS, FLOATS, FLAGS = pa.list_(pa.int32()), pa.list_(pa.float32()), pa.list_(pa.bool_())


class Command(ABC):
    """It is made before any model loads, and may be pickled."""

    verb: ClassVar[str] = "scored"
    needs: Needs
    added: Types
    summed: tuple[str, ...] = ()  # The added columns that `add_to_totals` gets.
    text_column: str | None = None  # Set by those that read text files.
    takes_requests = False  # Whether `Requests` stands in for it if the file holds those.
    from_parquet = False
    on_progress: Callable[[float], None] | None = None  # Gets the share that is done of a row that takes long.

    @abstractmethod
    def begin(self, row: Row, models: Sequence[Model]) -> Work:
        """Its `finish` returns the added columns' values."""

    @abstractmethod
    def identity(self, models: Sequence[Model]) -> object:
        """All that decides a result, besides the row and the models' fingerprints."""

    def trial(self, columns: Types) -> Values | None:
        """A row that cannot be at fault. If it fails, then the flags do not suit the model."""
        return None

    def add_to_totals(self, number: int, values: Values) -> None:
        return

    def report(self, models: Sequence[Model]) -> list[tuple[str, str]]:
        """Conclude a complete run. Return the totals, by name."""
        return []

    def layout(self, own: Types) -> Layout:
        marks = {"error": pa.string(), "row": pa.int64(), "digest": pa.string(), "system_fingerprint": pa.string()}
        return Layout(own, self.added | marks, self.summed)

    def output(self, row: Row, fingerprint: str, outcome: Any, layout: Layout) -> list[Values]:
        """Return the output's rows for one of the input's. `outcome` is what `finish` returned, or an error."""
        names = layout.names
        head = {names["row"]: row.number, names["digest"]: row.digest, names["system_fingerprint"]: fingerprint}
        own = {name: value for name, value in row.values.items() if name in layout.own}
        results = {"error": str(outcome)} if isinstance(outcome, LogitdError) else outcome
        return [head | own | {names[column]: results.get(column) for column in (*self.added, "error")}]

    def _as_written(self, fields: Values) -> Any:
        """Parquet gives every object the keys of all the others, as nulls, which a chat template would show."""
        return _without_nulls(fields) if self.from_parquet else fields


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def text_in(row: Row, column: str) -> str:
    if (text := to_text(row.get(column))) is None:
        raise InvalidRequestError(f"the row has no {column}")
    return text


def document_in(row: Row, column: str) -> str:
    if isinstance(row.get(column), list | dict):
        raise InvalidRequestError(f"{column} must be a text")
    return text_in(row, column)
