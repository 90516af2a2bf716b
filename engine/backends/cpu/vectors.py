"""Teaches numba a vector of 16 floats, and pointers to the number formats that tensors use.

The width is 16 on every processor: LLVM splits a vector over narrower registers, so kernels are written once.
No fast-math flag is ever set, so sums run in exactly the order written.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

LANES = 16
LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest whole number in a float's low bits.
FEATURES = frozenset(
    name[1:] for name in cpu_target.target_context.codegen().magic_tuple()[2].split(",") if name[:1] == "+"
)
IS_X86 = cpu_target.target_context.codegen().magic_tuple()[0].startswith("x86")

# Annotations for kernel code, which only numba can check.
Vector = Any
Pointer = Any
single: Any = types.float32  # Rounds a number to float32.
Function = TypeVar("Function", bound=Callable[..., Any])

# numba has no 16-bit floats, so pointers to them are told apart by these integer types.
BFLOAT16, FLOAT16 = types.uint16, types.int16

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
FLAGS, HALVES = ir.VectorType(ir.IntType(1), LANES), ir.VectorType(ir.HalfType(), LANES)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__(name)


floats, flags = VectorType("floats"), VectorType("flags")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS if kind == floats else FLAGS)


def inlined(function: Function) -> Function:
    """Make a function callable from kernels."""
    register_jitable(error_model="numpy", forceinline=True, _nrt=False)(function)
    return function


def shared(function: Function) -> Function:
    """Like `inlined`, for a function too large to copy into each caller."""
    register_jitable(error_model="numpy", _nrt=False)(function)
    return function


def primitive(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a kernel function from `emit(builder, *(value, numba type))`. `result` may depend on the argument types."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = emit(builder, *zip(cgutils.unpack_tuple(builder, args[0]), signature.args[0], strict=True))
            return context.get_dummy_value() if value is None else value

        def typing(context: Any, *args: Any) -> Any:
            kinds = [types.unliteral(kind) for kind in args]
            returned = result if isinstance(result, types.Type) else result(*kinds)
            return returned(types.StarArgTuple.from_types(kinds)), generate

        typing.__name__ = emit.__name__
        return intrinsic(typing)

    return define


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def spread(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, WORDS([0] * LANES))


def as_floats(builder: Any, operand: tuple[Any, Any]) -> Any:
    """Vectors pass, and numbers fill every lane."""
    value, kind = operand
    if kind == floats:
        return value
    if isinstance(kind, types.Integer):
        return spread(builder, builder.sitofp(value, F32))
    return spread(builder, value if kind == types.float32 else builder.fptrunc(value, F32))


def widen(builder: Any, stored: Any, element: Any) -> Any:
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), WORDS([16] * LANES)), FLOATS)
    if element == FLOAT16:
        return builder.fpext(builder.bitcast(stored, HALVES), FLOATS)
    return stored


def _narrow(builder: Any, value: Any, element: Any) -> Any:
    shorts = ir.VectorType(I16, LANES)
    if element == BFLOAT16:  # Round to nearest, ties to even.
        bits, sixteen = builder.bitcast(value, WORDS), WORDS([16] * LANES)
        odd = builder.and_(builder.lshr(bits, sixteen), WORDS([1] * LANES))
        return builder.trunc(
            builder.lshr(builder.add(builder.add(bits, odd), WORDS([0x7FFF] * LANES)), sixteen), shorts
        )
    return builder.bitcast(builder.fptrunc(value, HALVES), shorts) if element == FLOAT16 else value


def _whole(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def emit_load(builder: Any, pointer: Any, element: Any) -> Any:
    return widen(builder, builder.load(_whole(builder, pointer), align=2), element)


def emit_store(builder: Any, pointer: Any, element: Any, value: Any) -> None:
    target = _whole(builder, pointer)
    builder.store(
        builder.bitcast(_narrow(builder, value, element), ir.VectorType(pointer.type.pointee, LANES)), target, align=2
    )


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """For reading, into the second-level cache. The address need not be valid."""
    call(
        builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, cgutils.voidptr_t), I32(0), I32(2), I32(1)
    )


@primitive(floats)
def load(builder: Any, pointer: Any) -> Any:
    return emit_load(builder, pointer[0], pointer[1].dtype)


@primitive(types.void)
def store(builder: Any, pointer: Any, value: Any) -> None:
    emit_store(builder, pointer[0], pointer[1].dtype, as_floats(builder, value))


@primitive(lambda pointer: pointer)
def _spare(builder: Any, like: Any) -> Any:
    """Stack space for one vector of the pointer's elements."""
    return cgutils.alloca_once(builder, like[0].type.pointee, size=LANES)


@primitive(types.float32)
def read(builder: Any, pointer: Any) -> Any:
    """One element, as float32."""
    return builder.extract_element(widen(builder, spread(builder, builder.load(pointer[0])), pointer[1].dtype), I32(0))


def _pointer_to(element: Any) -> Any:
    return element if isinstance(element, types.CPointer) else types.CPointer(element.instance_type)


@primitive(lambda pointer, element: _pointer_to(element))
def retype(builder: Any, pointer: Any, element: Any) -> Any:
    """`element` is a NumPy type, or another pointer whose type to take."""
    return builder.bitcast(pointer[0], cpu_target.target_context.get_value_type(_pointer_to(element[1])))


@type_callable(operator.add)
def _type_pointer_plus_count(context: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _pointer_plus_count(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


@primitive(types.void)
def prefetch(builder: Any, pointer: Any) -> None:
    emit_prefetch(builder, pointer[0])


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


def _define_operator(operation: Any, result: VectorType, emit: Callable[[Any, Any, Any], Any]) -> None:
    @type_callable(operation)
    def typing(context: Any) -> Any:
        return lambda a, b: result if floats in (a, b) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(as_floats(builder, operand) for operand in zip(args, signature.args, strict=True)))

    for kinds in ((floats, floats), (floats, types.Number), (types.Number, floats)):
        lower_builtin(operation, *kinds)(lower)


_ARITHMETIC = {"fadd": operator.add, "fsub": operator.sub, "fmul": operator.mul, "fdiv": operator.truediv}
for _name, _operation in _ARITHMETIC.items():
    _define_operator(_operation, floats, getattr(ir.IRBuilder, _name))
for _sign, _operation in {"<": operator.lt, ">": operator.gt, ">=": operator.ge, "==": operator.eq}.items():
    _define_operator(_operation, flags, lambda builder, a, b, sign=_sign: builder.fcmp_ordered(sign, a, b))  # type: ignore[misc]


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
