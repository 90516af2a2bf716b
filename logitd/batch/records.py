"""What passes between the reader, the scorer and the writers."""

from typing import Any, NamedTuple


class Line(NamedTuple):
    """An input line that is not blank."""

    number: int  # From 1, blank lines included.
    digest: str  # Of the settings and of all lines so far: an output can prove which input it came from.
    data: bytes | None  # None when it is too long to read.
    end: int  # Bytes of the file up to here.


class Record(NamedTuple):
    """One line's result."""

    line: Line
    fingerprint: str
    failed: bool
    encoded: Any  # As the output form's `Encoder` made it.


class Mark(NamedTuple):
    """A record that an output already holds."""

    number: int
    digest: str
    fingerprint: str
    failed: bool
    place: str  # Where its owner can find it: a record's number or a part's name.
