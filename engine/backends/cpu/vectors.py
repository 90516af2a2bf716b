"""What kernels do with vectors, besides arithmetic and comparisons."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from logitd.engine.backends.cpu.lowering import (
    FLAGS,
    FLOATS,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    as_floats,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
    flags,
    floats,
    inlined,
    primitive,
    shared,
)

LOG2_E, _LOG_2 = 1.4426950408889634, 0.6931471805599453
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest whole number in a float's low bits.

# Annotations for kernel code, which only numba can check.
Vector = Any
Pointer = Any
single: Any = types.float32  # Rounds a number to float32.


@primitive(floats)
def load(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(emit_load(builder, pointer[0]), FLOATS)


@primitive(types.void)
def store(builder: Any, pointer: Any, value: Any) -> None:
    emit_store(builder, pointer[0], as_floats(builder, value))


@primitive(lambda pointer: pointer)
def _spare(builder: Any, like: Any) -> Any:
    """Stack space for one vector of the pointer's elements."""
    return cgutils.alloca_once(builder, like[0].type.pointee, size=LANES)


def _pointer_to(element: Any) -> Any:
    return element if isinstance(element, types.CPointer) else types.CPointer(element.instance_type)


@primitive(lambda pointer, element: _pointer_to(element))
def retype(builder: Any, pointer: Any, element: Any) -> Any:
    """`element` is a NumPy type, or another pointer whose type to take."""
    return builder.bitcast(pointer[0], cpu_target.target_context.get_value_type(_pointer_to(element[1])))


@primitive(types.void)
def prefetch(builder: Any, pointer: Any) -> None:
    emit_prefetch(builder, pointer[0])


@primitive(types.void)
def prefetch_to_write(builder: Any, pointer: Any) -> None:
    """This also takes the line from any other core that has read it, which can be as slow as memory."""
    emit_prefetch(builder, pointer[0], to_write=True)


@primitive(floats)
def splat(builder: Any, number: Any) -> Any:
    return as_floats(builder, number)


@primitive(floats)
def lane_numbers(builder: Any, first: Any) -> Any:
    return builder.fadd(as_floats(builder, first), FLOATS([float(lane) for lane in range(LANES)]))


@primitive(floats)
def fma(builder: Any, *operands: Any) -> Any:
    return emit_fma(builder, *(as_floats(builder, operand) for operand in operands))


@primitive(floats)
def where(builder: Any, condition: Any, yes: Any, no: Any) -> Any:
    return builder.select(condition[0], as_floats(builder, yes), as_floats(builder, no))


@primitive(types.int64)
def bits_of(builder: Any, condition: Any) -> Any:
    """Bit i is lane i's flag."""
    return builder.zext(builder.bitcast(condition[0], I16), I64)


@primitive(flags)
def flags_of(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits[0], I16), FLAGS)


@primitive(floats)
def _power_of_two(builder: Any, exponent: Any) -> Any:
    """The exponent is held in the low bits of the operand, biased by 127."""
    return builder.bitcast(builder.shl(builder.bitcast(exponent[0], WORDS), WORDS([23] * LANES)), FLOATS)


def _fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (8, 4, 2, 1):
        value = combine(value, builder.shuffle_vector(value, value, WORDS([lane ^ distance for lane in range(LANES)])))
    return builder.extract_element(value, I32(0))


@primitive(types.float32)
def total(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector[0], builder.fadd)


@primitive(types.float32)
def largest(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector[0], lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    """Gives `b` where either is NaN, as `minimum` does."""
    return where(a > b, a, b)


@inlined
def minimum(a: Vector, b: Vector) -> Vector:
    return where(a < b, a, b)


@inlined
def exp2(x: Vector) -> Vector:
    """Within 2e-7 for x up to 127; exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(-127.0, x)
    shifted = x + (ROUNDER + 127)
    rest = x - (shifted - (ROUNDER + 127))
    series = fma(fma(fma(rest, 0.0013264733, 0.009671515), rest, 0.055507336), rest, 0.24022242)
    return fma(fma(series, rest, 0.693147), rest, 1.0) * _power_of_two(shifted)


@shared
def log(x: float) -> float:
    """Within 1e-13 for a positive float64, and NaN for NaN. Libraries' logarithms differ between processors."""
    exponent = 0
    while x > 1.5 and exponent < 1100:
        x, exponent = 0.5 * x, exponent + 1
    while x < 0.75 and exponent > -1100:
        x, exponent = 2.0 * x, exponent - 1
    ratio, series = (x - 1.0) / (x + 1.0), 0.0
    for odd in range(17, 0, -2):
        series = series * (ratio * ratio) + 2.0 / odd
    return series * ratio + exponent * _LOG_2


@inlined
def load_part(pointer: Pointer, count: int) -> Vector:
    """Up to `count` elements, then zeros."""
    if count >= LANES:
        return load(pointer)
    spare = _spare(pointer)
    for lane in range(LANES):
        spare[lane] = pointer[lane] if lane < count else 0
    return load(spare)


@inlined
def store_part(pointer: Pointer, value: Vector, count: int) -> None:
    if count >= LANES:
        store(pointer, value)
    else:
        spare = _spare(pointer)
        store(spare, value)
        for lane in range(count):
            pointer[lane] = spare[lane]
