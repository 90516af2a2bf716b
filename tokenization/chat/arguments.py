"""Turns arguments that a model writes in its own notation into JSON, as they arrive."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from logitd.tokenization.chat.markup import GEMMA_KEY, GEMMA_QUOTE, Tags
from logitd.tokenization.chat.reading import Reader, Reading, Sink
from logitd.tokenization.chat.schema_options import ALL_TYPES, ArgumentTypes, Types, type_of

# Several templates write Python's spelling of these.
_SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_BRACKETS = {"array": r"\[", "object": r"\{"}
_GEMMA_SIGNS = {",": ", ", ":": ": "}
_JSON_STRING = r'"(?:[^"\\\n]++|\\.)*+"'


def non_string_pattern(types: Types, value_end: str) -> str:
    """How a tagged value starts that is read as one of these types, even if a string would do too."""
    scalars = [f"({pattern})({value_end})" for name, pattern in _SCALARS.items() if name in types]
    return "|".join([*scalars, *(pattern for name, pattern in _BRACKETS.items() if name in types)])


def read_tagged(reader: Reader, tags: Tags, types: ArgumentTypes, write: Sink) -> Reading[None]:
    """Arguments that break off are left as unfinished JSON."""
    write("{")
    comma = ""
    while tag := (yield from reader.take(tags.key)):
        write(f"{comma}{_json(tag['key'])}: ")
        comma = ", "
        stated = {"true": frozenset({"string"}), "false": ALL_TYPES - {"string"}}
        wanted = stated.get(tag.groupdict().get("is_string", ""), types.of(tag["key"]))
        if not (end := (yield from _read_value(reader, tags.value_ends, wanted, write))):
            return
        if end in tags.written_value_end:
            reader.drop(len(end))
    if (yield from reader.take(tags.end)):
        write("}")


def _read_value(reader: Reader, ends: Sequence[str], types: Types, write: Sink) -> Reading[str | None]:
    other = non_string_pattern(types, "|".join(map(re.escape, ends)))
    if "string" in types and not (other and (yield from reader.match(other))):
        return (yield from _read_string(reader, ends, write))
    pieces: list[str] = []
    while (end := (yield from reader.copy_until([*ends, '"'], pieces.append))) == '"':
        string = yield from reader.match(_JSON_STRING)  # A tag inside it ends nothing.
        reader.move(string.end() if string else 1, pieces.append)
    text = "".join(pieces)
    write(_as_json(text, types if "string" in types else ALL_TYPES) if end else text)
    return end


def read_gemma(reader: Reader, write: Sink) -> Reading[None]:
    """Gemma writes JSON with bare keys, and with a token for the quotes around raw strings. Plain JSON is read too."""
    brackets: list[str] = []
    last = ""
    while True:
        yield from reader.skip_spaces()
        if sign := (yield from reader.take(r"[{}\[\],:]")):
            write(_GEMMA_SIGNS.get(last := sign[0], last))
            if last in "{[":
                brackets.append(last)
            elif last in "}]":
                brackets.pop()
            if not brackets:
                return
        elif (yield from reader.take(re.escape(GEMMA_QUOTE))):
            if not (yield from _read_string(reader, [GEMMA_QUOTE], write)):
                return
            reader.drop(len(GEMMA_QUOTE))
        elif string := (yield from reader.take(_JSON_STRING)):
            write(string[0])
        elif brackets[-1] == "{" and last != ":":
            if not (key := (yield from reader.take(f"{GEMMA_KEY}(?=:)"))):
                return
            write(_json(key[0].rstrip()))
        elif word := (yield from reader.take(r'[^<"{}\[\],]+(?=[,}\]])')):
            write(_as_json(word[0].rstrip(), ALL_TYPES))
        else:
            return


def _read_string(reader: Reader, ends: Sequence[str], write: Sink) -> Reading[str | None]:
    write('"')
    if end := (yield from reader.copy_until(ends, lambda text: write(_json(text)[1:-1]))):
        write('"')
    return end


def _as_json(text: str, types: Types) -> str:
    """The text as a value of one of these types, in JSON or in Python's spelling, or else as a string."""
    with suppress(ValueError, RecursionError):
        if type_of(json.loads(text, parse_constant=int)) in types:  # `int` refuses NaN and Infinity, as JSON does.
            return text.strip()
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if type_of(value := ast.literal_eval(text.strip())) in types - {"string"}:
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()  # No lone surrogates.
    return _json(text)


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
