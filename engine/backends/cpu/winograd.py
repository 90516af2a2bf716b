"""Winograd's form of a dot product, which trades half of the multiplications for twice as many additions:

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms belong to one row and to one column, so they are summed once and serve a whole matrix product. On
whole numbers the identity is exact, also where a partial sum wraps around, so it changes no bit.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from logitd.compiled import TARGET
from logitd.engine.backends.cpu.dots import emit_dot
from logitd.engine.backends.cpu.lowering import FEATURES, I64, LANES, WORDS, call, emit_load, emit_store, primitive
from logitd.engine.backends.cpu.tiles import PANEL

# Zen 5 has adders that lie idle beside its multipliers. Where the two share their ports, this form is slower.
PAYS = TARGET[1] == "znver5" and "avx512vnni" in FEATURES
FEWEST_ROWS = 28  # That repay the pass for the columns' terms.


@primitive(types.int32)
def row_term(builder: Any, words: Any, steps: Any) -> Any:
    term = cgutils.alloca_once_value(builder, WORDS(None))
    with cgutils.for_range(builder, builder.udiv(steps[0], I64(LANES))) as loop:
        run = emit_load(builder, builder.gep(words[0], [builder.mul(loop.index, I64(LANES))]))
        # Each even word meets the next, and each odd one meets 0.
        following = builder.shuffle_vector(run, WORDS(None), WORDS([n + (LANES if n % 2 else 1) for n in range(LANES)]))
        builder.store(emit_dot(builder, run, following, builder.load(term)), term)
    return call(builder, "llvm.vector.reduce.add.v16i32", WORDS.element, builder.load(term))


@primitive(types.void)
def store_column_terms(builder: Any, panel: Any, steps: Any, target: Any) -> None:
    def vector(pointer: Any, index: Any) -> Any:
        return builder.gep(builder.bitcast(pointer, WORDS.element.as_pointer()), [index])

    terms = {column: cgutils.alloca_once_value(builder, WORDS(None)) for column in range(0, PANEL, LANES)}
    with cgutils.for_range(builder, builder.lshr(steps[0], I64(1))) as loop:
        two_steps = vector(panel[0], builder.mul(loop.index, I64(2 * PANEL)))
        for column, term in terms.items():
            even, odd = (emit_load(builder, vector(two_steps, I64(column + start))) for start in (0, PANEL))
            builder.store(emit_dot(builder, even, odd, builder.load(term)), term)
    for column, term in terms.items():
        emit_store(builder, vector(target[0], I64(column)), builder.load(term))
