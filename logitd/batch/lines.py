"""Reading the input file, one line at a time."""

from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, TextIO

import orjson

from logitd.batch.records import Line
from logitd.errors import InvalidRequestError

_LONGEST_LINE = 16 << 20
_BYTES: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}  # Bad bytes fail only their own line.


def open_input(path: Path) -> TextIO:
    file: TextIO = path.open(newline="", **_BYTES)
    return file


def read_lines(file: TextIO, settings: bytes) -> Iterator[Line]:
    digest, number, end = blake2b(settings, digest_size=8), 0, 0
    while text := file.readline(_LONGEST_LINE):
        number += 1
        end += len(text.encode(**_BYTES))
        # Files that were joined with `cat` have a BOM on later lines too.
        data: bytes | None = text.lstrip("\ufeff").strip().encode(**_BYTES)
        while len(text) == _LONGEST_LINE and text[-1] not in "\r\n":
            text, data = file.readline(_LONGEST_LINE), None
            end += len(text.encode(**_BYTES))
        if data != b"":
            digest.update(b"%d:%b\n" % (number, data or b""))
            yield Line(number, digest.hexdigest(), data, end)


def parse(line: Line) -> dict[str, Any]:
    if line.data is None:
        raise InvalidRequestError(f"the line is over {_LONGEST_LINE >> 20} MiB; put one request on each line")
    try:
        fields = orjson.loads(line.data)
    except orjson.JSONDecodeError as error:
        if b"\0" in line.data or "UTF-8" in error.msg:
            raise InvalidRequestError("the line is not UTF-8 text; save the file as UTF-8, uncompressed") from None
        message = f"the line is not JSON ({error.msg}, at column {error.colno}); put one whole object on each line"
        raise InvalidRequestError(message) from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("the line is not a JSON object; put one request on each line")
    if isinstance(fields.get("id"), list | dict):
        raise InvalidRequestError("id must be a text or a number", "id")
    return fields
