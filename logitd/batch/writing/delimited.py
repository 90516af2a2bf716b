"""CSV and TSV output. A list is written as JSON."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import orjson

from logitd.batch.formulas import guarded
from logitd.batch.records import Layout, Mark, Values, to_text
from logitd.batch.writing.appending import Appender
from logitd.batch.writing.resume import damaged, foreign

# A request takes a row for each continuation. This counts them down, so that a kill between two of them shows.
_ROWS_LEFT = "rows_left"


class CsvWriter(Appender):
    separator = ","
    _has_header = False

    @classmethod
    def encode(cls, layout: Layout, results: list[Values]) -> list[bytes]:
        columns = _columns(layout)
        if layout.requests:
            results = [values | {_ROWS_LEFT: len(results) - place} for place, values in enumerate(results, 1)]
        return [cls._line(map(values.get, columns)) for values in results]

    def marks(self) -> Iterator[Mark]:
        """Read these to their end before the first write."""
        if not self._path:
            return
        header, layout = self._header(), self._layout
        self._file.seek(0)
        if not header.startswith(found := self._file.read(len(header))):
            raise foreign(self._path)
        if found != header:
            self.cut_at = 0 if found else None
            return
        self._has_header, start, columns = True, len(header), _columns(layout)
        lines = (line.decode(errors="replace") for line in self._file if line.endswith(b"\n"))
        numbers = [layout.names[column] for column in (layout.unit, *layout.summed)]
        count = 1
        try:
            for count, cells in enumerate(csv.reader(lines, delimiter=self.separator, strict=True), 2):
                stored = {name: cell for name, cell in zip(columns, cells, strict=True) if cell}
                if not layout.requests or stored[_ROWS_LEFT] == "0":
                    stored |= {name: orjson.loads(stored[name]) for name in numbers if name in stored}
                    yield layout.mark(stored, f"record {count}")
                    start = self._file.tell()
        except csv.Error:
            if self._file.read(1):  # At the very end, it is a kill inside a text of several lines.
                raise damaged(self._path, f"record {count + 1}", "it is not a whole record") from None
        except (KeyError, ValueError):
            raise damaged(self._path, f"record {count}", "it is not a whole record") from None
        if self._file.tell() > start:
            self.cut_at = start

    def write(self, encoded: Iterable[bytes]) -> None:
        super().write(encoded if self._has_header else chain([self._header()], encoded))
        self._has_header = True

    def _header(self) -> bytes:
        return self._line(_columns(self._layout))

    @classmethod
    def _line(cls, values: Iterable[Any]) -> bytes:
        csv.writer(text := io.StringIO(), delimiter=cls.separator).writerow(map(_cell, values))
        return text.getvalue().encode()


class TsvWriter(CsvWriter):
    separator = "\t"


def _columns(layout: Layout) -> list[str]:
    return [*layout.types, *[_ROWS_LEFT] * layout.requests]


def _cell(value: Any) -> str:
    return guarded(to_text(value) or "")
