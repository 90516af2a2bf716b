"""Rows from JSON Lines, from a JSON array, and from objects that each span several lines."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, TextIO

import orjson

from logitd.batch.records import Row
from logitd.errors import StartupError

LONGEST_ROW = 256 << 20  # Characters. A row may hold a whole book.
_LONGEST_REQUEST = 16 << 20
_PIECE = 1 << 20
_SPREAD = re.compile(r"\s*(\[\s*[{\]]|\{[ \t]*[\r\n])")
_BETWEEN = re.compile(r"[\s,]*")
_TEXT_OR_NAN = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|NaN')
# Unlike orjson, this takes NaN, which pandas and Python write, and keeps every digit of a long id.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 19 else Decimal(digits))


def is_one_per_line(head: str) -> bool:
    return not _SPREAD.match(head)


def request_lines(file: TextIO) -> Iterator[Row]:
    """The file must escape bytes that are not UTF-8, so that they fail only their own line."""
    for number, text in _lines(file, _LONGEST_REQUEST):
        content = (text or "").encode(errors="surrogateescape")
        yield _parsed(number, text and content, _request, _LONGEST_REQUEST)._replace(content=content)


def line_rows(file: TextIO) -> Iterator[Row]:
    return (_parsed(number, text, _DECODER.decode, LONGEST_ROW) for number, text in _lines(file, LONGEST_ROW))


def spread_rows(file: TextIO) -> Iterator[Row]:
    """A mistake refuses the whole file, since nothing says where the next row begins."""
    text, line = file.read(_PIECE), 1
    at = text.index("[") + 1 if (in_array := text.lstrip().startswith("[")) else 0
    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(text, at)
        except RecursionError:
            raise StartupError("its JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            rest, line = text[at:], line + text.count("\n", 0, at)
            if len(rest) < LONGEST_ROW and (more := file.read(max(_PIECE, len(rest)))):
                text, at = rest + more, 0
            elif rest.rstrip() == "]" * in_array:
                return
            else:
                cause = "it ends too soon" if not rest else error.msg
                line += text.count("\n", at, error.pos)
                raise StartupError(f"it is not valid JSON at line {line}: {cause}") from None
        else:
            yield Row(0, value) if isinstance(value, dict) else Row(0, {}, "the row is not a JSON object")
            at = end


def _request(data: bytes) -> Any:
    """NaN, which pandas writes for a missing value, is null, and so omitted."""
    return orjson.loads(_TEXT_OR_NAN.sub(lambda found: found[1] or b"null", data) if b"NaN" in data else data)


def _lines(file: TextIO, longest: int) -> Iterator[tuple[int, str | None]]:
    """Those that are not blank, with their numbers. One that is too long is None."""
    number = 0
    while piece := file.readline(longest):
        number += 1
        text: str | None = piece.lstrip("\ufeff").strip()  # Files that were joined with `cat` have later BOMs too.
        while len(piece) == longest and piece[-1] not in "\r\n":
            piece, text = file.readline(longest), None
        if text != "":
            yield number, text


def _parsed(number: int, text: str | bytes | None, parse: Callable[[Any], Any], longest: int) -> Row:
    if text is None:
        return Row(number, {}, f"line {number} is over {longest >> 20} MiB; put one object on each line")
    try:
        value = parse(text)
    except RecursionError:
        return Row(number, {}, f"line {number} is nested too deeply")
    except json.JSONDecodeError as error:
        if "UTF-8" in error.msg:
            return Row(number, {}, f"line {number} is not UTF-8 text; save the file as UTF-8")
        cause = f"{error.msg}, at column {error.colno}"
        return Row(number, {}, f"line {number} is not JSON ({cause}); put one whole object on each line")
    if not isinstance(value, dict):
        return Row(number, {}, f"line {number} is not a JSON object; put one on each line")
    return Row(number, value)
