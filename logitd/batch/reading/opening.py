"""From a path to bytes that can be read more than once, and to the kind of file that they are."""

import gzip
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from logitd.errors import StartupError

Kind = Literal["csv", "json", "parquet", "text"]

STANDARD_STREAM = Path("-")
_HEAD_BYTES = 1 << 20
_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1"
_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
}
_FOREIGN = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive; unpack it, or save it as CSV in UTF-8",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "compressed, but not with gzip; unpack it, or pipe it in as -",
    rb"\xff\xfe|\xfe\xff|.{0,1}\0": "UTF-16 or not text at all; save it as UTF-8",
    rb"%PDF-|\x89PNG|\xff\xd8\xff|ARROW1|SQLite format 3\0": "not CSV, TSV, JSON, JSON Lines, Parquet or text",
}
_REQUEST_KEY = re.compile(r'"continuations"\s*:')  # Inside a text, the quotes would be escaped.


class Opened(NamedTuple):
    file: Any  # Binary, and seekable unless it is a stream of requests.
    kind: Kind
    head: str

    @property
    def requests(self) -> bool:
        return self.kind == "json" and bool(_REQUEST_KEY.search(self.head))


def open_file(path: Path, stack: ExitStack, *, as_text: bool | None, may_stream: bool = False) -> Opened:
    """With None for `as_text`, the name decides. Only request lines can be streamed, as they need no survey."""
    file: Any = sys.stdin.buffer if path == STANDARD_STREAM else stack.enter_context(path.open("rb"))
    if not file.seekable():
        head = _decoded(file.peek())
        if may_stream and head.startswith('{"') and (stream := Opened(file, "json", head)).requests:
            return stream
        file = _copied(file, stack)
    if (start := _head(file)).startswith(_GZIP):
        start = _head(file := stack.enter_context(gzip.GzipFile(fileobj=file)))
        file = _copied(file, stack) if start.startswith(_PARQUET) else file  # Its index is at its end.
    if start.startswith(_PARQUET):
        return Opened(file, "parquet", "")
    for signature, what in _FOREIGN.items():
        if re.match(signature, start):
            raise StartupError(f"it is {what}")
    suffix, head = Path(path.name.lower().removesuffix(".gz")).suffix, _decoded(start)
    if suffix == ".parquet":
        raise StartupError("it is not Parquet, though its name says so")
    if as_text or (as_text is None and suffix and suffix not in _BY_SUFFIX):
        return Opened(file, "text", head)
    like_json = head.lstrip()[:1] in "[{" or _REQUEST_KEY.search(head)
    return Opened(file, _BY_SUFFIX.get(suffix, "json" if like_json else "csv"), head)


@contextmanager
def text_of(file: Any, newline: str | None = "") -> Iterator[TextIO]:
    """From the start, and leaving the file open. Bytes that are not UTF-8 become lone surrogates."""
    if file.seekable():
        file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline)
    try:
        yield text
    finally:
        if not text.closed:
            text.detach()


def _head(file: Any) -> bytes:
    file.seek(0)
    head: bytes = file.read(_HEAD_BYTES)
    file.seek(0)
    return head


def _decoded(head: bytes) -> str:
    return head.decode("utf-8-sig", "replace")


def _copied(file: Any, stack: ExitStack) -> Any:
    shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
    return copy
