"""The instructions that multiply 16-bit whole numbers. Every processor's choice gives the same exact result."""

from typing import Any

from llvmlite import ir

from logitd.engine.backends.cpu.lowering import FEATURES, I16, I32, LANES, WORDS, call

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


def emit_add_halves(builder: Any, a: Any, b: Any) -> Any:
    return builder.bitcast(builder.add(builder.bitcast(a, SHORTS), builder.bitcast(b, SHORTS)), WORDS)


def emit_scaled(builder: Any, a: Any, b: Any) -> Any:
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
