"""Rows from CSV and its kin. Every cell stays text.

Nothing is guessed from the data: the header is the line that names the columns which the command needs, and the
separator is the one that makes it do so.
"""

import csv
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple, TextIO

from logitd.batch.formulas import unguarded
from logitd.batch.reading.json_rows import LONGEST_ROW
from logitd.batch.records import Row

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # With one column, a comma is part of the text, whether or not it is quoted.
_TITLE_LINES = 100  # The header is looked for among these.

csv.field_size_limit(LONGEST_ROW)


class Header(NamedTuple):
    line: int  # From 1.
    cells: list[str]
    separator: str
    padded: bool  # Whether a space follows each separator.

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(file: TextIO, suffices: Callable[[list[str]], bool]) -> Header | None:
    """Where no line names the needed columns, return the one that looks most like a header, for the message."""
    lines = [(number, text) for number, text in enumerate(islice(file, _TITLE_LINES), 1) if text.strip()]
    readings = [[_header(number, text, separator) for separator in _SEPARATORS] for number, text in lines]
    fitting = [
        max((header for header in line if suffices(header.cells)), key=_width, default=None) for line in readings
    ]
    for header, below in zip_longest(fitting, fitting[1:]):
        if header and not (header.width == 1 and below and below.width > 1):  # That is a title, such as "Review".
            return header
    first = [max(line, key=_width) for line in readings]
    return next((header for header in first if header.width > 1), first[0] if first else None)


def csv_rows(file: TextIO, header: Header) -> Iterator[Row]:
    is_own_output = {"digest", "system_fingerprint"} <= set(header.cells)  # Its apostrophes are no part of the texts.
    names = _distinct(list(map(unguarded, header.cells)) if is_own_output else header.cells)
    unnamed = {name for name, cell in zip(names, header.cells, strict=True) if not cell.strip()}
    for line, cells, fault in _records(file, header):
        if not "".join(cells).strip() or (cells == header.cells and header.width > 1):  # Joined files repeat it.
            continue
        if "".join(cells[len(names) :]).strip():
            fault = fault or f"has {len(cells)} cells for {len(names)} columns; quote text that holds the separator"
        pairs = zip_longest(names, map(unguarded if is_own_output else str, cells[: len(names)]))
        values = {name: cell for name, cell in pairs if cell or name not in unnamed}
        yield Row(line, values, fault and f"line {line} {fault}")


def _records(file: TextIO, header: Header) -> Iterator[tuple[int, list[str], str | None]]:
    """Each record's first line, its cells and its fault. A stray quote costs its own line, and no later one."""
    separator, unread, taken = header.separator, deque[str](), list[str]()

    def lines() -> Iterator[str]:
        while text := unread.popleft() if unread else file.readline(LONGEST_ROW):
            taken.append(text)
            yield text

    def whole(text: str) -> bool:
        return text.count(separator) == len(header.cells) - 1

    line = 1 + sum(1 for _ in islice(file, header.line))
    while True:
        taken.clear()
        try:
            cells = next(csv.reader(lines(), delimiter=separator, skipinitialspace=header.padded, strict=True), None)
        except csv.Error:
            unread.extendleft(reversed(taken[1:]))
            unquoted = separator in ("\t", _NO_SEPARATOR) and whole(taken[0])  # Most TSV is written without quoting.
            fault = None if unquoted else "has a quote that is not closed, or not doubled"
            yield line, taken[0].rstrip("\r\n").split(separator), fault
            line += 1
            continue
        if cells is None:
            return
        doubtful = separator == "\t" and len(taken) > 1 and all(map(whole, taken))
        fault = f"has a quote that joins it to line {line + len(taken) - 1}, though each could be a row of its own"
        yield line, cells, fault if doubtful else None
        line += len(taken)


def _header(line: int, text: str, separator: str) -> Header:
    padded = text.count(separator) == text.count(separator + " ") > 0
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=padded))
    return Header(line, cells, separator if len(cells) > 1 else _NO_SEPARATOR, padded)


def _width(header: Header) -> int:
    return header.width


def _distinct(cells: list[str]) -> list[str]:
    """A column without a name, or with an earlier one's, is named for its place."""
    names: list[str] = []
    for place, cell in enumerate(cells, 1):
        name = cell if cell.strip() else f"column_{place}"
        while name in names or (name != cell and name in cells):
            name += f"_{place}"
        names.append(name)
    return names
