"""16-bit whole numbers: the form of weights, matmul inputs and attention at default precision.

A vector is stored as whole numbers and one float32 unit. An int32 word holds two: elements i and i + LANES of each
run of RUN. Sums of their products are exact, so no processor's vector width can change them. None can overflow,
because the product of two vectors' lengths bounds their dot product, and lengths are scaled to at most _LONGEST.
"""

import math
from typing import Any

from numba import types
from numba.core import cgutils

from logitd.engine.backends.cpu.lowering import I32, LANES, WORDS, emit_load, emit_store, inlined, primitive
from logitd.engine.backends.cpu.vectors import ROUNDER, Pointer, Vector, fma, largest, load_part, maximum, splat, total

RUN = 2 * LANES
RANGE = 32000.0  # Of one number.
# A matmul's input and weight share that range, because Winograd's form of the product adds them.
# The input gets more, since its outliers are far larger. Low-bit weights need more for their groups' multipliers.
INPUT_RANGE, WEIGHT_RANGE = 25000.0, 7700.0
LOW_BIT_INPUT_RANGE, LOW_BIT_WEIGHT_RANGE = 20000.0, 12500.0
_LONGEST = 46000.0  # Below the root of 2 ** 31 by more than rounding can add to a length.
_LOW, _HIGH, _SIXTEEN = WORDS([0xFFFF] * LANES), WORDS([-0x10000] * LANES), WORDS([16] * LANES)


@primitive(types.boolean)
def holds_integers(builder: Any, pointer: Any) -> Any:
    """Known at compile time, so a kernel keeps only one side of each such branch."""
    return cgutils.false_bit if pointer[1].dtype == types.float32 else cgutils.true_bit


@primitive(lambda memory, other: memory if other.dtype == types.float32 else types.CPointer(types.int32))
def as_operand(builder: Any, memory: Any, other: Any) -> Any:
    """View float32 memory as what is multiplied with the other's contents: words, or else floats."""
    return memory[0] if other[1].dtype == types.float32 else builder.bitcast(memory[0], I32.as_pointer())


def _emit_words(builder: Any, pointer: Any, offset: int = 0) -> Any:
    return builder.gep(builder.bitcast(pointer[0], I32.as_pointer()), [I32(offset)])


def _emit_low_halves(builder: Any, first: Any, second: Any) -> Any:
    return builder.or_(builder.and_(first, _LOW), builder.shl(second, _SIXTEEN))


@primitive(types.void)
def _store_low_halves(builder: Any, target: Any, first: Any, second: Any) -> None:
    words = _emit_low_halves(builder, builder.bitcast(first[0], WORDS), builder.bitcast(second[0], WORDS))
    emit_store(builder, _emit_words(builder, target), words)


@primitive(types.void)
def interleave(builder: Any, first: Any, second: Any, target: Any) -> None:
    """From one run of each of two vectors, write RUN words that hold the same element of both."""
    a, b = (emit_load(builder, _emit_words(builder, source)) for source in (first, second))
    emit_store(builder, _emit_words(builder, target), _emit_low_halves(builder, a, b))
    highs = builder.or_(builder.lshr(a, _SIXTEEN), builder.and_(b, _HIGH))
    emit_store(builder, _emit_words(builder, target, LANES), highs)


@inlined
def store_integers(target: Pointer, x: Pointer, count: int, size: Vector) -> Vector:
    """Store `count` floats with `size` as RANGE, and zeros to the run's end. Return the unit. `target` may be `x`."""
    size = maximum(1e-30, size)  # A NaN stays in the unit.
    factor = RANGE / size
    for index in range(0, count, RUN):
        first, second = load_part(x + index, count - index), load_part(x + (index + LANES), count - index - LANES)
        _store_low_halves(target + index // 2, fma(first, factor, ROUNDER), fma(second, factor, ROUNDER))
    return size * (1.0 / RANGE)


@inlined
def dot_size(x: Pointer, count: int, limit: float = RANGE) -> Vector:
    """The size for either side of a dot product, at which no number exceeds `limit`.

    It is not finite if any value, or their squares' sum, is not.
    """
    squares = tallest = splat(0.0)
    for index in range(0, count, LANES):
        square = load_part(x + index, count - index)
        square = square * square
        squares, tallest = squares + square, maximum(square, tallest)
    tallest = tallest * (RANGE / limit) ** 2
    return splat(math.sqrt(largest(maximum(tallest, total(squares) * (RANGE / _LONGEST) ** 2))))


@inlined
def height(x: Pointer, count: int) -> Vector:
    """The size for attention's values, whose weights are scaled by their sum."""
    tallest = poison = splat(0.0)
    for index in range(0, count, LANES):
        value = load_part(x + index, count - index)
        tallest = maximum(maximum(value, 0.0 - value), tallest)
        poison = fma(value, 0.0, poison)  # NaN once any value is not finite.
    return splat(largest(tallest) + total(poison))
