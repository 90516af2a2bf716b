"""The instructions that multiply 16-bit whole numbers. Every processor's choice gives the same exact result."""

from typing import Any

from llvmlite import ir

from logitd.engine.backends.cpu.lowering import FEATURES, I16, I32, LANES, WORDS, call, emit_load

SHORTS = ir.VectorType(I16, 2 * LANES)
_WIDE = "avx512bw" in FEATURES


def emit_dot(builder: Any, a: Any, b: Any, running: Any) -> Any:
    """Add to each int32 of `running` the two products of the halves of the words of `a` and `b`."""
    if "avx512vnni" in FEATURES:
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", WORDS, running, a, b)
    if "avxvnni" in FEATURES:
        return _in_halves(builder, "llvm.x86.avx512.vpdpwssd.256", WORDS, running, a, b)
    a, b = builder.bitcast(a, SHORTS), builder.bitcast(b, SHORTS)
    if _WIDE:
        return builder.add(running, call(builder, "llvm.x86.avx512.pmaddw.d.512", WORDS, a, b))
    if "avx2" in FEATURES:
        return builder.add(running, _in_halves(builder, "llvm.x86.avx2.pmadd.wd", WORDS, a, b))
    for first in (0, 1):  # Arm has a widening multiply-add for this.
        every_other = WORDS(list(range(first, 2 * LANES, 2)))
        x, y = (builder.sext(builder.shuffle_vector(v, v, every_other), WORDS) for v in (a, b))
        running = builder.add(running, builder.mul(x, y))
    return running


def emit_multipliers(builder: Any, pointer: Any) -> Any:
    """Load LANES columns' 16-bit multipliers, each for both halves of a word."""
    each = emit_load(builder, pointer)
    return builder.shuffle_vector(each, each, ir.VectorType(I32, SHORTS.count)([n // 2 for n in range(SHORTS.count)]))


def emit_expanded(builder: Any, pointer: Any, multipliers: Any) -> list[Any]:
    """The words of two steps, from int8 codes: those of the first are the high bytes, and of the second the low."""
    codes = builder.bitcast(emit_load(builder, builder.bitcast(pointer, I32.as_pointer())), SHORTS)
    highs = (builder.and_(codes, SHORTS([-0x100] * SHORTS.count)), builder.shl(codes, SHORTS([8] * SHORTS.count)))
    return [builder.bitcast(_emit_scaled(builder, high, multipliers), WORDS) for high in highs]


def _emit_scaled(builder: Any, a: Any, b: Any) -> Any:
    """a * b / 2 ** 15, rounded half up, for each of the 16-bit numbers."""
    if _WIDE:
        return call(builder, "llvm.x86.avx512.pmul.hr.sw.512", SHORTS, a, b)
    if "avx2" in FEATURES:
        return _in_halves(builder, "llvm.x86.avx2.pmul.hr.sw", SHORTS, a, b)
    wide = ir.VectorType(I32, 2 * LANES)
    product = builder.add(builder.mul(builder.sext(a, wide), builder.sext(b, wide)), wide([1 << 14] * wide.count))
    return builder.trunc(builder.ashr(product, wide([15] * wide.count)), SHORTS)


def _in_halves(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call a 256-bit instruction on both halves of the vectors."""

    def lanes(start: int, count: int) -> Any:
        return ir.VectorType(I32, count)(list(range(start, start + count)))

    halves = []
    for half in (0, 1):
        parts = [builder.shuffle_vector(v, v, lanes(half * v.type.count // 2, v.type.count // 2)) for v in operands]
        halves.append(call(builder, name, ir.VectorType(result.element, result.count // 2), *parts))
    return builder.shuffle_vector(*halves, lanes(0, result.count))
