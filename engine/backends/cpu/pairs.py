"""Attention in 16-bit whole numbers, for processors that multiply them at twice the float32 rate.

A vector is stored as whole numbers and one float32 unit. With 15 bits for the whole vector's size, this rounds
less than float16 does. An int32 holds a pair: elements i and i + LANES of each run of 2 * LANES.
"""

import math
from typing import Any

from numba import types
from numba.core import cgutils

from logitd.engine.backends.cpu.dense import sum_of_squares
from logitd.engine.backends.cpu.lowering import I32, LANES, WORDS, emit_load, emit_store, inlined, primitive
from logitd.engine.backends.cpu.vectors import ROUNDER, Pointer, Vector, fma, largest, load_part, maximum, splat, total

RANGE = 32700.0  # Leaves room for rounding, so that no sum of products can overflow an int32.
_LOW, _HIGH, _SIXTEEN = WORDS([0xFFFF] * LANES), WORDS([-0x10000] * LANES), WORDS([16] * LANES)


@primitive(types.boolean)
def holds_pairs(builder: Any, pointer: Any) -> Any:
    return cgutils.true_bit if pointer[1].dtype == types.int32 else cgutils.false_bit


@primitive(lambda memory, cache: cache if cache.dtype == types.int32 else memory)
def as_operand(builder: Any, memory: Any, cache: Any) -> Any:
    """View float32 memory as what is multiplied with this cache's contents: pairs, or else floats."""
    return builder.bitcast(memory[0], cache[0].type) if cache[1].dtype == types.int32 else memory[0]


def _emit_words(builder: Any, pointer: Any, offset: int = 0) -> Any:
    return builder.gep(builder.bitcast(pointer[0], I32.as_pointer()), [I32(offset)])


def _emit_low_halves(builder: Any, first: Any, second: Any) -> Any:
    return builder.or_(builder.and_(first, _LOW), builder.shl(second, _SIXTEEN))


@primitive(types.void)
def _store_low_halves(builder: Any, target: Any, first: Any, second: Any) -> None:
    words = _emit_low_halves(builder, builder.bitcast(first[0], WORDS), builder.bitcast(second[0], WORDS))
    emit_store(builder, _emit_words(builder, target), None, words)


@primitive(types.void)
def interleave(builder: Any, first: Any, second: Any, target: Any) -> None:
    """From one run of each of two vectors, write 2 * LANES pairs that hold the same element of both."""
    a, b = (emit_load(builder, _emit_words(builder, source), None) for source in (first, second))
    emit_store(builder, _emit_words(builder, target), None, _emit_low_halves(builder, a, b))
    highs = builder.or_(builder.lshr(a, _SIXTEEN), builder.and_(b, _HIGH))
    emit_store(builder, _emit_words(builder, target, LANES), None, highs)


@inlined
def store_pairs(target: Pointer, x: Pointer, count: int, size: Vector) -> Vector:
    """Store `count` floats, none of which is above `size`, and return their unit. `target` may be `x`."""
    size = maximum(1e-30, size)  # A NaN stays in the unit.
    factor = RANGE / size
    for index in range(0, count, 2 * LANES):
        first, second = load_part(x + index, count - index), load_part(x + (index + LANES), count - index - LANES)
        _store_low_halves(target + index // 2, fma(first, factor, ROUNDER), fma(second, factor, ROUNDER))
    return size * (1.0 / RANGE)


@inlined
def length(x: Pointer, count: int) -> Vector:
    """The size for queries and keys: the product of two lengths bounds their dot product."""
    return splat(math.sqrt(sum_of_squares(x, count)))


@inlined
def height(x: Pointer, count: int) -> Vector:
    """The size for values, whose weights are scaled by their sum."""
    tallest = poison = splat(0.0)
    for index in range(0, count, LANES):
        value = load_part(x + index, count - index)
        tallest = maximum(maximum(value, 0.0 - value), tallest)
        poison = fma(value, 0.0, poison)  # NaN once any value is not finite.
    return splat(largest(tallest) + total(poison))
