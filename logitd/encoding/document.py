"""A whole reply as bytes: ordinary JSON with row lists and packed arrays anywhere inside it."""

from collections.abc import Iterator
from typing import Any

import orjson

from logitd.encoding.rows import PIECE_BYTES, PackedArray, RowList

INLINE_ENTRIES = 4096  # About the work that a hop to another thread and back costs.
_HOLE = orjson.Fragment(b"\0")  # orjson escapes every NUL in a string, so no text can pass for a hole.


class Document:
    """JSON values, each between `prefix` and `suffix`.

    Iterating gives the bytes in pieces, and writes the arrays only as they are reached.
    """

    __slots__ = ("_arrays", "_between", "small")

    def __init__(self, *values: Any, prefix: bytes = b"", suffix: bytes = b"") -> None:
        self._arrays: list[RowList | PackedArray] = []
        text = b"".join([prefix + orjson.dumps(value, default=self._hole) + suffix for value in values])
        self._between = text.split(b"\0")
        self.small = sum([array.entries for array in self._arrays]) <= INLINE_ENTRIES

    def _hole(self, array: RowList | PackedArray) -> orjson.Fragment:
        self._arrays.append(array)
        return _HOLE

    def __iter__(self) -> Iterator[bytes]:
        parts: list[bytes] = []
        size = 0
        for part in self._parts():
            parts.append(part)
            size += len(part)
            if size >= PIECE_BYTES // 2:
                yield b"".join(parts)
                parts, size = [], 0
        if parts:
            yield b"".join(parts)

    def __bytes__(self) -> bytes:
        return b"".join(self._parts())

    def _parts(self) -> Iterator[bytes]:
        yield self._between[0]
        for array, text in zip(self._arrays, self._between[1:], strict=True):
            yield from array
            yield text
