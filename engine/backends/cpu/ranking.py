"""Finds and orders the largest values of a row without sorting all of it.

Rows are padded with -inf to a multiple of STRIDE. An entry is an int64 that sorts from the largest value to the
smallest, and among equal values from the lowest id: the value's order is its high half and the id its low half.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from logitd.engine.backends.cpu.lowering import F32, I32, I64, LANES, inlined, primitive, shared
from logitd.engine.backends.cpu.vectors import (
    Pointer,
    bits_of,
    load,
    maximum,
    retype,
    single,
    splat,
    store,
    total,
    where,
)

STRIDE = 1024
_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
_FEW = 80  # Below this an insertion sort beats clearing the radix sort's counts.


@inlined
def work_floats(padded: int) -> int:
    return 4 * padded + 3 * _DIGITS


@primitive(types.int64)
def _bits(builder: Any, value: Any) -> Any:
    return builder.sext(builder.bitcast(value[0], I32), I64)


@primitive(types.float32)
def _from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits[0], I32), F32)


@primitive(types.int64)
def _lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits[0], cgutils.true_bit)


@inlined
def _in_order(bits: int) -> int:
    """Between a float's bits and a signed integer that rises with the float, either way."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@inlined
def id_of(entry: int) -> int:
    return entry & 0xFFFFFFFF


@shared
def count_above(row: Pointer, end: int, value: float, inclusive: bool) -> int:
    """Among the first `end` values, a multiple of 2 * LANES."""
    even = odd = splat(0.0)
    for index in range(0, end, 2 * LANES):
        low, high = load(row + index), load(row + (index + LANES))
        even = where(low >= value if inclusive else low > value, even + 1.0, even)
        odd = where(high >= value if inclusive else high > value, odd + 1.0, odd)
    return int(total(even + odd))


@inlined
def best(row: Pointer, width: int, padded: int, k: int, work: Pointer) -> Pointer:
    """Return at least the k first entries, in order."""
    return between(row, width, padded, _floor_of_best(row, padded, k, work), np.nan, k, work)[0]


@inlined
def _floor_of_best(row: Pointer, padded: int, k: int, peaks: Pointer) -> float:
    """A value that at least k reach, and few more: the kth largest among the peaks of 4k interleaved groups."""
    groups = min(padded, (4 * k + 63) // 64 * 64)
    for index in range(0, groups, LANES):
        store(peaks + index, -np.inf)
    for start in range(0, padded, groups):
        for index in range(0, min(groups, padded - start), LANES):
            store(peaks + index, maximum(load(row + (start + index)), load(peaks + index)))
    low, high = _in_order(_bits(single(-np.inf))), _in_order(_bits(single(np.inf)))
    while high - low > 256:  # The last few bits would spare hardly any entries.
        middle = (low + high) >> 1
        if count_above(peaks, groups, _from_bits(_in_order(middle)), True) >= k:
            low = middle
        else:
            high = middle
    floor: float = _from_bits(_in_order(low))
    return floor


@shared
def between(
    row: Pointer, width: int, padded: int, low: float, high: float, most_ties: int, work: Pointer
) -> tuple[Pointer, int]:
    """The sorted entries of values not below `low` nor at or above `high`, and their count. NaN passes both tests."""
    entries, count, ties = retype(work, np.int64), 0, 0
    for start in range(0, width, LANES):
        values = load(row + start)
        found = 0xFFFF & ~(bits_of(values < low) | bits_of(values >= high))
        while found:
            index = start + _lowest_bit(found)
            found &= found - 1
            value = row[index] + single(0)  # -0.0 ties with 0.0.
            ties += value == low
            if index < width and (value != low or ties <= most_ties):
                entries[count] = ~_in_order(_bits(value)) << 32 | index
                count += 1
    return _sort(entries, count, entries + padded, retype(work + 4 * padded, np.int32)), count


@inlined
def _sort(entries: Pointer, count: int, spare: Pointer, places: Pointer) -> Pointer:
    """Entries arrive in id order, so a stable sort on the high half is enough."""
    if count < _FEW:
        for index in range(1, count):
            entry, place = entries[index], index
            while place and entries[place - 1] > entry:
                entries[place] = entries[place - 1]
                place -= 1
            entries[place] = entry
        return entries
    for index in range(3 * _DIGITS):
        places[index] = 0
    for index in range(count):
        for digit in range(3):
            places[_bin(entries[index], digit)] += 1
    for digit in range(3):
        running = 0
        for index in range(digit * _DIGITS, (digit + 1) * _DIGITS):
            places[index], running = running, running + places[index]
        for index in range(count):
            place = places + _bin(entries[index], digit)
            spare[place[0]] = entries[index]
            place[0] += 1
        entries, spare = spare, entries
    return entries


@inlined
def _bin(entry: int, digit: int) -> int:
    return digit * _DIGITS + ((entry >> 32) + (1 << 31) >> digit * _DIGIT_BITS & _DIGITS - 1)
