"""JSON values that stay arrays until they are sent: score rows laid out by a template, and packed arrays."""

import string
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Literal

import numpy as np
import orjson
import pybase64
from numpy.typing import NDArray

from logitd.encoding.kernel import BLOCK, Field, write_rows
from logitd.engine.scores import ScoreRows

PIECE_BYTES = 512 * 1024  # A piece stays in the L2 cache on its way to the socket.
_LONGEST_NUMBER = 24
_FIRST_TOP_COLUMN = 4  # After token_id, logprob, rank and entropy.


class TokenTable:
    """Every id's string and bytes, already in JSON, in the form that `write_rows` reads."""

    def __init__(self, strings: Sequence[str], token_bytes: Sequence[bytes]) -> None:
        text, starts = bytearray(), [0]
        for value in chain(strings, map(list, token_bytes)):
            text += orjson.dumps(value)
            starts.append(len(text))
        self.starts = np.array(starts, np.int32)
        self.text = np.frombuffer(text + bytes(BLOCK), np.uint8)
        self.longest = max(int(np.diff(self.starts).max()), _LONGEST_NUMBER)

        shared = [text for text, ids in Counter(strings).items() if ids > 1]
        group_of = {text: group for group, text in enumerate(shared, 1)}
        self.twins = np.fromiter((group_of.get(text, 0) for text in strings), np.int32, len(strings))
        self.groups = len(shared) + 1 if shared else 0


class Layout:
    """How one row reads in JSON: `actual`, then `alternative` once for each, with commas between, then `closing`.

    Templates may hold $id, $value, $rank, $token, $bytes and $entropy. With a `key`, a row is one object, in which
    no key comes twice. A row with no prediction is written as `blank`, unless that is None.
    """

    def __init__(
        self,
        actual: str,
        alternative: str = "",
        closing: str = "",
        *,
        key: Literal["id", "token"] | None = None,
        blank: str | None = "null",
    ) -> None:
        self.has_alternatives = bool(alternative)
        self.keyed_by_token = key == "token"
        sections = [_compile(template) for template in (actual, alternative, closing, blank or "")]
        _, *firsts = np.cumsum([1] + [len(steps) for steps in sections[:-1]])
        self.program = np.concatenate([np.zeros_like(sections[0][:1]), *sections])
        self.program[0, :4] = firsts[0], firsts[1], firsts[2] if blank else 0, key is not None


def _compile(template: str) -> NDArray[np.int64]:
    steps: list[tuple[Field, bytes]] = []
    parts = string.Template.pattern.split(template)  # A literal, then four groups, of which the second is the name.
    for literal, name in zip(parts[::5], [*parts[2::5], "end"], strict=True):
        *leading, last = [literal[at : at + BLOCK].encode() for at in range(0, len(literal) or 1, BLOCK)]
        steps += [*((Field.NOTHING, text) for text in leading), (Field[name.upper()], last)]
    return np.array([[field, len(text), *np.frombuffer(text.ljust(BLOCK), np.int64)] for field, text in steps])


class _Scratch(threading.local):
    """One buffer per thread, so that writing never touches fresh pages."""

    def __init__(self) -> None:
        self.array = np.empty(0, np.uint8)
        self.view = self.array.data

    def reserve(self, size: int) -> None:
        self.array = np.empty(size, np.uint8)
        self.view = self.array.data


_scratch = _Scratch()


class RowList:
    """A JSON list with one element per score row. The alternatives are the best k, or the `selected` ids."""

    __slots__ = ("_columns", "_layout", "_table", "_words", "entries")

    def __init__(self, table: TokenTable, layout: Layout, rows: ScoreRows, selected: bool = False) -> None:
        self._table, self._layout = table, layout
        width = rows.itemsize // 4
        self._words = np.ascontiguousarray(rows).view(np.int32).reshape(len(rows), width)
        if not layout.has_alternatives:
            self._columns = 0, 0, 0
        elif selected:
            count = rows.dtype["selected_ids"].shape[0]
            self._columns = count, width - 2 * count, width - count
        else:
            count, ids = rows.dtype["top_logprobs"].shape[0], rows.dtype["top_ids"].shape[0]
            self._columns = count, _FIRST_TOP_COLUMN if ids else 0, _FIRST_TOP_COLUMN + ids
        self.entries = len(rows) * (self._columns[0] + 1)

    def __iter__(self) -> Iterator[bytes]:
        table, program = self._table, self._layout.program
        tables = program, table.starts, table.text, table.twins, table.groups * self._layout.keyed_by_token
        size_needed = PIECE_BYTES + len(program) * (BLOCK + table.longest)
        yield b"["
        cursor = 0
        while True:
            if len(_scratch.view) < size_needed:  # Each piece may be written by another thread.
                _scratch.reserve(size_needed)
            size, cursor = write_rows(_scratch.array, PIECE_BYTES, cursor, self._words, *self._columns, *tables)
            yield _scratch.view[:size].tobytes()
            if not cursor:
                break
        yield b"]"


class PackedArray:
    """An int32, float32 or bool array as {"dtype", "shape", "data"}, with the data in base64."""

    __slots__ = ("_array", "entries")

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.entries = array.size // 8  # A value costs about an eighth of a JSON entry, in time and in bytes.

    def __iter__(self) -> Iterator[bytes]:
        array = self._array
        dtype = {"f": b"float32", "i": b"int32", "b": b"bool"}[array.dtype.kind]
        yield b'{"dtype":"%b","shape":%b,"data":"' % (dtype, orjson.dumps(array.shape))
        # A multiple of three rows is a multiple of three bytes, so the pieces join without padding.
        step = 3 * max(1, PIECE_BYTES // (4 * array[:1].nbytes or 1))
        for start in range(0, len(array), step):
            yield pybase64.b64encode(array[start : start + step].tobytes())
        yield b'"}'
