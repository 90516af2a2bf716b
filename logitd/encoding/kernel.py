"""The compiled loop that writes score rows as JSON, by filling in a small template for each entry.

`at` is always a raw address. Stores are whole words and may run past the text that they mean to write; the next
store covers the excess, and the caller keeps a margin at the end of the buffer. The disk cache notices changes
to this folder only, so all that the kernel calls lives here.
"""

# mypy: disallow-untyped-decorators=False

from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from logitd.compiled import Compiler

FLOOR = -9999.0  # JSON has no -inf.
BLOCK = 32  # Bytes moved by one copy, and so the longest literal of one template step.


class Field(IntEnum):
    """What a template step writes after its literal."""

    END = 0
    NOTHING = 1
    ID = 2
    VALUE = 3
    RANK = 4
    TOKEN = 5
    BYTES = 6
    ENTROPY = 7


def _word(text: bytes) -> int:
    return int.from_bytes(text, "little")


_NULL, _SMALL, _ASCII = _word(b"null"), _word(b"0.000000"), _word(b"00000000")
_COMMA, _MINUS, _POINT, _E = b",-.e"
_LOWEST_POWER = -50
_POWERS = np.array([float(f"1e{power}") for power in range(_LOWEST_POWER, 60)])
_FLOOR_BITS = int(np.float32(-FLOOR).view(np.int32))
_INFINITY_BITS = 0x7F800000
_BATCH = 128  # Alternatives whose digits are found in one loop, ahead of their entries.


@intrinsic
def _store(context: Any, at: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, types.int64), emit


