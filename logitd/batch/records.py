"""What passes between the reader, the commands and the writers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pybase64

Values = dict[str, Any]  # By column.
Types = dict[str, Any]  # The Arrow type of each column.


class Row(NamedTuple):
    """One row of the input, or one request."""

    number: int  # From 1. In a file of request lines, blank lines count too.
    values: Values  # As JSON has them. Those of Parquet's other types are Arrow scalars.
    fault: str | None = None  # Why it cannot be used.
    content: bytes = b""  # What the digest covers.
    digest: str = ""  # Of the settings and of all rows so far: an output can prove which input it came from.

    def get(self, column: str) -> Any:
        """NaN is how pandas writes a missing value."""
        value = self.values[names[0]] if (names := matching(column, self.values)) else None
        return None if isinstance(value, float) and math.isnan(value) else value


class Record(NamedTuple):
    """One row's result."""

    number: int
    fingerprint: str
    error: str | None
    summed: Values  # Those that the command's totals need.
    encoded: Any  # As the output form's `encode` made it.

    @property
    def failed(self) -> bool:
        return self.error is not None


class Mark(NamedTuple):
    """A record that an output already holds."""

    number: int
    digest: str
    fingerprint: str
    failed: bool
    summed: Values
    place: str  # Where its owner can find it: a record's number or a part's name.


@dataclass
class Layout:
    """An output's columns: the user's own, and then those that the command adds."""

    own: Types
    added: Types
    summed: tuple[str, ...] = ()
    names: dict[str, str] = field(init=False)  # What each added column is called in the file.

    def __post_init__(self) -> None:
        taken, self.names = set(map(_fold, self.own)), {}
        for column in self.added:
            name = column
            while _fold(name) in taken:
                name = "logitd_" + name
            self.names[column] = name

    @property
    def requests(self) -> bool:
        return "line" in self.added

    @property
    def unit(self) -> str:
        """The column that numbers the input's rows."""
        return "line" if self.requests else "row"

    @property
    def types(self) -> Types:
        return self.own | {self.names[column]: kind for column, kind in self.added.items()}

    def mark(self, stored: Values, place: str) -> Mark:
        """`stored` has an output row's values, under the file's names."""
        values: Values = {column: stored.get(name) for column, name in self.names.items()}
        head = values[self.unit], values["digest"], values["system_fingerprint"]
        return Mark(*head, values["error"] is not None, {column: values[column] for column in self.summed}, place)


def matching(column: str, names: Iterable[str]) -> list[str]:
    """The exact name if it is there, or else those that differ in letter case or outer spaces."""
    return [column] if column in names else [name for name in names if _fold(name) == _fold(column)]


def to_json(value: Any) -> bytes:
    """NaN and the infinities become null, since JSON has neither."""
    return orjson.dumps(value, default=_json_form, option=orjson.OPT_SERIALIZE_NUMPY)


def to_text(value: Any) -> str | None:
    """A value as a cell or a prompt has it. None stands for a missing one."""
    if value is None or isinstance(value, str):
        return value
    data = to_json(value)
    return None if data == b"null" else orjson.loads(data) if data.startswith(b'"') else data.decode()


def _json_form(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        # Python's own times would drop nanoseconds.
        return value.cast(pa.string()).as_py() if pa.types.is_temporal(value.type) else value.as_py()
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value))
    return pybase64.b64encode_as_string(value) if isinstance(value, bytes) else str(value)


def _fold(name: str) -> str:
    return name.strip().casefold()
