"""Teaches numba a vector of 16 floats, and arithmetic on pointers.

The width is 16 on every processor: LLVM splits a vector over narrower registers, so kernels are written once.
No fast-math flag is ever set, so sums run in exactly the order written.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from logitd.compiled import TARGET

LANES = 16
FEATURES = frozenset(name[1:] for name in TARGET[2].split(",") if name[:1] == "+")
IS_X86 = TARGET[0].startswith("x86")
HAS_FMA = "fma" in FEATURES or not IS_X86

Function = TypeVar("Function", bound=Callable[..., Any])

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
FLAGS = ir.VectorType(ir.IntType(1), LANES)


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


def _whole(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def emit_load(builder: Any, pointer: Any) -> Any:
    return builder.load(_whole(builder, pointer), align=4)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(builder.bitcast(value, ir.VectorType(pointer.type.pointee, LANES)), _whole(builder, pointer), align=4)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fma.v16f32", FLOATS, a, b, c) if HAS_FMA else builder.fadd(builder.fmul(a, b), c)


def emit_prefetch(builder: Any, pointer: Any, *, to_write: bool = False) -> None:
    """Into the second-level cache. The address need not be valid."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(int(to_write)), I32(2), I32(1))


@type_callable(operator.add)
def _type_pointer_plus_count(context: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _pointer_plus_count(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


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
