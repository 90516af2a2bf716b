"""The one reader. It goes through its input once before any model loads, and refuses what cannot work."""

import re
import reprlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, TextIO

import orjson
import pyarrow as pa

from logitd.batch.reading.column_types import infer_types
from logitd.batch.reading.csv_rows import csv_rows, find_header
from logitd.batch.reading.json_rows import is_one_per_line, line_rows, request_lines, spread_rows
from logitd.batch.reading.opening import STANDARD_STREAM, Opened, open_file, text_of
from logitd.batch.reading.parquet_rows import parquet_rows, parquet_types
from logitd.batch.records import Row, Types, matching, to_json
from logitd.errors import StartupError

Needs = Sequence[tuple[str, ...]]  # Sets of columns, of which the input must have one.

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_PIECE = 1 << 20


class Source:
    """`text_column` is where a text file's content goes. Without one, text files are not expected.

    With `takes_requests`, a file of /v1/logprobs requests will do in place of the `needs`.
    """

    def __init__(
        self,
        paths: list[Path],
        needs: Needs,
        stack: ExitStack,
        *,
        text_column: str | None,
        as_text: bool,
        takes_requests: bool,
    ) -> None:
        self.columns: Types = {}  # The user's own. Those of JSON are called text until `infer_types`.
        self.count: int | None = None  # Unknown for a stream.
        self.requests = self.is_parquet = False
        self._takes_requests = takes_requests
        self._needs = needs
        self._read: Callable[[], Iterator[Row]]
        self._typed = True
        path = paths[0]
        with _blaming(path):
            if path.is_dir() and len(paths) == 1:
                self._open_parquet(sorted(path.glob("[!._]*.parquet")))
                return
            by_name = None if text_column else False
            opened = open_file(path, stack, as_text=as_text or by_name, may_stream=takes_requests)
            if opened.kind != "text" and len(paths) == 1:
                self._open_table(opened, bool(text_column))
                return
        self._open_texts(paths, opened, stack, text_column or "", as_text or None)

    def rows(self, settings: bytes) -> Iterator[Row]:
        digest = blake2b(settings, digest_size=8)
        for row in self._read():
            digest.update(b"%d:%b\n" % (row.number, row.content))
            yield row._replace(digest=digest.hexdigest())

    def infer_types(self) -> None:
        if not (self._typed or self.requests):
            self.columns = infer_types(self._read, list(self.columns))

    def _open_table(self, opened: Opened, takes_text: bool) -> None:
        if opened.kind == "parquet":
            self._open_parquet([opened.file])
            return
        self.requests = self._takes_requests and opened.requests
        if self.requests and is_one_per_line(opened.head):
            self._read = partial(_parse, opened.file, request_lines)
            self.count = sum(1 for _ in self._read()) if opened.file.seekable() else None
            return
        _check_encoding(opened.file)
        parse: Callable[[TextIO], Iterator[Row]] = line_rows if is_one_per_line(opened.head) else spread_rows
        if opened.kind == "csv":
            with text_of(opened.file) as text:
                header = find_header(text, self._suffices)
            if header:
                self._check_columns(header.cells, "; --text reads it as one document" * takes_text)
                parse = partial(csv_rows, header=header)
        self._typed = opened.kind == "csv"
        self._read = lambda: _numbered(_parse(opened.file, parse))
        self._survey()

    def _open_parquet(self, parts: list[Any]) -> None:
        if not parts:
            raise StartupError("it is a folder that holds no Parquet parts; name a file")
        self.columns, self.is_parquet = parquet_types(parts), True
        self.requests = self._takes_requests and "continuations" in self.columns
        if not self.requests:
            self._check_columns(list(self.columns))
        self._read = lambda: _numbered(parquet_rows(parts))
        self._survey()

    def _open_texts(
        self, paths: list[Path], first: Opened, stack: ExitStack, column: str, as_text: bool | None
    ) -> None:
        """There may be more files than can be open at once. Only pipes stay open, since they can be read only once."""
        kept = {paths[0]: first}
        for path in paths:
            if path not in kept and (path == STANDARD_STREAM or not path.is_file()):
                with _blaming(path):
                    kept[path] = open_file(path, stack, as_text=as_text)

        def read() -> Iterator[Row]:
            for number, path in enumerate(paths, 1):
                with _blaming(path), ExitStack() as briefly:
                    opened = kept.get(path) or open_file(path, briefly, as_text=as_text)
                    if opened.kind != "text":
                        raise StartupError("only text files can be read several at once; --text reads any file as one")
                    _check_encoding(opened.file)
                    with text_of(opened.file, newline=None) as text:
                        values = {"file": path.as_posix().encode(errors="replace").decode(), column: text.read()}
                yield Row(number, values, content=to_json(values))

        self._read, self.columns = read, {"file": pa.string()}
        self.count = sum(1 for _ in read())

    def _survey(self) -> None:
        names: dict[str, Any] = {}
        self.count, fault = 0, None
        for row in self._read():
            names |= row.values
            self.count, fault = row.number, fault or row.fault
        if fault and not names:
            raise StartupError(fault)
        if self.count and not self.requests:
            self._check_columns(list(names))
        self.columns = self.columns or dict.fromkeys(names, pa.string())

    def _suffices(self, names: list[str]) -> bool:
        return any(all(matching(column, names) for column in need) for need in self._needs)

    def _check_columns(self, names: list[str], advice: str = "") -> None:
        if not self._suffices(names):
            choices = self._needs
            if len(choices) == 1:
                choices = [tuple(column for column in choices[0] if not matching(column, names))]
            wanted = ", or ".join(" and ".join(map(repr, need)) for need in choices)
            found = ", ".join(map(reprlib.repr, names[:20]))
            raise StartupError(f"it needs a column named {wanted}, but its columns are {found}{advice}")
        for column in (column for need in self._needs for column in need):
            if self._typed and (names.count(column) > 1 or len(matching(column, names)) > 1):
                raise StartupError(f"more than one of its columns is named {column!r}; rename the others")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (StartupError, pa.ArrowException, UnicodeError, zlib.error, EOFError, OSError) as error:
        name = "standard input" if path == STANDARD_STREAM else path
        raise StartupError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _parse(file: Any, parse: Callable[[TextIO], Iterator[Row]]) -> Iterator[Row]:
    with text_of(file) as text:
        yield from parse(text)


def _check_encoding(file: Any) -> None:
    line = 1
    with text_of(file, newline=None) as text:
        while piece := text.read(_PIECE):
            if bad := _ESCAPED_BYTE.search(piece):
                line += piece.count("\n", 0, bad.start())
                raise StartupError(f"line {line} is not UTF-8 text; save the file as UTF-8")
            line += piece.count("\n")


def _numbered(rows: Iterator[Row]) -> Iterator[Row]:
    """Rows are known by their order and their values, so that it makes no difference how the file was saved."""
    for number, (_, values, fault, *_) in enumerate(rows, 1):
        try:
            yield Row(number, values, fault, to_json(values))
        except orjson.JSONEncodeError as error:
            yield Row(number, {}, f"the row cannot be written back: {error}")