@intrinsic
def _copy_block(context: Any, at: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, origin = (builder.inttoptr(arg, ir.VectorType(ir.IntType(8), BLOCK).as_pointer()) for arg in args)
        builder.store(builder.load(origin, align=1), target, align=1)

    return types.void(types.int64, types.int64), emit


@register_jitable(forceinline=True)
def _float(bits: int) -> float:
    return float(np.float64(np.int32(bits).view(np.float32)))


@register_jitable(forceinline=True)
def _eight_digits(number: int) -> int:
    """One decimal digit per byte, the highest first in memory. Each step halves all lanes of the word at once."""
    high = (number * 109951163) >> 40
    fours = high | (number - 10000 * high) << 32
    high = (fours * 10486) >> 20 & 0x0000007F0000007F
    twos = high | (fours - 100 * high) << 16
    high = (twos * 103) >> 10 & 0x000F000F000F000F
    return high | (twos - 10 * high) << 8


@register_jitable(forceinline=True)
def _write_int(at: int, number: int) -> int:
    """The magnitude is below 10**8."""
    _store(at, _MINUS)
    at += number < 0
    digits = _eight_digits(abs(number))
    zeros: int = trailing_zeros(digits | 1 << 56) >> 3
    _store(at, (digits + _ASCII) >> 8 * zeros)
    return at + 8 - zeros


@register_jitable(forceinline=True)
def _decimal(bits: int) -> tuple[int, int]:
    """Round a float32 to the fewest of 7, 8 or 9 digits that read back as it. No branches, so that loops vectorise.

    Returns the eight digits after the first, as `_eight_digits` does, and 16 * exponent + the first digit.
    """
    magnitude = min(bits & 0x7FFFFFFF, _FLOOR_BITS if bits < 0 else _INFINITY_BITS - 1)
    value = _float(magnitude)
    exponent: int = ((int(np.float64(value).view(np.int64)) >> 52) - 1023) * 78913 >> 18  # log10(2) is 78913 / 2**18.
    exponent = exponent if value else 0
    exponent += value >= _POWERS[np.uint64(exponent + 1 - _LOWEST_POWER)]
    scale = _POWERS[np.uint64(8 - exponent - _LOWEST_POWER)]
    scaled = value * scale  # Nine digits stand before its point.
    # The gap below a float is never wider than the gap above, and 0.499 leaves room for the reader's own rounding.
    reach = (value - _float(magnitude - 1)) * 0.499 * scale
    seven, eight, rounded = np.rint(scaled * 0.01) * 100, np.rint(scaled * 0.1) * 10, np.rint(scaled)
    rounded = eight if abs(eight - scaled) < reach else rounded
    rounded = seven if abs(seven - scaled) < reach else rounded
    exponent += rounded >= 1e9
    number = int(np.int32(1e8 if rounded >= 1e9 else rounded))
    first = number * 1441151881 >> 57
    return _eight_digits(number - first * 10**8), 16 * exponent + first


@register_jitable(forceinline=True)
def _write_float(at: int, bits: int, digits: int, lead: int) -> int:
    """The last two are `_decimal(bits)`."""
    if bits & 0x7FFFFFFF > _INFINITY_BITS:
        _store(at, _NULL)
        return at + 4
    _store(at, _MINUS)
    at += bits < 0
    length: int = 8 - (leading_zeros(digits) >> 3)  # Of the digits after the first, without trailing zeros.
    exponent, first, digits = lead >> 4, (lead & 15) + _ASCII, digits + _ASCII
    if -5 <= exponent < 0:
        _store(at, _SMALL)
        _store(at + 1 - exponent, first)
        _store(at + 2 - exponent, digits)
        return at + 2 - exponent + length
    whole = exponent if 0 <= exponent < 8 else 0
    _store(at, first)
    _store(at + 1, digits)
    _store(at + 1 + whole, _POINT)
    _store(at + 2 + whole, digits >> 8 * whole)
    at += 2 + max(length, whole + 1)
    if whole != exponent:
        _store(at, _E)
        at = _write_int(at + 1, exponent)
    return at


@register_jitable
def _decimals(values: Any, digits: Any, leads: Any) -> None:
    for index in range(len(values)):
        digits[index], leads[index] = _decimal(values[index])


@register_jitable
def _best_of_twins(row: Any, count: int, ids_at: int, values_at: int, twins: Any, best: Any) -> None:
    """For each group of ids that share a string, note the slot that comes first and the highest value."""
    for group in range(len(best)):
        best[group, 0] = -1
    for slot in range(count + 1):
        token = row[ids_at + slot - 1] if slot else row[0]
        bits = row[values_at + slot - 1] if slot else row[1]
        if token >= 0 and twins[token]:
            group = twins[token]
            if best[group, 0] < 0:
                best[group, 0], best[group, 1] = slot, bits
            elif _float(bits) > _float(best[group, 1]):
                best[group, 1] = bits


def _array(dtype: Any, dimensions: int) -> Any:
    return types.Array(dtype, dimensions, "C", readonly=True)


@Compiler(Path(__file__).parent).njit(
    types.UniTuple(types.int64, 2)(
        *(types.uint8[::1], types.int64, types.int64),
        *(_array(types.int32, 2), types.int64, types.int64, types.int64),
        *(_array(types.int64, 2), _array(types.int32, 1), _array(types.uint8, 1), _array(types.int32, 1), types.int64),
    ),
    nogil=True,
)
def write_rows(
    out: NDArray[np.uint8],
    room: int,
    cursor: int,
    rows: NDArray[np.int32],
    count: int,
    ids_at: int,
    values_at: int,
    program: NDArray[np.int64],
    starts: NDArray[np.int32],
    text: NDArray[np.uint8],
    twins: NDArray[np.int32],
    groups: int,
) -> tuple[int, int]:
    """Write entries until `room` bytes are passed. Return the size and the cursor to go on from, 0 at the end.

    A row has `count + 2` slots: the actual token, its alternatives, and the closing text. The alternatives' ids
    start in column `ids_at` (0: an id is its position) and their values in column `values_at`.
    `program[0]` is (first step of an alternative, of the closing text, of a blank row or 0, whether rows are
    objects keyed by token). Each other line is a step: (field, the literal's length, the literal).
    `text[starts[i]:starts[i + 1]]` is id i's JSON string, and at i + V its list of bytes.
    `twins[id]`, below `groups`, is shared by ids with one string and 0 for the rest; no groups turns that off.
    """
    begin = at = int(out.ctypes.data)
    literals, table = int(program.ctypes.data) + 16, int(text.ctypes.data)
    alternative, closing, blank, keyed = program[0, 0], program[0, 1], program[0, 2], program[0, 3]
    best = np.empty((groups, 2), np.int32)
    row, slot = divmod(cursor, count + 2)
    digits, leads = np.empty(_BATCH, np.int64), np.empty(_BATCH, np.int64)
    compared, batched = -1, False
    while row < len(rows):
        if at - begin > room:
            return at - begin, row * (count + 2) + slot
        token, bits, rank, step = rows[row, 0], rows[row, 1], rows[row, 2], 1
        entry, comma, place = slot, row > 0, -1
        slot += 1
        if entry > count:
            step, comma = closing, False
        elif entry:
            place = (entry - 1) % _BATCH
            if not (place and batched):
                batch = values_at + entry - 1 - place
                _decimals(rows[row, batch : min(batch + _BATCH, values_at + count)], digits, leads)
                batched = True
            actual, token = token, rows[row, ids_at + entry - 1] if ids_at else entry - 1
            if token < 0 or (keyed and token == actual):
                continue
            bits, rank, step, comma = rows[row, values_at + entry - 1], entry, alternative, keyed or entry > 1
        elif rank < 0 and blank:
            step = blank
        if token >= len(twins) or (token < 0 and step != blank):
            raise IndexError("a score row holds an id outside the vocabulary")
        if groups and step != closing and step != blank and twins[token]:
            if compared != row:
                _best_of_twins(rows[row], count, ids_at, values_at, twins, best)
                compared = row
            if best[twins[token], 0] != entry:
                continue
            bits, place = best[twins[token], 1], -1

        _store(at, _COMMA)
        at += comma
        ends_row = step in (closing, blank)
        while True:
            _copy_block(at, literals + step * (16 + BLOCK))
            field = program[step, 0]
            at += program[step, 1]
            step += 1
            if field == Field.END:
                break
            if field == Field.VALUE or field == Field.ENTROPY:
                value = bits if field == Field.VALUE else rows[row, 3]
                decimal = _decimal(value) if place < 0 else (digits[place], leads[place])
                at = _write_float(at, value, decimal[0], decimal[1])
            elif field == Field.ID or field == Field.RANK:
                at = _write_int(at, token if field == Field.ID else rank)
            elif field != Field.NOTHING:
                line = token if field == Field.TOKEN else token + len(twins)
                start, size = starts[line], starts[line + 1] - starts[line]
                _copy_block(at, table + start)
                for done in range(BLOCK, size, BLOCK):
                    _copy_block(at + done, table + start + done)
                at += size
        if ends_row:
            row, slot = row + 1, 0
    return at - begin, 0
